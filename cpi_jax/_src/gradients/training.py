"""Minibatch training with optax, and the critic that learners bootstrap on."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.pytree import Scalar, f32, flatten, lookup, take
from cpi_jax._src.engine.trajectories import Trajectories
from cpi_jax._src.policies.networks import MLP, FunctionClass, Lookup, Params, seen_in
from cpi_jax._src.world.mdp import MDP, State

Loss = Callable[[Params, Any], jax.Array]

CRITIC_BATCHES = 8


def optax() -> Any:
    """The module. It is slow to import, and certified runs on tables never need it."""
    return importlib.import_module("optax")


def adam() -> Any:
    """On one vector: a few wide kernels take less time than three for each array do."""
    return optax().flatten(optax().scale_by_adam())


def descend(
    optimiser: Any,
    loss: Loss,
    params: Params,
    moments: Any,
    batches: Any,
    learning_rate: Scalar,
) -> tuple[Params, Any]:
    """One step of `optimiser` on `loss(params, batch)` for each row of `batches`."""

    def train(learned: tuple[Params, Any], batch: Any) -> tuple[tuple[Params, Any], None]:
        return _stepped(optimiser, jax.grad(loss)(learned[0], batch), *learned, learning_rate), None

    return jax.lax.scan(train, (params, moments), batches)[0]


def _stepped(
    optimiser: Any, gradient: Params, params: Params, moments: Any, rate: Scalar
) -> tuple[Params, Any]:
    direction, moments = optimiser.update(gradient, moments)
    return optax().tree.add_scale(params, -f32(rate), direction), moments


def fit(loss: Loss, params: Params, data: Any, batches: jax.Array, rate: Scalar) -> Params:
    """`descend` with a new Adam, on a cosine schedule. `batches` lists rows of `data`."""

    def on_rows(params: Params, rows: jax.Array) -> jax.Array:
        return loss(params, take(data, rows))

    schedule = optax().scale_by_schedule(optax().cosine_decay_schedule(1.0, len(batches)))
    optimiser = optax().chain(adam(), schedule)
    return descend(optimiser, on_rows, params, optimiser.init(params), batches, rate)[0]


class Critic(NamedTuple):
    """An estimate of V_π: a network's output, in units of the returns that it has lately seen."""

    network: FunctionClass
    params: Params
    shift: jax.Array
    scale: jax.Array

    @staticmethod
    def beside(actor: FunctionClass, key: jax.Array, observations: Any) -> "Critic":
        """A critic that sees the same inputs as `actor`."""
        network = actor if isinstance(actor, Lookup) else MLP()
        if isinstance(actor, MLP):
            network = actor if actor.hidden else MLP(features=actor.features)
        return Critic(network, network.initial_params(key, observations, 1), f32(0), f32(0))

    def values(self, problem: MDP, states: State, time: jax.Array | None = None) -> jax.Array:
        """For `[time, lanes]` states."""
        scores = self._scores(problem, self.params, *flatten((states, time)))
        return self._as_values(problem, scores).reshape(jax.tree.leaves(states)[0].shape[:2])

    def targets(self, problem: MDP, taken: Trajectories, trace_decay: Scalar) -> jax.Array:
        next_time = None if taken.time is None else taken.time + 1
        next_values = self.values(problem, taken.successor, next_time)
        return taken.lambda_returns(next_values, problem.discount, trace_decay)

    def rescaled(self, targets: jax.Array, lanes: jax.Array, rate: Scalar = 1.0) -> "Critic":
        """With its units moved towards those of the targets in the first `lanes` lanes."""
        valid = jnp.arange(targets.shape[1]) < jnp.maximum(lanes, 1)
        shift = self.shift + f32(rate) * (targets.mean(where=valid) - self.shift)
        spread = jnp.sqrt(((targets - shift) ** 2).mean(where=valid))
        return self._replace(shift=shift, scale=self.scale + f32(rate) * (spread - self.scale))

    def trained(
        self, problem: MDP, moments: Any, data: tuple[Any, ...], rate: Scalar
    ) -> tuple["Critic", Any, jax.Array]:
        """After one pass over `data`, as for `loss`; and each row's value before it was learned."""

        def train(learned: tuple[Params, Any], batch: Any) -> tuple[Any, jax.Array]:
            gradient, scores = jax.grad(self._error, 1, has_aux=True)(problem, learned[0], batch)
            return _stepped(adam(), gradient, *learned, rate), scores

        # Lanes are independent, so a strided minibatch needs no shuffling.
        count = len(data[-1])
        rows = jnp.arange(count + -count % CRITIC_BATCHES).reshape(-1, CRITIC_BATCHES).T % count
        (params, moments), scores = jax.lax.scan(train, (self.params, moments), take(data, rows))
        values = self._as_values(problem, scores.T.ravel()[:count])
        return self._replace(params=params), moments, values

    def loss(self, problem: MDP, params: Params, batch: tuple[Any, ...]) -> jax.Array:
        """The squared error on (states, time, targets, valid)."""
        return self._error(problem, params, batch)[0]

    def _error(self, problem: MDP, params: Params, batch: tuple[Any, ...]) -> tuple[Any, Any]:
        states, time, targets, valid = batch
        scores = self._scores(problem, params, states, time)
        wanted = (targets - self.shift) / jnp.where(self.scale > 0, self.scale, 1)
        return (jnp.where(valid, scores - wanted, 0) ** 2).mean(), scores

    def _as_values(self, problem: MDP, scores: jax.Array) -> jax.Array:
        return jnp.clip(self.shift + self.scale * scores, *problem.value_bounds())

    def _scores(self, problem: MDP, params: Params, states: State, time: Any) -> jax.Array:
        views, place = problem.distinct_views(states, time)
        scores = self.network.all_scores(params, seen_in(views))[:, 0]
        return scores if place is None else lookup(scores, place)
