"""Choosers and learners that are careless, unlucky or broken on purpose."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax import Stop, methods
from cpi_jax._src.base.pytree import static
from cpi_jax._src.policies.scored import Greedy
from experiments.audit.models import ACTIONS, STATES

STAGES = 8


class Careless(cpi_jax.choosers.Chooser):
    """Changes a few states at a time, some of them at random, so that many gains are near zero."""

    inner: cpi_jax.choosers.Pooled = cpi_jax.choosers.Pooled(plan=False)

    def init(self, problem, key):
        return self.inner.init(problem, key)

    def choose(self, problem, policy, memory, meter, effort):
        greedy, memory, meter = self.inner.choose(problem, policy, memory, meter, effort / 8)
        key, meter = meter.split()
        noise = jax.random.uniform(key, (STATES, ACTIONS + 1))
        random = jax.nn.one_hot(jnp.where(problem.mask, noise[:, 1:], -1).argmax(1), ACTIONS)
        table = jnp.where(noise[:, :1] < 0.2, greedy.table, policy.table)
        return jnp.where(noise[:, :1] > 0.92, random, table), memory, meter


def one_hot(state):
    return jax.nn.one_hot(state, STATES)


class Lottery(cpi_jax.choosers.Chooser):
    """The best of a few random networks."""

    network: cpi_jax.MLP = cpi_jax.MLP((8,), features=one_hot)

    def choose(self, problem, policy, memory, meter, effort):
        found, meter = cpi_jax.estimate.sample_examples(problem, policy, meter, effort / 256)
        key, meter = meter.split()

        def ticket(key):
            params = self.network.initial_params(key, jnp.arange(STATES), ACTIONS)
            greedy = Greedy(self.network, params, ACTIONS)
            rows = jax.vmap(greedy.probabilities)(found.observations[:256], found.mask[:256])
            return greedy, (rows * found.advantages[:256]).sum(where=found.valid[:256, None])

        tickets, advantages = jax.vmap(ticket)(jax.random.split(key, 4))
        return jax.tree.map(lambda leaf: leaf[advantages.argmax()], tickets), memory, meter


def row(table, state):
    return table[state]


class Place(NamedTuple):
    policy: Any
    meter: Any
    stop: jax.Array


class Scripted(methods.Algorithm):
    """A learner whose policy is each of `tables` in turn, for an equal share of its budget."""

    tables: jax.Array
    as_policy: Any = static(default=lambda rows: cpi_jax.FunctionPolicy(row, ACTIONS, rows))

    def first_state(self, problem, policy, meter):
        return Place(self.as_policy(self.tables[0]), meter, jnp.int32(0))

    def step(self, problem, state):
        meter = state.meter.charged(state.meter.affordable(1000, 1))
        stage = (STAGES * (meter.spent.rounded() / meter.limit.rounded() - 0.03)).astype(int)
        policy = self.as_policy(self.tables[stage])
        stop = methods.stop_reason(state.stop, meter, {Stop.BUDGET: meter.left == 0})
        return Place(policy, meter, stop), methods.Info(jnp.array(True))


def script(fate, table, first, seed):
    """`[STAGES, states, actions]`: from `first` towards the optimum, until `fate` strikes."""
    random, best = np.random.default_rng(seed), cpi_jax.exact.optimum(table).policy
    values = np.where(table.mask, cpi_jax.exact.analyse(table, best).action_values, np.inf)
    ending = {
        "drifts": random.dirichlet(np.ones(ACTIONS), STATES) * table.mask,
        "collapses": np.eye(ACTIONS)[values.argmin(1)],
        "gives NaN": np.full(first.shape, np.nan),
        "takes a masked action": np.eye(ACTIONS)[[1] * STATES],
        "gambles": np.eye(ACTIONS)[[-1] * STATES],  # The action with the rare disaster.
    }[fate]
    shares = np.linspace(0.3, 1, STAGES)[:, None, None]
    tables = (1 - shares) * first + shares * best
    tables[random.integers(STAGES) :] = ending / ending.sum(1, keepdims=True)
    return np.float32(tables)


FATES = "drifts", "collapses", "gives NaN", "takes a masked action", "gambles"
