"""A problem given by a user's own JAX functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Frozen, shapes_of
from cpi_jax._src.base.noise import RESTART, WORLD, Noise
from cpi_jax._src.base.pytree import f32, lookup, static, take
from cpi_jax._src.base.scenarios import split_of
from cpi_jax._src.world.checks import are_dense, checked_rewards, flat_mask, frozen_functions
from cpi_jax._src.world.mdp import State, View
from cpi_jax._src.world.scenarios import as_scenarios
from cpi_jax._src.world.simulator import Simulator


class Remembering(NamedTuple):
    """A state under `with_memory`."""

    state: State
    memory: jax.Array


class Problem(Simulator, kw_only=True):
    """A simulator, written as pure JAX functions of one state.

    The functions are checked here, on a few thousand random steps, and again during every run.

    Attributes:
        step: `(key, state, action) -> (state, reward, terminated)`. It never resets. A fourth
            value, a dict of numbers, holds metrics, which are summed like the reward.
        restart: `key -> state`, where training restarts. With a share of `start`, that is μ.
        num_actions: actions are the integers from 0 below this. With a tuple such as (5, 5, 3), an
            action is an int32 vector with one such integer for each entry.
        action_range: in its place, `(low, high)`: an action is a float32 vector in that box.
        discount, horizon, average: what counts. Give a discount, a horizon (with or without a
            discount), or `average=True` for the mean per step.
        warm_up, window: an average is over `window` steps after `warm_up`. Default: 250 each.
        costs: `step` returns costs. The two ranges are then of costs too.
        reward_range: bounds on every reward. Without it, all evidence is floored.
        floored: ask for floored evidence although there is a range.
        start: `key -> state`, the distribution D where real episodes begin. Default: `restart`.
        start_share: β, the share of restarts that are drawn from `start`. Default: 0.25.
        observe: `state -> observation`, what policies see. Default: the state.
        action_mask: `state -> bool[num_actions]`, the allowed actions. Default: all. For a
            vector, the flags of each entry's values: in a tuple, in rows, or one after another.
        memory: as for `with_memory`.
        return_range: bounds on the return from any reachable state and action, if you
            know tighter ones than `reward_range` gives. Tighter bounds make tests cheaper.
        scenarios: recorded data or cases, as arrays whose first axis is the scenario. `restart`
            and `start` then take `(key, scenario)`, and claims are about new scenarios.
        held_out: the share of them, from the end, that only the test sees. Default: a third.
    """

    step: Callable[[jax.Array, State, jax.Array], tuple[Any, ...]] = static()
    restart: Callable[..., State] = static()
    start: Callable[..., State] | None = static(default=None)
    observe: Callable[[State], Any] | None = static(default=None)
    action_mask: Callable[[State], Any] | None = static(default=None)
    scenarios: Any = dataclasses.field(default=None, repr=False)
    held_out: float | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.space.mask_size and self.action_mask is not None:
            raise InputError("action_mask is for num_actions. Clip a continuous action in `step`.")
        if self.scenarios is not None:
            vars(self)["scenarios"] = as_scenarios(self.scenarios)
        count = None if self.scenarios is None else len(jax.tree.leaves(self.scenarios)[0])
        vars(self)["_split"] = split_of(count, self.held_out)
        frozen = self.frozen()
        vars(self)["metrics"] = frozen.metrics
        with jax.core.eval_context():  # The checks hold under a user's `jit` too.
            rewards = checked_rewards(frozen.with_memory(0), self.reward_range)
        vars(self)["_dense"] = are_dense(rewards, self.reward_range, self.costs)

    @property
    def has_masks(self) -> bool:
        return self.action_mask is not None

    def frozen(self) -> Self:
        if isinstance(self.step, Frozen):
            return self
        functions = self.step, self.restart, self.start, self.observe, self.action_mask
        scenario = () if self.scenarios is None else (take(self.scenarios, 0),)
        frozen = frozen_functions(*functions, self.space, scenario)
        metrics = tuple(name for named in frozen["step"].gives[3:] for name in named)
        return self._replace(**frozen, metrics=metrics)

    def sealed(self) -> Self:
        frozen: Any = self.frozen()
        return frozen._replace(step=_Sealed.of(frozen.step))

    def example_state(self) -> State:
        code: Any = self.frozen()
        shapes = shapes_of(code.restart.gives)
        return jax.eval_shape(self._begun, shapes) if self.memory else shapes

    def draw_start(self, noise: Noise) -> State:
        code: Any = self.frozen()
        return self._begun(noise.call(RESTART, code.start or code.restart, *self._scenario(noise)))

    def draw_wide(self, noise: Noise) -> State:
        code: Any = self.frozen()
        return self._begun(noise.call(RESTART, code.restart, *self._scenario(noise)))

    def transition(
        self, noise: Noise, state: State, action: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        return self.measured(noise, state, action)[:3]

    def measured(self, noise: Noise, state: State, action: jax.Array) -> tuple[Any, ...]:
        code: Any = self.frozen()
        action = jnp.nan_to_num(action)  # That is a fault of the policy.
        successor, reward, terminated, *named = noise.call(
            WORLD, code.step, self._own(state), action
        )
        metrics = (
            jnp.stack([f32(named[0][name]) for name in self.metrics]) if self.metrics else None
        )
        reward, successor = -f32(reward) if self.costs else f32(reward), _arrays(successor)
        if self.memory:
            seen = _flat(self.view(state).observation), f32([1]), self.space.recalled(action)
            memory = jnp.concatenate([jnp.concatenate(seen)[None], state.memory[:-1]])
            successor = Remembering(successor, memory)
        return successor, reward, jnp.asarray(terminated), metrics

    def view(self, state: State) -> View:
        own, memory = self._own(state), state.memory if self.memory else None
        observation = _arrays(self.observe(own)) if self.observe else own
        if self.action_mask is None:
            return View(observation, jnp.ones(self.space.mask_size, bool), memory=memory)
        return View(observation, flat_mask(self.action_mask(own)), memory=memory)

    def _scenario(self, noise: Noise) -> tuple[Any, ...]:
        if self.scenarios is None:
            return ()
        return (jax.tree.map(lambda leaf: lookup(leaf, self.draw_case(noise)), self.scenarios),)

    def _begun(self, state: State) -> State:
        state = _arrays(state)
        if not self.memory:
            return state
        inputs = len(_flat(self.with_memory(0).view(state).observation))
        return Remembering(state, self.blank_memory(inputs))  # type: ignore[arg-type]

    def _own(self, state: State) -> State:
        """As the user's functions have it."""
        return state.state if self.memory else state

    def restarts_at_start(self) -> jax.Array:
        return (f32(self.start_share) == 1) | (self.start in (None, self.restart))


class _Sealed(Frozen):
    """A `step` that only the engine may call."""

    @staticmethod
    def of(step: Frozen) -> "_Sealed":
        sealed = object.__new__(_Sealed)
        vars(sealed).update(vars(step))
        return sealed

    def __call__(self, *arguments: Any) -> Any:
        raise InputError(
            "A learner may not call `problem.step`, whose steps the budget would not count. Use "
            "cpi_jax.estimate.sample_steps or sample_examples, which take the meter."
        )


def _flat(observation: Any) -> jax.Array:
    return jnp.concatenate([f32(leaf).ravel() for leaf in jax.tree.leaves(observation)])


def _arrays(tree: Any) -> Any:
    """Leaves as arrays of a definite dtype, so that loop carries keep their type."""

    def definite(leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if array.weak_type else array

    return jax.tree.map(definite, tree)
