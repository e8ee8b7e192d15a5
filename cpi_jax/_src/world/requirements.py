"""Limits on what a policy does, parsed from text. Each is a sample whose mean must be above 0."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import f32

OBJECTIVE = -1  # The row of an episode's totals that follows its metrics.
OBJECTIVE_NAMES = {False: ("return", "reward"), True: ("cost",)}
TIE, TIE_OF_MEANS = 2.0**-22, 2.0**-17  # Of a level. A scenario's mean has more roundings.
NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*%?"
RELATION = r"\s*(<=|>=|<|>|≤|≥)\s*"
LIMIT = re.compile(rf"(.+?){RELATION}(?:({NUMBER})|(baseline)\s*(?:([-+])\s*({NUMBER}))?)")
CHANCE = re.compile(rf"P\s*\(\s*(.+?){RELATION}({NUMBER})\s*\)")
FORMS = (
    '"overtime <= 4", "served / demand >= 0.95", "overtime <= baseline + 1" or '
    '"P(cost > 500) <= 0.01"'
)


class Event(NamedTuple):
    """That a total is above `level`, or with the sign −1 below it. If `closed`, at it too."""

    sign: int
    level: float
    closed: bool

    def happens(self, total: jax.Array) -> jax.Array:
        excess = self.sign * _difference(total, f32(self.level), TIE)
        return excess >= 0 if self.closed else excess > 0


class Requirement(NamedTuple):
    """That a figure is at least `limit`, or with the sign −1 at most that.

    Attributes:
        subject, per: rows of an episode's totals. The figure is the mean of the first, over the
            mean of the second if there is one.
        event: if given, the figure is instead the chance of this, for the subject's total.
        is_relative: the limit is added to the baseline's own figure.
    """

    text: str
    subject: int
    per: int | None
    event: Event | None
    sign: int
    limit: float
    is_relative: bool

    @property
    def group(self) -> int:
        """How many episodes make one sample."""
        return 2 if self.is_relative and self.per is not None else 1

    @property
    def slack_range(self) -> tuple[float, float] | None:
        """Of a sample, if that is known."""
        if self.event is None:
            return None
        low, high = sorted(self.sign * (end - self.limit) for end in (-self.is_relative, 1))
        return low, high

    @property
    def room(self) -> float | None:
        """For a chance: the slack of a policy that is never bad, or never worse than a baseline."""
        if self.event is None:
            return None
        best = self.sign * ((self.sign > 0 and not self.is_relative) - self.limit)
        return best if best > 0 else None

    def parts(self, totals: jax.Array) -> jax.Array:
        """`[2, episodes]`: the figure is the first row's mean over the second's."""
        above = totals[self.subject]
        above = above if self.event is None else f32(self.event.happens(above))
        return jnp.stack([above, jnp.ones_like(above) if self.per is None else totals[self.per]])

    def excess(self, parts: Any, level: Any) -> Any:
        """Its mean is above 0 if the figure is on the right side of `level`."""
        return self.sign * _difference(parts[0], level * parts[1], TIE_OF_MEANS)

    def slack(self, baseline: Any, own: Any, valid: Any) -> tuple[Any, Any]:
        """Samples whose mean is above 0 if it is met, from paired `parts`; and which are valid."""
        if self.group == 1:
            return self.excess(own, self.limit + self.is_relative * baseline[0]), valid
        # For independent episodes i and j, E[n′ᵢdⱼ − nᵢd′ⱼ − limit·d′ᵢdⱼ] has the sign of
        # En′/Ed′ − En/Ed − limit. Its noise is paired wherever both policies meet the same d.
        place = np.arange(len(valid))
        other = np.minimum(place ^ 1, len(valid) - 1)
        gained = (own[0] - self.limit * own[1]) * baseline[1, other]
        above = _difference(gained, baseline[0] * own[1, other], TIE_OF_MEANS)
        return self.sign * (above + above[other]) / 2, valid & valid[other] & (place < other)


def parsed(require: Any, metrics: Sequence[str], costs: bool) -> tuple[Requirement, ...]:
    texts = [require] if isinstance(require, str) else require
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise InputError(f"require must be a list of texts such as {FORMS}, not {require!r}.")
    rows = dict.fromkeys(OBJECTIVE_NAMES[costs], OBJECTIVE) | {n: k for k, n in enumerate(metrics)}
    return tuple(_parsed(text, rows) for text in dict.fromkeys(map(str.strip, texts)))


def _parsed(text: str, rows: dict[str, int]) -> Requirement:
    if not (match := LIMIT.fullmatch(text)):
        raise InputError(f"Cannot read the requirement {text!r}. Write it like {FORMS}.")
    figure, relation, limit, baseline, direction, change = match.groups()
    if baseline and change and change.endswith("%"):
        raise InputError(
            f"In {text!r}, a percentage could be of the baseline, or in points. Give the change "
            "in the figure's own units, as in baseline - 0.02."
        )
    value = _number(limit or change or "0") * (-1 if direction == "-" else 1)
    terms = _sign(relation), value, baseline is not None

    def row(name: str) -> int:
        if (name := name.strip()) not in rows:
            near = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, rows, 1)
            )
            raise InputError(f"{text!r} names {name!r}, but the names are {', '.join(rows)}.{near}")
        return rows[name]

    if chance := CHANCE.fullmatch(figure):
        name, inner, level = chance.groups()
        if not -bool(baseline) < value < 1:
            raise InputError(
                f"No number of episodes could show {text!r}. Give a chance between 0 and 1, such "
                "as 0.01."
            )
        event = Event(_sign(inner), _number(level), inner not in ("<", ">"))
        return Requirement(text, row(name), None, event, *terms)
    if figure in rows or "/" not in figure:
        return Requirement(text, row(figure), None, None, *terms)
    above, _, below = figure.partition("/")
    return Requirement(text, row(above), row(below), None, *terms)


def _difference(one: Any, other: Any, tie: float) -> Any:
    """0 if rounding could explain it."""
    return (one - other) * (abs(one - other) > tie * abs(other))


def _sign(relation: str) -> int:
    return 1 if relation[0] in ">≥" else -1


def _number(text: str) -> float:
    return float(text.rstrip("% ").replace("_", "")) / (100 if text.endswith("%") else 1)
