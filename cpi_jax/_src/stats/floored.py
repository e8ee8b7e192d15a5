"""True bounds for samples that have no known range.

No method can bound such a mean. But betting needs only a lower limit, so for any floor a that is
fixed beforehand it bounds the mean of max(X, a). And if none of n samples fell below a, at most a
share 1 − δ^(1/n) of all do. A pilot sets a ladder of floors, each with its own share of δ, and only
a floor below every sample seen is reported. Upper bounds have ceilings, in the same way.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import Pytree, f32, select
from cpi_jax._src.stats.bounded import Evidence

PILOT, FEWEST_SAMPLES = 10, 40
# How far each rung lies beyond the pilot's samples, as a multiple of their spread.
RUNGS = 2.0 ** np.array([-1, 0, 1, 2, 4, 6, 8, 10, 12, 14, 17, 20, 23], np.float32)
# Of δ, for a rung's bound and again for its unseen share. Each set sums to less than ½.
SHARES = np.array([1 / (2 * (k + 1) * (k + 2)) for k in range(len(RUNGS))], np.float32)
LEAST_SPREAD, STAND_IN = 2.0**-16, 2.0**-6  # Of the size of the samples.


class Floor(NamedTuple):
    """At most `unseen_share` of all samples lie beyond `level`. The bound counts them as that."""

    level: Any
    unseen_share: Any

    @staticmethod
    def none() -> "Floor":
        return Floor(f32(np.nan), f32(np.nan))


class Floored(Pytree):
    """The counterpart of `Evidence`. Its first batch is the pilot, and counts in no bound.

    Attributes:
        rungs: an `Evidence` whose last axis is the rung.
        least, most: of all samples so far, and of any that `empty` was told of.
    """

    label: ClassVar[str] = "floored"
    rungs: Evidence
    least: jax.Array
    most: jax.Array
    piloted: jax.Array

    @staticmethod
    def empty(least: Any) -> "Floored":
        """`least` is the lowest sample that has been met elsewhere, or ∞. It sets the shape."""
        least = f32(least)
        rungs = Evidence.empty(0, 1, (*least.shape, len(RUNGS)))
        return Floored(rungs, least, xp.full_like(least, -xp.inf), xp.array(False))

    def add(self, lower: Any, upper: Any = None, valid: Any = True) -> "Floored":
        """As `Evidence.add`."""
        lower, upper = f32(lower), f32(lower if upper is None else upper)
        least = jnp.minimum(self.least, jnp.where(valid, lower, jnp.inf).min(-1))
        most = jnp.maximum(self.most, jnp.where(valid, upper, -jnp.inf).max(-1))
        limits = self.rungs.low[..., None], self.rungs.high[..., None]
        lower, upper = (jnp.clip(end[..., None, :], *limits) for end in (lower, upper))
        rungs = select(self.piloted, self.rungs.add(lower, upper, valid), self._ladder(least, most))
        return Floored(rungs, least, most, self.piloted | jnp.any(valid))

    def bounds(self, delta: Any) -> tuple[jax.Array, jax.Array]:
        """A lower and an upper bound. Each holds, with its `floors`, with probability 1 − δ."""
        lower, upper = self._by_rung(delta)
        return lower.max(-1), upper.min(-1)

    def floors(self, delta: Any) -> tuple[Floor, Floor]:
        """The floor of the lower bound, and the ceiling of the upper."""
        lower, upper = self._by_rung(delta)
        unseen = -jnp.expm1(jnp.log(f32(delta)[..., None] * SHARES) / self.count)
        unseen = jnp.broadcast_to(unseen, (2, *lower.shape))

        def best(bounds: jax.Array, floor: Floor) -> Floor:
            rung, claimed = bounds.argmax(-1)[..., None], jnp.isfinite(bounds.max(-1))
            parts = (jnp.take_along_axis(part, rung, -1)[..., 0] for part in floor)
            return Floor(*(jnp.where(claimed, part, jnp.nan) for part in parts))

        floor, ceiling = Floor(self.rungs.low, unseen[0]), Floor(self.rungs.high, unseen[1])
        return best(lower, floor), best(-upper, ceiling)

    @property
    def count(self) -> jax.Array:
        """How many samples have followed the pilot."""
        return self.rungs.count

    def _by_rung(self, delta: Any) -> tuple[jax.Array, jax.Array]:
        """A rung that a sample has crossed gives no bound."""
        lower, upper = self.rungs.bounds(f32(delta)[..., None] * SHARES)
        enough = self.count >= FEWEST_SAMPLES
        below = enough & (self.rungs.low <= self.least[..., None])
        above = enough & (self.rungs.high >= self.most[..., None])
        return jnp.where(below, lower, -jnp.inf), jnp.where(above, upper, jnp.inf)

    def _ladder(self, least: jax.Array, most: jax.Array) -> Evidence:
        size = jnp.maximum(abs(least), abs(most))
        stand_in = jnp.where(size > 0, STAND_IN * size, STAND_IN)  # If the samples are all alike.
        spread = jnp.where(most - least > LEAST_SPREAD * size, most - least, stand_in)
        reach = jnp.minimum(spread[..., None] * RUNGS, 1e37)
        return self.rungs._replace(low=least[..., None] - reach, high=most[..., None] + reach)
