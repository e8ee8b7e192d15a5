"""What a test's episodes show beside the gain: metrics, requirements, and scenarios that are won.

A requirement is one more claim. Its samples, the slack, have a mean above 0 if it is met.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import Pytree, f32, static
from cpi_jax._src.engine.returns import Returns
from cpi_jax._src.gate.world import Requirement, World
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.stats.floored import Floor, Floored
from cpi_jax._src.stats.moments import Moments

# Of a requirement's δ: for lower bounds and upper ones, on the baseline and on the candidate.
ENDS = np.array([[0.1, 0.7], [0.1, 0.1]], np.float32)


class Bounded(NamedTuple):
    """Estimates and bounds. Without a range, those rest on a floor and a ceiling."""

    seen: Moments
    lower: Any
    upper: Any
    floor: Floor
    ceiling: Floor

    @staticmethod
    def blank(*shape: int) -> "Bounded":
        far = xp.full(shape, xp.inf, xp.float32)
        unknown = Floor(far * xp.nan, far * xp.nan)
        return Bounded(Moments.empty(shape), -far, far, unknown, unknown)


class Row(NamedTuple):
    """Bounds on the means of an array of quantities, at `levels` for each side."""

    evidence: Evidence | Floored
    levels: Any
    found: Bounded

    @staticmethod
    def empty(shape: tuple[int, ...], ends: tuple[float, float] | None, levels: Any) -> "Row":
        evidence = Evidence.empty(*ends, shape) if ends else Floored.empty(xp.full(shape, xp.inf))
        return Row(evidence, f32(xp.broadcast_to(levels, (2, *shape))), Bounded.blank(*shape))

    def added(self, samples: jax.Array, valid: jax.Array) -> "Row":
        evidence, found = self.evidence.add(samples, samples, valid), self.found
        floors = evidence.floors(self.levels) if isinstance(evidence, Floored) else found[3:]
        seen = found.seen.joined(Moments.of(samples, valid))
        return Row(evidence, self.levels, Bounded(seen, *evidence.bounds(self.levels), *floors))


def _wary(slack: Bounded) -> Bounded:
    """Samples that never vary give no scale for a floor. Then an unseen one may miss by a unit."""
    is_blind = (slack.seen.least == slack.seen.most) & (slack.lower < slack.floor.unseen_share)
    return slack._replace(lower=jnp.where(is_blind, -jnp.inf, slack.lower))


class Measured(NamedTuple):
    """Each is for the baseline, if there is one, and then the candidate.

    Attributes:
        samples, repeats: how many there were, and the episodes of each.
        metrics: `[policies, metrics]`, or None.
        slacks, parts: for each requirement, its slack `[2]`, and the sums of its parts `[2, 2]`.
        won: with too few scenarios for a mean, the share on which the candidate gains, less ½.
    """

    samples: Any
    repeats: Any
    metrics: Bounded | None
    slacks: tuple[Bounded, ...]
    parts: Any
    won: Bounded | None

    @property
    def are_met(self) -> Any:
        """Whether the candidate is shown to meet every requirement."""
        return xp.all(xp.array([each.lower[1] > 0 for each in self.slacks], bool))

    @property
    def mends(self) -> Any:
        """Whether it does so, and the baseline is shown to break one."""
        return self.are_met & xp.any(xp.array([each.upper[0] < 0 for each in self.slacks], bool))

    @property
    def wins_most(self) -> Any:
        return self.are_met & (self.won is not None and self.won.lower > 0)


class Measures(Pytree):
    """The evidence behind a `Measured`."""

    requirements: tuple[Requirement, ...] = static()
    samples: Any
    metrics: Row | None
    slacks: tuple[Row, ...]
    parts: Any
    won: Row | None

    @staticmethod
    def sharing(world: World, policies: int, levels: Any) -> tuple["Measures | None", Any]:
        """Empty, with a part of a `Tally`'s `levels`; and what is left of those.

        Claims take half of the δ of the gain's lower bound, and metrics half of all the rest.
        """
        if not world.has_measures:
            return None, levels
        requirements = world.requirements if policies == 2 else ()
        counts_wins = policies == 2 and world.has_few_scenarios
        is_claim = np.arange(levels.size).reshape(levels.shape) == levels.shape[1] - 1
        claims, shape = len(requirements) + counts_wins, (policies, len(world.metrics))
        taken = xp.where(is_claim, claims > 0, shape[1] > 0) * levels / 2
        claimed, reported = taken[0, -1] / max(claims, 1), (taken * ~is_claim).sum()
        slacks = (Row.empty((2,), each.slack_range, claimed * ENDS) for each in requirements)
        return Measures(
            requirements=requirements,
            samples=f32(0),
            metrics=Row.empty(shape, None, reported / (2 * np.prod(shape))) if shape[1] else None,
            slacks=tuple(slacks),
            parts=xp.zeros((len(requirements), 2, 2), xp.float32),
            won=Row.empty((), (-0.5, 0.5), claimed) if counts_wins else None,
        ), f32(levels - taken)

    def added(self, found: list[Returns], valid: jax.Array) -> "Measures":
        new = self._replace(samples=self.samples + f32(valid.sum()))
        if self.metrics is not None:
            metrics = jnp.stack([each.metrics for each in found])  # type: ignore[misc]
            new = new._replace(metrics=self.metrics.added(metrics, valid))
        if self.won is not None:
            new = new._replace(
                won=self.won.added(f32(found[1].lower > found[0].upper) - 0.5, valid)
            )
        if not self.requirements:
            return new
        parts, slacks = jnp.stack([each.parts for each in found], 1), []  # type: ignore[misc]
        for requirement, row, (old, own) in zip(self.requirements, self.slacks, parts, strict=True):
            (before, counted), (after, _) = (requirement.slack(old, x, valid) for x in (old, own))
            row = row.added(jnp.stack([before, after]), counted)
            slacks.append(row._replace(found=_wary(row.found)))
        return new._replace(slacks=tuple(slacks), parts=self.parts + parts.sum(-1, where=valid))

    def found(self, repeats: Any) -> Measured:
        metrics, won = (None if row is None else row.found for row in (self.metrics, self.won))
        slacks = tuple(row.found for row in self.slacks)
        return Measured(self.samples, f32(repeats), metrics, slacks, self.parts, won)
