"""The audit's tables as other kinds of problem, and policies on those as tables again."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import cpi_jax
from cpi_jax._src.policies.policy import component
from cpi_jax._src.world.mdp import View
from experiments.audit.models import ACTIONS, FAMILIES, FORBIDDEN, as_simulator, model
from experiments.audit.proposers import one_hot


class Disguise(NamedTuple):
    problem: Callable = lambda table: table  # It is traced.
    policy: Callable = lambda rows: rows
    tabled: Callable = lambda policy: policy
    before_a_run: Callable = lambda table, seed: None


def hosted(seeded):
    @functools.cache
    def environment():
        from experiments.audit.hosted import Hosted  # The other disguises need no Gymnasium.

        return cpi_jax.from_gymnasium(
            functools.partial(Hosted, seeded),
            discount=0.5,
            reward_range=(-25, 1),
            restart=lambda env, seed: env.reset(seed=seed, options={"wide": True}),
        )

    def before_a_run(table, seed):
        from experiments.audit.hosted import Hosted

        Hosted.load(model(FAMILIES[0], 0)[0], 0)
        environment().close()  # It is about to be another environment.
        Hosted.load(table, seed)

    def problem(table):
        ends = jnp.nanmin(table.reward), jnp.nanmax(table.reward)
        return environment()._replace(discount=table.discount, reward_range=ends, start_share=0.0)

    def tabled(policy):
        return cpi_jax.FunctionPolicy(_given_one_hot, ACTIONS, policy)

    return Disguise(problem, by_one_hot, tabled, before_a_run)


def by_one_hot(rows):
    return cpi_jax.FunctionPolicy(_row_of_one_hot, ACTIONS, jnp.float32(rows))


def _row_of_one_hot(rows, observation):
    return rows[observation.argmax()]


def _given_one_hot(policy, state):
    mask = (state >= FORBIDDEN) | (jnp.arange(ACTIONS) != 1)
    return policy.probabilities(one_hot(state), mask)


def _binned(table):
    """An action in [0, 3] is rounded down. Where action 1 is not allowed, it counts as 0."""
    simulator = as_simulator(table)

    def step(key, state, action):
        action = jnp.minimum(action[0].astype(int), ACTIONS - 1)
        return simulator.step(key, state, jnp.where(table.mask[state, action], action, 0))

    terms = "restart", "start", "reward_range", "discount", "start_share"
    kept = {name: getattr(simulator, name) for name in terms}
    return cpi_jax.Problem(step=step, observe=one_hot, action_range=(0, ACTIONS), **kept)


def _at_bin_centres(rows):
    return cpi_jax.FunctionPolicy(_row_of_one_hot, 0, rows.argmax(1) + 0.5, box=(0, ACTIONS))


def _chances_of_bins(mixture, state):
    """From the normal distribution function. The edges are at ±1/3 of the box's radius."""
    view = View(one_hot(state), jnp.ones(0, bool))
    rows = [jax.nn.one_hot(mixture.first.params[state].astype(int), ACTIONS)]
    for index in range(mixture.capacity):
        member = component(mixture.components, index)
        mean, log_spread = member.heads(view)
        spread = jnp.where(member.greedy, 1e-12, jnp.exp(log_spread))
        below = jax.scipy.stats.norm.cdf(jnp.array([-1, 1]) / 3, mean, spread)
        rows.append(jnp.diff(below, prepend=0, append=1))
    weights = mixture.weights[:, None]
    row = jnp.where(weights > 0, weights * jnp.stack(rows), 0).sum(0)
    return jnp.where(state < FORBIDDEN, jnp.array([row[0] + row[1], 0, row[2]]), row)


SIMULATED = Disguise(as_simulator)
CONTINUOUS = Disguise(
    _binned,
    _at_bin_centres,
    lambda mixture: cpi_jax.FunctionPolicy(_chances_of_bins, ACTIONS, mixture),
)
