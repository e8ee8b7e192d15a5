import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, Stop, catalog, estimate, exact
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.world.spaces.discrete import Discrete
from tests.support import holds, mixture, restart_return, score

KEY = jax.random.key(0)


def test_the_component_is_drawn_at_every_step_and_every_level():
    corridor = catalog.corridor()
    inner = mixture(UniformPolicy(Discrete(2)), [(0, 1), (1, 0.5)])
    policy = mixture(inner, [(0, 0.5), (1, 0.5)])
    np.testing.assert_allclose(policy.probabilities(jnp.ones(1)), [0.375, 0.625])
    found = estimate.returns(corridor, policy, KEY, rollouts=100_000)
    assert holds(found, exact.values(corridor, policy)[0])
    assert found.high - found.low < 0.4


def test_a_full_mixture_merges_its_most_alike_members():
    policy = mixture(UniformPolicy(Discrete(3)), [(0, 0.5), (1, 0.125), (0, 0.25)])
    compressed = policy.compressed(catalog.garnet(actions=3).restart_views(KEY, 8))
    assert (policy.size, compressed.size) == (3, 2)
    np.testing.assert_allclose(compressed.probabilities(0), policy.probabilities(0), atol=1e-7)


class Moody(cpi_jax.choosers.Chooser):
    """Greedy on exact advantages in the rounds that `good` marks, and otherwise bad."""

    good: jax.Array
    random: bool = False

    def init(self, problem, key):
        return jnp.int32(0)

    def choose(self, problem, policy, round_number, meter, effort):
        advantages = exact.analyse(problem, policy).advantages
        key, meter = meter.split()
        bad = jnp.where(self.random, jax.random.normal(key, advantages.shape), -advantages)
        scores = jnp.where(self.good[round_number % 2], advantages, bad)
        return jax.nn.one_hot(scores.argmax(1), 4), round_number + 1, meter


def exact_gains(table, algorithm, budget, seed=0, init=None):
    """The last state, and for each update its exact gain and its `Info`."""
    state = jax.jit(lambda key: algorithm.init(table, key, budget=budget, init=init))(
        jax.random.key(seed)
    )
    updates = []
    while state.stop == Stop.RUNNING:
        before, (state, info) = state, step(algorithm, table, state)
        if info.updated:
            gain = restart_return(table, state.policy) - restart_return(table, before.policy)
            assert 0 < info.gain_at_least <= gain
            updates.append(info)
    return state, updates


@jax.jit
def step(algorithm, table, state):
    return algorithm.step(table, state)


@pytest.mark.slow
@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.optimised
def test_a_bad_chooser_never_loses_and_never_converges(random, seed):
    table = catalog.garnet(discount=0.9)
    chooser = Moody(jnp.array([False, False]), random)
    state, _ = exact_gains(table, CPI(epsilon=0.01, chooser=chooser), 1e7, seed)
    assert state.stop in (Stop.STALLED, Stop.BUDGET)
    assert score(table, state.policy) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("random", [False, True])
@pytest.mark.optimised
def test_a_chooser_that_is_bad_every_other_round_still_arrives(random):
    table = catalog.garnet(discount=0.9)
    chooser = Moody(jnp.array([False, True]), random)
    state, _ = exact_gains(table, CPI(epsilon=0.0003, chooser=chooser), 1e8)
    assert score(table, state.policy) > 0.99


def several_corridors(count):
    """Separate short corridors. A feature tells them apart, but not the states within one."""
    first, action = 3 * np.repeat(np.arange(count), 6), np.tile([0, 1], 3 * count)
    state, moved = first + np.tile([0, 0, 1, 1, 2, 2], count), np.tile([0, 1, 2, 0, 1, 0], count)
    arrives = np.tile(np.arange(6) == 5, count)
    table = cpi_jax.tabular(state, action, first + moved, 1.0, -1.0, arrives, discount=0.95)
    table = table.with_distributions(restart=np.tile([1, 0, 0], count))
    return table.with_features(np.repeat(np.eye(count), 3, axis=0))


@pytest.mark.slow
@pytest.mark.optimised
def test_more_partial_steps_than_the_capacity_all_improve(monkeypatch):
    monkeypatch.setattr("cpi_jax._src.gate.selection.LARGEST_ALPHA", 0.125)  # Else two suffice.
    table = several_corridors(4)
    first = np.repeat([[0.99, 0.01], [0.9, 0.1], [0.1, 0.9], [0.01, 0.99]], 3, axis=0)
    chooser = cpi_jax.choosers.Regression(
        network=cpi_jax.Linear(), train_steps=300, learning_rate=0.02
    )
    state, updates = exact_gains(table, CPI(chooser=chooser, capacity=3), 1e7, init=first)
    assert sum(info.alpha < 1 for info in updates) > 3
    assert state.policy.components.params["scale"].shape[0] == 3
