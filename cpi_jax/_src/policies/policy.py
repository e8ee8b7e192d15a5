"""What a policy is."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Frozen, freeze, frozen_in
from cpi_jax._src.base.noise import Noise, scramble
from cpi_jax._src.base.purity import is_users
from cpi_jax._src.base.pytree import Pytree, f32, is_traced, static, take, without_key_type
from cpi_jax._src.policies.acting import answer
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.mdp import View
from cpi_jax._src.world.spaces.discrete import Discrete
from cpi_jax._src.world.spaces.draws import draw_from
from cpi_jax._src.world.spaces.space import Space

Sampler = Callable[[Noise, View], jax.Array]


class Policy(Pytree, abc.ABC):
    """A stochastic policy. It is a pytree, and both methods work under `jit` and `vmap`."""

    sharpens: ClassVar[bool] = False
    _layout: Layout | None = static(default=None, init=False, repr=False)  # On a run's result.

    def probabilities(self, observation: Any, mask: Any = None, *, step: Any = None) -> jax.Array:
        """The probability of each action for one observation, given the allowed actions.

        On a table, states and actions are positions in its `states` and `actions`, not labels.
        To ask by label, use the result's `actions_at`.
        A policy that was made for a horizon needs the `step` too, counted from 0.

        Args:
            observation, mask, step: as for `act`.

        Returns:
            `[actions]`, in float32.
        """
        _require_list(self.space)
        if plan := self._plan_on_host():
            return jnp.float32(plan.profile(plan.see(observation, step, mask))[0])
        return answer(self, _weigh, None, observation, mask, step)

    def act(self, key: jax.Array, observation: Any, mask: Any = None, *, step: Any = None) -> Any:
        """An action for one observation. Use a new key at every step.

        For a Gymnasium environment, both are what its spaces hold. A result's `agent()` is
        simpler, and is needed if the policy remembers.

        Args:
            key: one JAX key.
            observation: one, as the problem gives it. On a table, the state's position.
            mask: `[actions]`, True for those that are allowed. Default: all.
            step: counted from 0, for a policy that was made for a horizon.

        Returns:
            An integer, or a vector of integers or of float32.
        """
        if isinstance(key, int):
            raise InputError(f"act takes a JAX key first, such as jax.random.key({key}).")
        if plan := self._plan_on_host():
            rng = np.random.default_rng(np.asarray(without_key_type(key)))
            return plan.act(plan.see(observation, step, mask), rng)
        action, layout = answer(self, _draw, key, observation, mask, step), self._layout
        if layout is None or not layout.of_gymnasium:
            return action
        if not is_traced(action):
            return layout.actions(np.asarray(action).reshape(1, -1))[0]
        return layout.traced_action(action.ravel())

    @property
    @abc.abstractmethod
    def action_count(self) -> int: ...

    @functools.cached_property
    def space(self) -> Space:
        return Discrete(self.action_count)

    @property
    def own_horizon(self) -> int | None:
        """The steps that it was made for, if its actions depend on the step."""
        return None

    @property
    def sees_step(self) -> bool:
        return self.own_horizon is not None

    @property
    def own_memory(self) -> int:
        """The earlier steps that its networks see."""
        return 0

    @property
    def is_batch(self) -> bool:
        """Whether its arrays are seen to be those of several policies, as `vmap` returns them."""
        return False

    @abc.abstractmethod
    def distribution(self, view: View) -> jax.Array:
        """The float32 action probabilities in one view; NaN if the policy is broken there."""

    def profile(self, view: View) -> jax.Array:
        """What it does in one view: its distribution, or another space's profile."""
        return self.distribution(view)

    def sampler(self) -> Sampler:
        """A function that draws actions for a batch of lanes. Set-up work happens here, once."""
        return jax.vmap(lambda noise, view: draw_from(self.distribution(view), noise.action))

    def sharpened(self, greedy: jax.Array) -> "Policy":
        """If it `sharpens`: by its likeliest actions where `greedy`, and otherwise as learned."""
        return self

    def pruned(self) -> "Policy":
        """The same policy, without code that it never runs."""
        return self

    def frozen(self, view: View) -> "Policy":
        """This policy, with any code of the user's fixed as it is now, for views like `view`."""
        if not is_users(self):
            return self
        return _Foreign(self, freeze("the policy", type(self).distribution, self, view))

    def _plan_on_host(self) -> Any:
        """If it uses a rule that must get an environment's own observations."""
        from cpi_jax._src.policies.plans import plan_of, uses_rule  # They know every kind.

        layout = self._layout
        return plan_of(self, layout) if layout and layout.of_gymnasium and uses_rule(self) else None


class InSpace(Policy, abc.ABC):
    """A policy for any kind of action. It has a `space`, and gives a `profile`."""

    @property
    def action_count(self) -> int:
        return self.space.count

    def distribution(self, view: View) -> jax.Array:
        _require_list(self.space)
        return self.profile(view)


class _Foreign(Policy):
    """A user's own subclass of `Policy`, frozen whole."""

    policy: Policy
    function: Frozen = static()

    @property
    def action_count(self) -> int:
        return self.policy.action_count

    def distribution(self, view: View) -> jax.Array:
        answer = self.function(self.policy, view._replace(live=None, episode=None))
        return self.space.answer_profile(f32(answer), view.mask)


class Improvable(Policy, abc.ABC):
    """A policy that can store its mixture with another without changing shape."""

    @abc.abstractmethod
    def mixed(self, newcomer: Any, alpha: jax.Array) -> "Improvable":
        """(1 − α)·self + α·newcomer. Exact if `has_room()`."""

    @abc.abstractmethod
    def has_room(self) -> jax.Array: ...

    @abc.abstractmethod
    def compressed(self, views: View) -> "Improvable":
        """A policy that has room and acts much like this one in a batch of views."""


def _weigh(policy: Policy, key: None, view: View) -> tuple[jax.Array, jax.Array]:
    probabilities = policy.distribution(view)
    return probabilities, jnp.isnan(probabilities).any()


def _draw(policy: Policy, key: jax.Array, view: View) -> tuple[jax.Array, jax.Array]:
    if not policy.space.count:
        views = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], view)
        action = policy.sampler()(Noise.of(key, jnp.arange(1)), views)[0]
        return action, ~policy.space.holds(action, view.mask)
    probabilities, broken = _weigh(policy, None, view)
    return draw_from(probabilities, jax.random.bits(key, dtype=jnp.uint32)), broken


def time_in(view: View) -> jax.Array:
    if view.time is None:
        raise InputError(
            "This policy depends on the step. Give the problem the horizon that it was made for, "
            "or give `act` the step."
        )
    return view.time


def checked_rows(policy: Policy, views: View) -> jax.Array:
    """The `profile` in each view, or NaN where it is not all on allowed actions."""
    rows = jax.vmap(policy.profile)(views)
    return jnp.where(jax.vmap(policy.space.is_sound)(rows, views.mask)[:, None], rows, jnp.nan)


def _require_list(space: Space) -> None:
    if not space.count:
        raise InputError(
            f"These {space} cannot be listed with their probabilities. Draw one with `act`."
        )


def fingerprint(policy: Policy) -> jax.Array:
    """A 32-bit digest of a frozen policy's arrays and code, which may close over more arrays."""
    digest, code = jnp.uint32(0), frozen_in(policy)
    hidden = [(np.frombuffer(each.digest, np.uint16), each.tracers) for each in code]
    for array in map(jnp.asarray, map(without_key_type, jax.tree.leaves((policy, hidden)))):
        words = jax.lax.bitcast_convert_type(array.astype(jnp.float32).ravel(), jnp.uint32)
        places = scramble(jnp.arange(words.size, dtype=jnp.uint32) + digest)
        digest = scramble(words ^ places).sum(dtype=jnp.uint32) + digest
    return digest


def component(stack: Policy, index: Any) -> Policy:
    """One of several policies whose arrays are stacked along the first axis."""
    return take(jax.tree.map(jnp.asarray, stack), index)
