"""Anytime-valid bounds on a mean, by betting against it (Waudby-Smith and Ramdas).

Let Xᵢ ≥ low have a conditional mean of at most m. Take a centre cᵢ and a weight
wᵢ ≤ 1/(cᵢ − low), both fixed before Xᵢ is seen, and let ξᵢ = wᵢ(Xᵢ − cᵢ) ≥ −1. For each bet u in
[0, 1), E(1 + uξᵢ) ≤ exp(uwᵢ(m − cᵢ)). So

    exp(u Σ wᵢ(Xᵢ − m) − Σ ψ(uξᵢ)),    ψ(y) = y − ln(1 + y),

is a supermartingale, and so is its average over a grid of bets. By Ville's inequality that average
stays below 1/δ for ever, with probability 1 − δ. Solving for m gives the bound. The grid needs no
tuning, and only running sums are kept.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError, check_number
from cpi_jax._src.base.pytree import Pytree, Scalar, f32, is_traced

BETS = np.array([0.99, 0.85, 0.7, *0.5 ** np.arange(1, 14)])
# The boldest bet wins whenever the noise is small beside the range, as it mostly is.
PRIOR = np.array([0.3, *[0.7 / 15] * 15])
BOLD = BETS >= 0.25
PILOT = 8
TOLERATED = 2.0**-20  # Of the range: how far outside it rounding may put a sample.


class Sums(NamedTuple):
    """Each is `[2, ...]`, and `penalties` has one more axis for the bets."""

    samples: jax.Array
    total: jax.Array  # ΣX
    weights: jax.Array  # Σw
    weighted: jax.Array  # ΣwX
    variation: jax.Array  # Σξ²
    penalties: jax.Array  # Σψ(uξ)


class Evidence(Pytree):
    """Bounds on the mean of independent samples with a known range. You may look at any time.

    Start with `Evidence.empty(low, high)`, `add` batches, and read `bounds(delta)`. To compare two
    policies, add the differences of their returns. It is a pytree, and works under `jit`.
    """

    # Lower ends feed the lower bound and negated upper ends the upper one; those two sides make up
    # the sums' first axis. Sums are in units of the range, measured from the point of the range
    # nearest to 0, which keeps small gains exact in float32.
    label: ClassVar[str] = "finite-sample"
    low: jax.Array
    high: jax.Array
    sums: Sums
    lost: Sums  # Kahan's compensation.

    @staticmethod
    def empty(low: Scalar, high: Scalar, shape: tuple[int, ...] = ()) -> "Evidence":
        """No samples yet, of a quantity that always lies in [low, high], or of an array of them."""
        if not is_traced((low, high)) and not np.all(
            np.isfinite(gap := np.subtract(high, low)) & (gap >= 0)
        ):
            raise InputError(f"The range must be finite, with low ≤ high, not ({low}, {high}).")
        zeros = xp.zeros((2, *shape), np.float32)
        sums = Sums._make([zeros] * 5 + [xp.zeros((*zeros.shape, len(BETS)), np.float32)])
        lows, highs = (xp.broadcast_to(f32(end), shape) for end in (low, high))
        return Evidence(lows, highs, sums, sums)

    def add(self, lower: Any, upper: Any = None, valid: Any = True) -> "Evidence":
        """With more samples, in the order drawn. Never leave one out because of its value.

        Args:
            lower: `[..., samples]`. One that is NaN or out of range is an error, or under `jit`
                makes the bounds NaN.
            upper: if a sample is known only to lie in an interval, as a cut rollout's return is,
                its upper end.
            valid: False for padding.
        """
        lower = jnp.atleast_1d(f32(lower))
        upper = lower if upper is None else jnp.atleast_1d(f32(upper))
        if lower.shape[:-1] != self.low.shape or upper.shape != lower.shape:
            wanted = (*self.low.shape, "samples")
            raise InputError(f"Samples must have the shape {wanted}, not {upper.shape}.")
        low, high, width = (each[..., None] for each in (self.low, self.high, self._width))
        room, origin = TOLERATED * width, self._origin[..., None]
        possible = (upper >= low - room) & (lower <= high + room) & (lower <= upper + room)
        if not is_traced((possible, valid)) and not jnp.where(valid, possible, True).all():
            raise InputError(f"A sample is NaN or outside the range [{self.low}, {self.high}].")
        ends = jnp.where(possible, jnp.clip(jnp.stack([lower, upper]), low, high), jnp.nan)
        x = jnp.where(valid, _negate_upper((ends - origin) / width), 0)
        floor = _negate_upper((jnp.stack([low, high]) - origin) / width)

        one = jnp.broadcast_to(f32(valid), x.shape)
        # The centre is the mean of earlier blocks; after a block's first few samples, of those too.
        before = jnp.stack([self.sums.samples, self.sums.total])[..., None]
        early = before + jnp.stack([one, x])[..., :PILOT].sum(-1, keepdims=True)
        first, later = (total / jnp.maximum(count, 1) for count, total in (before, early))
        centre = jnp.where(jnp.arange(x.shape[-1]) < PILOT, first, later)
        reach = jnp.maximum(centre - floor, 0.5)
        # XLA would compute a product anew for each of its many uses, but not a quotient.
        weight, surprise = one / reach, one * (x - centre) / reach
        terms = (term.sum(-1) for term in (one, x, weight, weight * x, surprise**2))

        step = jax.tree.map(jnp.subtract, Sums._make([*terms, _penalties(surprise)]), self.lost)
        sums = jax.tree.map(jnp.add, self.sums, step)
        lost = jax.tree.map(lambda new, old, step: (new - old) - step, sums, self.sums, step)
        return self._replace(sums=sums, lost=lost)

    def bounds(self, delta: Scalar) -> tuple[jax.Array, jax.Array]:
        """A lower and an upper bound. Each holds at all times with probability 1 − `delta`."""
        if np.ndim(delta) == 0 and not is_traced(delta):
            check_number("delta", delta, 1e-36, 1, "[)")
        sides = (self.sums.weighted - _boundary(self.sums.penalties, delta)) / self.sums.weights
        lower, upper = self._origin + self._width * _negate_upper(sides)
        return jnp.maximum(lower, self.low), jnp.minimum(upper, self.high)

    # What follows steers how samples are spent. No claim rests on it.

    @property
    def count(self) -> jax.Array:
        """How many samples there have been, as a float."""
        return self.sums.samples.ravel()[0]

    @property
    def means(self) -> jax.Array:
        """The mean lower end and the mean upper end."""
        means = self.sums.total / jnp.maximum(self.count, 1)
        return self._origin + self._width * _negate_upper(means)

    @property
    def standard_error(self) -> jax.Array:
        return self._width * jnp.sqrt(self.sums.variation[0]) / jnp.maximum(self.sums.weights[0], 1)

    def margins(self, delta: Scalar, count: jax.Array) -> jax.Array:
        """How far from its mean each bound would lie after `count` samples like these."""
        growth = count / jnp.maximum(self.count, 1)
        boundary = _boundary(growth * self.sums.penalties, delta)
        return self._width * boundary / (growth * self.sums.weights)

    @property
    def _origin(self) -> jax.Array:
        return jnp.clip(0, self.low, self.high)

    @property
    def _width(self) -> jax.Array:
        return jnp.where(self.high > self.low, self.high - self.low, 1)


def _penalties(surprise: jax.Array) -> jax.Array:
    """Σψ(uξ) over the last axis, for each bet.

    A timid bet needs no logarithms: for y ≥ −u, ψ(y) ≤ y²/2 − y³/3 + y⁴/(4 − 4u), and barely less.
    """
    staked, u = f32(BETS[BOLD])[:, None] * surprise[..., None, :], BETS[~BOLD]
    factors = {2: u**2 / 2, 3: -(u**3) / 3, 4: u**4 / (4 - 4 * u)}
    timid = sum(f32(factor) * (surprise**n).sum(-1)[..., None] for n, factor in factors.items())
    return jnp.concatenate([(staked - jnp.log1p(staked)).sum(-1), f32(timid)], -1)


def _negate_upper(sides: jax.Array) -> jax.Array:
    return sides * f32([1, -1]).reshape((2,) + (1,) * (sides.ndim - 1))


def _boundary(penalties: jax.Array, delta: Scalar) -> jax.Array:
    """An upper bound on the s at which the mean over bets of exp(u·s − penalty) is 1/δ."""
    bets = f32(BETS)
    cost = jnp.maximum(penalties, 0) - f32(np.log(PRIOR)) - jnp.log(f32(delta))[..., None]
    # One bet alone reaches the level here. The log-sum is convex in s, so a Newton step from
    # above comes closer to the root without crossing it.
    above = jnp.min(cost / bets, axis=-1)
    wealth = jnp.exp(bets * above[..., None] - cost)
    total = wealth.sum(-1)
    return above - jnp.log(total) * total / (bets * wealth).sum(-1)
