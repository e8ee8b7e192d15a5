"""Actions with both listed and continuous entries, and the space for any kind of action."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.runtime.layout import Layout, Slot
from cpi_jax._src.world.spaces.box import Box
from cpi_jax._src.world.spaces.discrete import Discrete
from cpi_jax._src.world.spaces.integers import Integers
from cpi_jax._src.world.spaces.space import Outputs, Space

LONGEST_LIST, MOST_VALUES = 4096, 2**17  # Of an integer vector: in one entry, and padded in all.


@dataclasses.dataclass(frozen=True)
class Product(Space):
    """An action is a float32 vector: the integers, and then the box's entries."""

    entropy_weight: ClassVar[float] = 0.0
    integers: Integers
    box: Box

    def __str__(self) -> str:
        return f"{self.integers}, with {self.box}"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.integers.slots[0]._replace(path=(0,)), self.box.slots[0]._replace(path=(1,))

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.integers.quantities + self.box.quantities,), jnp.float32)

    @property
    def freedom(self) -> Any:
        return self.integers.freedom

    def holds(self, action: jax.Array, mask: jax.Array | None) -> jax.Array:
        whole, free = self._actions(action)
        return self.integers.holds(whole, mask) & self.box.holds(free, None)

    def allows_any(self, mask: jax.Array) -> jax.Array:
        return self.integers.allows_any(mask)

    def uniform(self, noise: Noise, mask: jax.Array) -> jax.Array:
        return _joined(part.uniform(noise, mask) for part in self._parts)

    def uniform_profile(self, mask: jax.Array) -> jax.Array:
        return _joined(part.uniform_profile(mask) for part in self._parts)

    def profile_of(self, action: jax.Array) -> jax.Array:
        return _joined(part.profile_of(x) for part, x in self._each(self._actions(action)))

    def recalled(self, action: jax.Array) -> jax.Array:
        return _joined(part.recalled(x) for part, x in self._each(self._actions(action)))

    def heads(self, outputs: Outputs, mask: jax.Array) -> jax.Array:
        return _joined(part.heads(x, mask) for part, x in self._each(self._outputs(outputs)))

    def draw(self, heads: jax.Array, greedy: Any, noise: Noise, mask: jax.Array) -> jax.Array:
        return _joined(part.draw(x, greedy, noise, mask) for part, x in self._heads(heads))

    def profile(self, heads: jax.Array, greedy: Any, mask: jax.Array) -> jax.Array:
        return _joined(part.profile(x, greedy, mask) for part, x in self._heads(heads))

    def log_likelihood(self, heads: jax.Array, action: jax.Array) -> Any:
        pairs = zip(self._heads(heads), self._actions(action), strict=True)
        return sum(part.log_likelihood(x, own) for (part, x), own in pairs)

    def entropy(self, heads: jax.Array) -> Any:
        return sum(part.entropy(x) for part, x in self._heads(heads))

    def information(self, heads: jax.Array, mask: jax.Array) -> jax.Array:
        return _joined(part.information(x, mask) for part, x in self._heads(heads))

    def means(self, profile: jax.Array) -> tuple[jax.Array, Any]:
        means, idle = zip(*(part.means(x) for part, x in self._profiles(profile)), strict=True)
        return _joined(means), _joined(idle)

    def cloning_loss(
        self, outputs: Outputs, profile: jax.Array, mask: jax.Array, exploration: Any
    ) -> Any:
        pairs = zip(self._profiles(profile), self._outputs(outputs), strict=True)
        return sum(part.cloning_loss(own, x, mask, exploration) for (part, x), own in pairs)

    @property
    def _parts(self) -> tuple[Space, Space]:
        return self.integers, self.box

    def _each(self, pieces: Any) -> Any:
        return zip(self._parts, pieces, strict=True)

    def _actions(self, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        whole, free = jnp.split(action, [self.integers.quantities])
        return i32(whole), free

    def _heads(self, heads: jax.Array) -> Any:
        return self._each(jnp.split(heads, [len(heads) - 2 * self.box.quantities]))

    def _profiles(self, profile: jax.Array) -> Any:
        return self._each(jnp.split(profile, [self.mask_size]))

    def _outputs(self, outputs: Outputs) -> list[Outputs]:
        halves = (jnp.split(each, [self.integers.quantities]) for each in outputs[1:])
        return [Outputs(outputs.scores, *half) for half in zip(*halves, strict=True)]


def space_of(num_actions: Any, action_range: Any = None) -> Space:
    """From the arguments of a `Problem`."""
    if isinstance(num_actions, Space):
        return num_actions
    if action_range is not None:
        if num_actions:
            raise InputError("Give num_actions or action_range, not both.")
        return Box.of(action_range)
    if isinstance(num_actions, tuple | list) or getattr(num_actions, "ndim", 0) > 0:
        counts = tuple(check_count("Each of num_actions", n, 1, LONGEST_LIST) for n in num_actions)
        if not 0 < len(counts) * max(counts, default=0) <= MOST_VALUES:
            raise InputError(
                f"An action may have from 1 to {MOST_VALUES:,} values in all its parts."
            )
        return Integers(counts)
    return Discrete(
        check_count("num_actions (or action_range, for continuous actions)", num_actions)
    )


@functools.cache
def space_for(slots: tuple[Slot, ...]) -> Space:
    """The space of the flat actions that stand for these slots."""
    layout, free = Layout((), slots), [slot for slot in slots if not slot.listed]
    if not free:
        return space_of(layout.counts[0] if layout.is_choice else layout.counts)
    ends: Any = [[end for slot in free for end in getattr(slot, name)] for name in ("low", "high")]
    if layout.counts:
        return Product(Integers(layout.counts), Box.of(ends))
    shape = slots[0].shape if len(slots) == 1 and slots[0].shape else (-1,)
    return Box.of(np.reshape(ends, (2, *shape)))


def _joined(pieces: Any) -> jax.Array:
    return jnp.concatenate([f32(piece) for piece in pieces])
