"""What every algorithm must do, on every kind of world."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import Stop, exact
from cpi_jax._src.app.names.methods import METHODS
from tests.environments import Walk
from tests.support import awkward_table, restart_return, walk, walk_step, walk_table

TABLE = awkward_table(discount=0.5)
FIRST = np.array([[0.1, 0, 0.9], [0.5, 0.5, 0], [0.8, 0.1, 0.1], [1, 0, 0]])
OPTIONS = {"cpi-paper": {"epsilon": 0.25, "max_updates": 2}}
BUDGETS = {"cpi-paper": 4e8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.optimised] * (name in BUDGETS))
        for name in sorted(METHODS.keys() - {"exact"})
    ],
)
def test_on_a_table(name):
    algorithm, budget = METHODS[name](**OPTIONS.get(name, {})), BUDGETS.get(name, 2e5)

    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def batch(algorithm, table, seeds, budget):
        def one(seed):
            return cpi_jax.run(table, algorithm, jax.random.key(seed), budget=budget, init=FIRST)

        return jax.vmap(one)(seeds)

    runs = batch(algorithm, TABLE, np.array([0, 1, 0]), budget)
    steps, updates = np.asarray(runs.simulator_steps), np.asarray(runs.updates)
    assert set(runs.stop.tolist()) <= {Stop.CONVERGED, Stop.STALLED, Stop.BUDGET, Stop.ITERATIONS}
    assert (steps <= budget).all()
    assert ((updates >= 1) & (updates <= algorithm.max_updates)).all()
    np.testing.assert_array_equal(runs.policy.table[0], runs.policy.table[2])

    for index in range(2):
        spent = np.asarray(runs.history.simulator_steps)[index, : updates[index]]
        assert (np.diff([0, *spent, steps[index]]) >= 0).all()
        # This also refuses a policy that is no distribution on the allowed actions.
        gain = restart_return(TABLE, runs.policy.table[index]) - restart_return(TABLE, FIRST)
        assert gain > 0
        if runs.certificate is not None:
            assert 0 < runs.certificate.gain_at_least[index] <= gain
    assert (runs.certificate is not None) == (name in ("cpi", "cpi-paper"))

    starved = batch(algorithm, TABLE.with_discount(0.6), np.array([3, 4, 5]), 10.0)
    assert (np.asarray(starved.simulator_steps) <= 10).all()
    assert np.isfinite(exact.values(TABLE, starved.policy.table[0])).all()


def steered(key, state, action):
    return walk_step(key, state, jnp.int32(action[0] > 0))


def named(position):
    return {"position": position}


def walk_from_zero(**changes):
    return walk(restart=lambda key: named(0), **changes)


LEARNERS = {"cpi", "pg", "npg", "ppo"}
GREEDY = LEARNERS | {"api", "cpi-alpha"}
PLACES = np.linspace(-1, 1, 6)[:, None]
# One walk in several guises: the problem, what a policy sees, what counts, and who can run on it.
WORLDS = {
    "simulator": (walk_from_zero, named, 0.9 ** np.arange(80), GREEDY),
    "features": (
        lambda: walk_table().with_features(PLACES).with_restart("start"),
        lambda position: jnp.asarray(PLACES)[position],
        0.9 ** np.arange(80),
        GREEDY | {"cpi-plus", "uspi"},
    ),
    "horizon": (lambda: walk_from_zero(discount=1, horizon=12), named, np.ones(12), LEARNERS),
    "average": (
        lambda: walk_from_zero().with_average(warm_up=4, window=8),
        named,
        (np.arange(12) >= 4) / 8,
        GREEDY,
    ),
    "continuous": (
        lambda: walk_from_zero(step=steered, num_actions=None, action_range=([-1], [1])),
        named,
        0.9 ** np.arange(80),
        LEARNERS,
    ),
    "environment": (
        lambda: cpi_jax.from_gymnasium(Walk, horizon=12, reward_range=(-0.05, 1)),
        lambda position: position,
        np.ones(12),
        LEARNERS,
    ),
}


def simulated_return(act, weights):
    """By a plain loop over 20,000 episodes."""

    def step(carry, inputs):
        (state, over), (key, time) = carry, inputs
        one, other = jax.random.split(key)
        right = jnp.int32(act(one, state["position"], time).reshape(()) > 0)
        state, reward, ends = walk_step(other, state, right)
        return (state, over | ends), reward * ~over

    def episode(key):
        inputs = jax.random.split(key, len(weights)), jnp.arange(len(weights))
        return jax.lax.scan(step, (named(0), False), inputs)[1] @ weights

    return jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(1), 20_000)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name not in ("cpi", "ppo")))
        for name in sorted(METHODS.keys() - {"exact", "cpi-paper"})
    ],
)
def test_on_other_worlds(name, world):
    (make, seen, weights, able), budget = WORLDS[world], 5e4
    problem, algorithm = make(), METHODS[name](max_updates=4)
    if name not in able:
        with pytest.raises(cpi_jax.InputError):
            cpi_jax.run(problem, algorithm, jax.random.key(0), budget=budget)
        return

    run = cpi_jax.run(problem, algorithm, jax.random.key(0), budget=budget)
    assert run.stop != Stop.FAILED
    assert 0 < int(run.simulator_steps) <= budget
    assert 1 <= run.updates <= 4
    if (name, world) == ("cpi", "average"):  # The walk ends, so a gain in the window cannot last.
        assert run.history.gain_at_least[0] > run.certificate.gain_at_least == 0
        return

    def learned(key, position, time):
        step = {"step": time} if world in ("horizon", "environment") else {}
        return run.policy.act(key, seen(position), **step)

    uniform = simulated_return(lambda key, *_: jax.random.bernoulli(key), weights)
    gain = simulated_return(learned, weights) - uniform
    assert gain > 0
    if name == "cpi":
        assert 0 < run.certificate.gain_at_least <= gain
