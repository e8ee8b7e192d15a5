"""Continuous actions. A learner's policy is a normal draw, clipped to the box."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32
from cpi_jax._src.runtime.actions import centre_and_radius
from cpi_jax._src.runtime.layout import Slot
from cpi_jax._src.world.spaces.space import Outputs, Space


@dataclasses.dataclass(frozen=True)
class Box(Space):
    """Its ends, as nested tuples. In its own units each side is [−1, 1].

    Heads are the mean of each entry, and then the logarithm of each standard deviation.
    """

    entropy_weight: ClassVar[float] = 0.0  # Any bonus would widen a Gaussian without end.
    low: Any
    high: Any

    @staticmethod
    def of(ends: Any) -> "Box":
        try:
            low, high = np.broadcast_arrays(*(np.array(end, np.float32, ndmin=1) for end in ends))
        except (TypeError, ValueError):
            raise InputError(
                f"action_range must be a pair (low, high) of numbers or of arrays, not {ends!r}."
            ) from None
        if not ((low <= high).all() and (low < high).any()):
            raise InputError(f"action_range needs low < high, not {low} and {high}.")
        return Box(_nested(low), _nested(high))

    def __str__(self) -> str:
        low, high = (np.array2string(end, threshold=6, separator=", ") for end in self.ends)
        return f"continuous actions from {low} to {high}"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot((), self.like.shape, "float32", *map(tuple, self.ends.tolist()), False),)  # type: ignore[call-arg, arg-type]

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(self.low), jnp.float32)

    @property
    def ends(self) -> np.ndarray:
        """`[2, entries]`."""
        return np.array([self.low, self.high], np.float32).reshape(2, -1)

    def holds(self, action: jax.Array, mask: jax.Array | None) -> jax.Array:
        (low, high), action = self.ends, action.ravel()
        return ((action >= low) & (action <= high) & jnp.isfinite(action)).all()

    def uniform(self, noise: Noise, mask: jax.Array) -> jax.Array:
        return self._action_at(noise.spread(self.quantities))

    def uniform_profile(self, mask: jax.Array) -> jax.Array:
        return jnp.zeros(self.quantities, jnp.float32)

    def profile_of(self, action: jax.Array) -> jax.Array:
        centre, radius = centre_and_radius(*self.ends)
        return (f32(action).ravel() - centre) / radius

    def recalled(self, action: jax.Array) -> jax.Array:
        return self.profile_of(action)

    def answer_action(self, answer: jax.Array, noise: Any, mask: jax.Array) -> jax.Array:
        """An action that rounding has put just outside is put back."""
        action = super().answer_action(answer, noise, mask).ravel()
        inside, radius = jnp.clip(action, *self.ends), centre_and_radius(*self.ends)[1]
        near = abs(inside - action) <= 2.0**-21 * (abs(inside) + radius)
        return jnp.where(near, inside, action).reshape(self.like.shape)

    def heads(self, outputs: Outputs, mask: jax.Array) -> jax.Array:
        return jnp.concatenate([outputs.mean, outputs.log_spread])

    def draw(self, heads: jax.Array, greedy: Any, noise: Noise, mask: jax.Array) -> jax.Array:
        mean, log_spread = heads.reshape(2, -1)
        shift = jnp.exp(log_spread) * math.sqrt(2) * jax.lax.erf_inv(noise.spread(len(mean)))
        return self._action_at(mean + (shift if greedy is None else jnp.where(greedy, 0, shift)))

    def profile(self, heads: jax.Array, greedy: Any, mask: jax.Array) -> jax.Array:
        return self.profile_of(self._action_at(heads[: self.quantities]))

    def log_likelihood(self, heads: jax.Array, action: jax.Array) -> jax.Array:
        """An action on a side stands for every draw that was clipped to it."""
        (low, high), (mean, log_spread), action = self.ends, heads.reshape(2, -1), action.ravel()
        z = (self.profile_of(action) - mean) / jnp.exp(log_spread)
        beyond = jax.scipy.special.log_ndtr(jnp.where(action <= low, z, -z))
        inside = (action > low) & (action < high)
        return jnp.where(inside, -(z**2) / 2 - log_spread, beyond).sum(where=low < high)

    def entropy(self, heads: jax.Array) -> jax.Array:
        return heads[self.quantities :].sum()

    def information(self, heads: jax.Array, mask: jax.Array) -> jax.Array:
        precision = jnp.exp(-2 * heads[self.quantities :])
        return jnp.concatenate([precision, jnp.full_like(precision, 2)])

    def means(self, profile: jax.Array) -> tuple[jax.Array, Any]:
        return profile, self.profile_of(jnp.clip(0, *self.ends))

    def cloning_loss(
        self, outputs: Outputs, profile: jax.Array, mask: jax.Array, exploration: Any
    ) -> jax.Array:
        return (((outputs.mean - profile) / outputs.unit) ** 2).sum()

    def _action_at(self, point: jax.Array) -> jax.Array:
        centre, radius = centre_and_radius(*self.ends)
        return jnp.clip(centre + radius * point, *self.ends).reshape(self.like.shape)


def _nested(array: np.ndarray) -> Any:
    return tuple(map(_nested, array)) if array.ndim else float(array)
