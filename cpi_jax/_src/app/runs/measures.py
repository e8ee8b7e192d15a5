"""Metrics and requirements as users get them, from what a test measured."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpi_jax._src.gate.measures import Bounded, Measured
from cpi_jax._src.world.requirements import Requirement

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Metric:
    """The mean of a metric from the start distribution, summed over an episode as rewards are.

    Attributes:
        before, after: under the baseline, if there is one, and under the policy.
        before_interval, after_interval: floored, since a metric has no range.
    """

    before: float | None
    before_interval: Interval | None
    after: float
    after_interval: Interval


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether one policy meets one requirement.

    Attributes:
        value: an estimate of the mean, the ratio or the chance.
        verdict: it is shown to be "met", or to be "broken", or else it is "undecided".
        floor, unseen_share: for a mean or a ratio, the verdict counts an episode whose slack is
            beyond the floor as having that slack. At most that share of them are so extreme.
    """

    value: float | None
    verdict: str
    floor: float | None = None
    unseen_share: float | None = None


@dataclasses.dataclass(frozen=True)
class Limit:
    """A requirement's `text`, and its `Verdict` for the baseline and for the policy."""

    text: str
    before: Verdict
    after: Verdict


def metrics_of(
    names: Sequence[str], measured: Measured | None, unchanged: bool = False
) -> dict[str, Metric] | None:
    """If `unchanged`, the policy is the baseline."""
    if measured is None or measured.metrics is None or not measured.samples:
        return None
    seen, lower, upper, *_ = measured.metrics

    def figures(row: int, place: int) -> tuple[float, Interval]:
        return float(seen.mean[row, place]), (float(lower[row, place]), float(upper[row, place]))

    def metric(place: int) -> Metric:
        before = figures(0, place) if len(lower) > 1 or unchanged else (None, None)
        return Metric(before[0], before[1], *figures(0 if unchanged else -1, place))

    return {name: metric(place) for place, name in enumerate(names)}


def limits_of(
    requirements: Sequence[Requirement], measured: Measured | None, unchanged: bool = False
) -> tuple[Limit, ...]:
    if measured is None or not requirements:
        return ()
    return tuple(
        Limit(each.text, _verdict(slack, parts, 0), _verdict(slack, parts, 0 if unchanged else 1))
        for each, slack, parts in zip(requirements, measured.slacks, measured.parts, strict=True)
    )


def loaded_metrics(saved: dict[str, Any] | None) -> dict[str, Metric] | None:
    def metric(fields: dict[str, Any]) -> Metric:
        ends: Any = {n: loaded_interval(x) for n, x in fields.items() if isinstance(x, list)}
        return Metric(**fields | ends)

    return None if saved is None else {name: metric(fields) for name, fields in saved.items()}


def loaded_limits(saved: list[dict[str, Any]]) -> tuple[Limit, ...]:
    return tuple(Limit(x["text"], Verdict(**x["before"]), Verdict(**x["after"])) for x in saved)


def loaded_interval(saved: Sequence[float | None]) -> Interval:
    """JSON has no ∞."""
    low, high = saved
    return -math.inf if low is None else low, math.inf if high is None else high


def finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _verdict(slack: Bounded, parts: np.ndarray, row: int) -> Verdict:
    value = finite(parts[row, 0] / parts[row, 1]) if parts[row, 1] else None
    if slack.lower[row] > 0:
        return Verdict(value, "met", *(finite(part[row]) for part in slack.floor))
    if slack.upper[row] < 0:
        return Verdict(value, "broken", *(finite(part[row]) for part in slack.ceiling))
    return Verdict(value, "undecided")
