"""A tabular MDP, stored as a list of outcomes."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.kernels import gather
from cpi_jax._src.base.noise import RESTART, Noise
from cpi_jax._src.base.pytree import f32, i32, is_traced, lookup, numpy_for, static
from cpi_jax._src.world.alias import AliasTable, build_single_alias
from cpi_jax._src.world.mdp import MDP, ROUNDING, View

Label = int | float | str | tuple[Any, ...]

NEGLIGIBLE = 4e-15  # A sum this close to 1 is left alone, so that saving and loading change no bit.


class Labels:
    """The user's names for states and actions, hashed once so that `jit` compares them fast."""

    def __init__(self, states: Sequence[Label], actions: Sequence[Label]) -> None:
        self.states, self.actions = tuple(states), tuple(actions)
        self._hash = hash((self.states, self.actions))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.states, self.actions)  # Text hashes differently in every process.

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Labels) and vars(self) == vars(other))


class TabularMDP(MDP, kw_only=True):
    """A finite MDP. Build one with `cpi_jax.tabular`, a reader or the catalog.

    States and actions are positions in `states` and `actions`. Same-shaped tables can be stacked
    with `jax.tree.map` and passed through `vmap`. The arrays are kept in float64 on the host.

    Attributes:
        mask: `[states, actions]`, the allowed actions.
        start, restart: `[states]`, the distribution D, and μ before any share of D is mixed in.
        terminal: `[states]`, where an episode is over.
        features: `[states, n]`, what function approximators see, or None for the state itself.
    """

    labels: Labels = static()
    mask: np.ndarray
    start: np.ndarray
    restart: np.ndarray
    terminal: np.ndarray
    features: np.ndarray | None

    # One entry per outcome, padded as `outcomes` lays them out. A state that was given no action
    # is listed in `idle`, and has action 0, which ends the episode for nothing.
    pair: np.ndarray  # state · num_actions + action
    destination: np.ndarray  # The next state, or its complement (~) if the episode ends.
    probability: np.ndarray
    reward: np.ndarray
    idle: np.ndarray
    earning: np.ndarray  # The states from which some reward other than 0 can follow.

    outcomes: AliasTable
    starts: AliasTable
    restarts: AliasTable
    lasting_rewards: np.ndarray  # The range of rewards after which more can follow.
    final_rewards: np.ndarray  # The range of the others, with 0; (∞, −∞) if there are none.
    _lifted_limit: int = static(default=0, init=False, repr=False)  # Its environment's.

    def __repr__(self) -> str:
        return f"TabularMDP({self.num_states} states, {self.num_actions} actions)"

    @property
    def states(self) -> tuple[Label, ...]:
        return self.labels.states

    @property
    def actions(self) -> tuple[Label, ...]:
        return self.labels.actions

    @property
    def num_states(self) -> int:
        return len(self.labels.states)

    @property
    def num_actions(self) -> int:
        return len(self.labels.actions)

    def with_distributions(self, *, start: Any = None, restart: Any = None) -> Self:
        """The same table with other start or restart weights, one per state."""
        changes: dict[str, Any] = {}
        for name, weights in {"start": start, "restart": restart}.items():
            if weights is not None:
                changes[name] = state_distribution(name, weights, self.num_states)
                changes[f"{name}s"] = build_single_alias(changes[name])
        return self._replace(**changes)

    def with_features(self, features: Any) -> Self:
        """The same table, seen by policies through one row of `features` per state."""
        features = np.array(features, np.float32)
        if features.ndim != 2 or len(features) != self.num_states:
            raise InputError(
                f"features must have shape ({self.num_states}, n), not {features.shape}."
            )
        if not np.isfinite(features).all():
            raise InputError("features must be finite.")
        return self._replace(features=features)

    def restart_distribution(self) -> Any:
        """μ, with its share of D."""
        return (1 - self.start_share) * self.restart + self.start_share * self.start

    def draw_start(self, noise: Noise) -> jax.Array:
        return self.starts.draw(i32(0), noise.word(RESTART))

    def draw_wide(self, noise: Noise) -> jax.Array:
        return self.restarts.draw(i32(0), noise.word(RESTART))

    def draw_outcome(self, word: jax.Array, state: jax.Array, action: jax.Array) -> jax.Array:
        pair = jnp.minimum(state * self.num_actions + action, self.num_states * self.num_actions)
        return self.outcomes.draw(pair, word)

    def transition(
        self, noise: Noise, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        outcome = self.draw_outcome(noise.world, state, action)
        destination = gather(self.destination, outcome)
        return successor(destination), gather(f32(self.reward), outcome), destination < 0

    def view(self, state: jax.Array) -> View:
        observation = state if self.features is None else lookup(self.features, state)
        return View(observation, lookup(self.mask, state), state)

    def every_view(self) -> View:
        states = jnp.arange(self.num_states, dtype=jnp.int32)
        observations = states if self.features is None else jnp.asarray(self.features)
        return View(observations, jnp.asarray(self.mask), states)

    def distinct_views(
        self, states: jax.Array, time: jax.Array | None = None
    ) -> tuple[View, jax.Array | None]:
        if len(states) < self.num_states or time is not None:
            return super().distinct_views(states, time)
        return self.every_view(), states

    def faults(self, state: jax.Array, view: View, action: jax.Array, reward: jax.Array) -> None:
        """Steps need no check: an action that is not allowed pays NaN, which spoils the return."""

    def sampling_error(self, steps: jax.Array) -> jax.Array:
        restart = xp.maximum(self.starts.error, self.restarts.error)
        return f32(restart + (ROUNDING + self.outcomes.error) * steps)

    def reward_limits(self) -> tuple[Any, Any]:
        lasting, final = self.lasting_rewards, self.final_rewards
        return xp.minimum(lasting[0], final[0]), xp.maximum(lasting[1], final[1])

    def reward_size(self) -> Any:
        ends = np.append(self.lasting_rewards, self.final_rewards) if not is_traced(self) else [0]
        return np.max(np.abs(ends), where=np.isfinite(ends), initial=0)

    def restarts_at_start(self) -> jax.Array:
        return (f32(self.start_share) == 1) | xp.array_equal(self.start, self.restart)

    def return_limits(self) -> tuple[jax.Array, jax.Array]:
        # A return is at most a weighted mean of the best lasting reward, held for ever, and of the
        # best final one. Over a horizon the final reward is one more term.
        arrays = numpy_for(self, self.horizon)
        lasting = arrays.asarray(self.lasting_rewards) * self.criterion.total_weight
        final = arrays.asarray(self.final_rewards) * self.criterion.first_weight
        if self.criterion.end is not None:
            final = final + arrays.stack(
                [arrays.minimum(lasting[0], 0), arrays.maximum(lasting[1], 0)]
            )
        return arrays.minimum(lasting[0], final[0]), arrays.maximum(lasting[1], final[1])


def require_table(problem: MDP, user: str, *, sees_state: bool = False) -> TabularMDP:
    """`problem` as a table. A `user` whose policies see the state may not bypass its features."""
    if not isinstance(problem, TabularMDP):
        raise InputError(f"{user} needs a tabular model, not a simulator.")
    if sees_state and problem.features is not None:
        raise InputError(f"{user} acts on the state, which this model hides behind features.")
    return problem


def tupled(value: Any) -> Any:
    """With tuples for lists, which JSON makes of them, and Python's numbers for NumPy's."""
    if isinstance(value, list | tuple):
        return tuple(map(tupled, value))
    return value.item() if isinstance(value, np.generic) else value


def successor(destination: Any) -> Any:
    """The state that a destination names, whether or not the episode ends there."""
    return destination ^ (destination >> 31)


def state_distribution(name: str, weights: Any, num_states: int) -> np.ndarray:
    """Non-negative weights, one per state, scaled to sum to 1."""
    try:
        weights = np.array(weights, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} weights must be an array, with one per state.") from None
    if weights.shape != (num_states,):
        raise InputError(f"{name} weights need the shape ({num_states},), not {weights.shape}.")
    if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise InputError(f"{name} weights must be finite, non-negative and not all zero.")
    return weights if abs(weights.sum() - 1) <= NEGLIGIBLE else weights / weights.sum()
