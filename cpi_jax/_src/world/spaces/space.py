"""What every kind of action offers to rollouts, to users' rules and to learners."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.runtime.layout import Slot


class Outputs(NamedTuple):
    """A network's, in one view.

    Attributes:
        scores: one for each entry of a mask.
        mean, log_spread, unit: for each quantity, in units in which its ends are −1 and 1.
    """

    scores: jax.Array
    mean: Any = None
    log_spread: Any = None
    unit: Any = None


class Space(abc.ABC):
    """A set of actions. It is hashable, and its methods act in one view.

    A *profile* says what a policy does there: the probability of each listed value, then the mean
    of each continuous entry. *Heads* are the parameters of a learner's distribution, as a vector.
    """

    entropy_weight: ClassVar[float]  # Of a learner's usual bonus.

    @property
    @abc.abstractmethod
    def slots(self) -> tuple[Slot, ...]:
        """An action as a JAX simulator takes it."""

    @property
    @abc.abstractmethod
    def like(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of an action."""

    @property
    def mask_size(self) -> int:
        return sum(count for slot in self.slots for count in slot.counts)

    @property
    def count(self) -> int:
        """How many actions there are, or 0 if they cannot be listed one by one."""
        return 0

    @property
    def quantities(self) -> int:
        """How many entries are ordered, and so are learned by a mean and a spread."""
        return self.like.size

    @property
    def freedom(self) -> Any:
        """The weight that a learner gives each of a network's scores."""
        return 1

    def require_list(self, user: str) -> None:
        if not self.count:
            raise InputError(f"{user} needs a list of the actions, and these are {self}.")

    @abc.abstractmethod
    def holds(self, action: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Whether the action exists, and is allowed."""

    def allows_any(self, mask: jax.Array) -> jax.Array:
        return jnp.array(True)

    @abc.abstractmethod
    def uniform(self, noise: Noise, mask: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def uniform_profile(self, mask: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def profile_of(self, action: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def recalled(self, action: jax.Array) -> jax.Array:
        """The action, as inputs for a network that remembers it."""

    def is_sound(self, profile: jax.Array, mask: jax.Array) -> jax.Array:
        listed = profile[: self.mask_size]
        return jnp.where(mask, listed >= 0, listed == 0).all()

    def answer_profile(self, answer: jax.Array, mask: jax.Array) -> jax.Array:
        """Of what a user's function returned; NaN if that is not allowed."""
        action = self.answer_action(answer, None, mask)
        return jnp.where(self.holds(action, mask), self.profile_of(action), jnp.nan)

    def answer_action(self, answer: jax.Array, noise: Any, mask: jax.Array) -> jax.Array:
        """One that the space does not hold, if that is not allowed."""
        if answer.size != self.like.size:
            found = f"{answer.dtype}{list(answer.shape)}"
            raise InputError(
                f"A policy must return an action of shape {self.like.shape}, not {found}."
            )
        return answer.reshape(self.like.shape).astype(self.like.dtype)

    @abc.abstractmethod
    def heads(self, outputs: Outputs, mask: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def draw(self, heads: jax.Array, greedy: Any, noise: Noise, mask: jax.Array) -> jax.Array:
        """With `greedy`, which may be None, the likeliest action."""

    @abc.abstractmethod
    def profile(self, heads: jax.Array, greedy: Any, mask: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def log_likelihood(self, heads: jax.Array, action: jax.Array) -> jax.Array:
        """Up to a constant."""

    @abc.abstractmethod
    def entropy(self, heads: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def information(self, heads: jax.Array, mask: jax.Array) -> jax.Array:
        """The diagonal of the Fisher matrix in terms of the heads."""

    @abc.abstractmethod
    def means(self, profile: jax.Array) -> tuple[jax.Array, Any]:
        """For each quantity: its mean under `profile`, and the value for doing nothing."""

    @abc.abstractmethod
    def cloning_loss(
        self, outputs: Outputs, profile: jax.Array, mask: jax.Array, exploration: Any
    ) -> jax.Array:
        """It is least for outputs that act as `profile` says, but for some exploration."""
