"""A vector of choices, each from its own list. The cost grows with the lists, not their product.

A list may hold quantities or mere labels, and nothing says which. So a learner gives each value the
sum of two scores: a bell around a mean, which moves whole quantities at once, and a free score,
which can express any preference. The longer the list, the more slowly its free scores move.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.runtime.actions import padded
from cpi_jax._src.runtime.layout import Slot
from cpi_jax._src.world.spaces.discrete import log_softmax, probabilities
from cpi_jax._src.world.spaces.draws import NO_ACTION, draw_from
from cpi_jax._src.world.spaces.space import Outputs, Space

FREE_VALUES = 8  # A list up to this long has its free scores at full weight.


@dataclasses.dataclass(frozen=True)
class Integers(Space):
    """Entry i is from 0 below `counts[i]`. Heads are ln π of each list, padded to the longest."""

    entropy_weight: ClassVar[float] = 0.25
    counts: tuple[int, ...]

    def __str__(self) -> str:
        return f"integer vectors of {' × '.join(map(str, self.counts))} values"

    @property
    def slots(self) -> tuple[Slot, ...]:
        ends = (0,) * len(self.counts), tuple(count - 1 for count in self.counts)
        return (Slot((), self.like.shape, "int32", *ends, True),)

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.counts),), jnp.int32)

    @property
    def freedom(self) -> np.ndarray:
        weights = np.minimum(FREE_VALUES / np.array(self.counts), 1).astype(np.float32)
        return np.repeat(weights, self.counts)

    def holds(self, action: jax.Array, mask: jax.Array | None) -> jax.Array:
        if mask is None:
            return ((action >= 0) & (action < np.array(self.counts))).all()
        return (self._taken(action) & self._allowed(mask)).any(1).all()

    def allows_any(self, mask: jax.Array) -> jax.Array:
        return self._allowed(mask).any(1).all()

    def uniform(self, noise: Noise, mask: jax.Array) -> jax.Array:
        return jax.vmap(draw_from)(f32(self._allowed(mask)), noise.words(len(self.counts)))

    def uniform_profile(self, mask: jax.Array) -> jax.Array:
        allowed = f32(self._allowed(mask))
        return self._unpadded(allowed / allowed.sum(1, keepdims=True))

    def profile_of(self, action: jax.Array) -> jax.Array:
        return f32(self._unpadded(self._taken(action)))

    def recalled(self, action: jax.Array) -> jax.Array:
        return 2 * f32(action) / np.maximum(np.array(self.counts, np.float32) - 1, 1) - 1

    def answer_action(self, answer: jax.Array, noise: Any, mask: jax.Array) -> jax.Array:
        action = super().answer_action(answer, noise, mask)
        return i32(jnp.where(action == answer.ravel(), action, NO_ACTION))

    def heads(self, outputs: Outputs, mask: jax.Array) -> jax.Array:
        free = self._padded(outputs.scores)
        scores = free + self._bell(outputs.mean, outputs.log_spread)
        return log_softmax(scores, self._allowed(mask)).ravel()

    def draw(self, heads: jax.Array, greedy: Any, noise: Noise, mask: jax.Array) -> jax.Array:
        chances = probabilities(self._lists(heads), greedy, self._allowed(mask))
        return jax.vmap(draw_from)(chances, noise.words(len(self.counts)))

    def profile(self, heads: jax.Array, greedy: Any, mask: jax.Array) -> jax.Array:
        return self._unpadded(probabilities(self._lists(heads), greedy, self._allowed(mask)))

    def log_likelihood(self, heads: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.where(self._taken(action), self._lists(heads), 0).sum()

    def entropy(self, heads: jax.Array) -> jax.Array:
        return -(jnp.exp(heads) * heads).sum()

    def information(self, heads: jax.Array, mask: jax.Array) -> jax.Array:
        return probabilities(self._lists(heads), None, self._allowed(mask)).ravel()

    def means(self, profile: jax.Array) -> tuple[jax.Array, Any]:
        exists, _, grid = padded(self.counts)
        return (self._padded(profile) * grid * exists).sum(1), grid[:, 0]

    def cloning_loss(
        self, outputs: Outputs, profile: jax.Array, mask: jax.Array, exploration: Any
    ) -> jax.Array:
        """The target is a bell around the rule's value, with a little of every value."""
        allowed, (mean, _) = self._allowed(mask), self.means(profile)
        log_spread = jax.lax.stop_gradient(outputs.log_spread)
        bell = probabilities(log_softmax(self._bell(mean, log_spread), allowed), None, allowed)
        anywhere = self._padded(exploration * self.freedom * self.uniform_profile(mask))
        target = (bell + anywhere * allowed) / (1 + anywhere.sum(1, keepdims=True, where=allowed))
        heads = self.heads(outputs._replace(log_spread=log_spread), mask)
        return (((outputs.mean - mean) / outputs.unit) ** 2).sum() - (target.ravel() * heads).sum()

    def _bell(self, mean: jax.Array, log_spread: jax.Array) -> jax.Array:
        offsets = (padded(self.counts)[2] - mean[:, None]) * jnp.exp(-log_spread)[:, None]
        return -(offsets**2) / 2

    def _lists(self, heads: jax.Array) -> jax.Array:
        return heads.reshape(len(self.counts), -1)

    def _taken(self, action: jax.Array) -> jax.Array:
        return np.arange(max(self.counts)) == action[:, None]

    def _allowed(self, mask: jax.Array) -> jax.Array:
        return self._padded(mask) & padded(self.counts)[0]

    def _padded(self, values: jax.Array) -> jax.Array:
        """By slices, since the gradient of a gather is a scatter, which a CPU is slow at."""
        if len(set(self.counts)) == 1:
            return values.reshape(len(self.counts), -1)
        lists = jnp.split(values, np.cumsum(self.counts)[:-1])
        return jnp.stack([jnp.pad(each, (0, max(self.counts) - len(each))) for each in lists])

    def _unpadded(self, lists: jax.Array) -> jax.Array:
        return lists.ravel()[np.flatnonzero(padded(self.counts)[0])]
