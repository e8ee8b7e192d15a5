"""One choice from a list. A learner's policy is a softmax."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32
from cpi_jax._src.runtime.layout import Slot
from cpi_jax._src.world.spaces.draws import draw_from
from cpi_jax._src.world.spaces.space import Outputs, Space

SUM_TOLERANCE = 1e-3  # Room for probabilities typed with four digits.


@dataclasses.dataclass(frozen=True)
class Discrete(Space):
    """The integers from 0 below `size`. Heads are ln π, and 0 where not allowed."""

    entropy_weight: ClassVar[float] = 1.0
    size: int

    def __str__(self) -> str:
        return f"{self.size:,} actions"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot((), (), "int32", (0,), (self.size - 1,), True),)

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.int32)

    @property
    def count(self) -> int:
        return self.size

    @property
    def quantities(self) -> int:
        return 0

    def holds(self, action: jax.Array, mask: jax.Array | None) -> jax.Array:
        exists = (action >= 0) & (action < self.size)
        return exists if mask is None else exists & mask[action]

    def allows_any(self, mask: jax.Array) -> jax.Array:
        return mask.any()

    def uniform(self, noise: Noise, mask: jax.Array) -> jax.Array:
        return draw_from(self.uniform_profile(mask), noise.action)

    def uniform_profile(self, mask: jax.Array) -> jax.Array:
        return f32(mask) / f32(mask.sum())

    def profile_of(self, action: jax.Array) -> jax.Array:
        return f32(jnp.arange(self.size) == action)

    def recalled(self, action: jax.Array) -> jax.Array:
        return self.profile_of(action)

    def answer_profile(self, answer: jax.Array, mask: jax.Array) -> jax.Array:
        """The answer is an integer, or probabilities."""
        if answer.shape == () and answer.dtype.kind in "iub":
            answer = jnp.arange(self.size) == answer
        elif answer.shape != (self.size,):
            raise InputError(
                f"A policy must return an integer action or {self.size} probabilities, not "
                f"{answer.dtype}{list(answer.shape)}. For an action, add `.astype(int)`."
            )
        answer = f32(answer)
        valid = self.is_sound(answer, mask) & (abs(answer.sum() - 1) <= SUM_TOLERANCE)
        return jnp.where(valid, answer / answer.sum(), jnp.nan)

    def answer_action(self, answer: jax.Array, noise: Noise, mask: jax.Array) -> jax.Array:
        return draw_from(self.answer_profile(answer, mask), noise.action)

    def heads(self, outputs: Outputs, mask: jax.Array) -> jax.Array:
        return log_softmax(outputs.scores, mask)

    def draw(self, heads: jax.Array, greedy: Any, noise: Noise, mask: jax.Array) -> jax.Array:
        return draw_from(self.profile(heads, greedy, mask), noise.action)

    def profile(self, heads: jax.Array, greedy: Any, mask: jax.Array) -> jax.Array:
        return probabilities(heads, greedy, mask)

    def log_likelihood(self, heads: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(self.size) == action, heads, 0).sum()

    def entropy(self, heads: jax.Array) -> jax.Array:
        return -(jnp.exp(heads) * heads).sum()

    def information(self, heads: jax.Array, mask: jax.Array) -> jax.Array:
        return self.profile(heads, None, mask)

    def means(self, profile: jax.Array) -> tuple[jax.Array, Any]:
        return profile[:0], profile[:0]

    def cloning_loss(
        self, outputs: Outputs, profile: jax.Array, mask: jax.Array, exploration: Any
    ) -> jax.Array:
        target = (1 - exploration) * profile + exploration * self.uniform_profile(mask)
        return -(target * self.heads(outputs, mask)).sum()


def log_softmax(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    """Along the last axis, and 0 where not allowed."""
    scores = jnp.where(allowed, scores, -jnp.inf)
    scores -= jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    return jnp.where(allowed, scores - jnp.log(jnp.exp(scores).sum(-1, keepdims=True)), 0)


def probabilities(logarithms: jax.Array, greedy: Any, allowed: jax.Array) -> jax.Array:
    found = jnp.where(allowed, jnp.exp(logarithms), 0)
    return found if greedy is None else jnp.where(greedy, likeliest(found), found)


def likeliest(probabilities: jax.Array) -> jax.Array:
    """All of the probability on the likeliest action. NaN stays NaN."""
    actions = probabilities.shape[-1]
    return (xp.arange(actions) == probabilities.argmax(-1)[..., None]) + 0 * probabilities
