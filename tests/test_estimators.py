import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import estimate, exact
from cpi_jax._src.engine import episodes
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.world.spaces.discrete import Discrete
from tests.support import awkward_table, holds, mixture, sample, walk, walk_table

KEY, TABLE = jax.random.key(0), awkward_table()
TRUTH, BEST = exact.analyse(TABLE), exact.optimum(TABLE).policy


def assert_close(found, truth, width):
    assert holds(found, truth)
    allowed = np.isfinite(np.asarray(truth))
    assert (np.asarray(found.high)[allowed] - np.asarray(found.low)[allowed]).max() < width


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["start", "restart"])
def test_returns_and_gains(distribution):
    options = {"rollouts": 100_000, "distribution": distribution}
    ours, best = (getattr(exact.analyse(TABLE, p), f"{distribution}_return") for p in (None, BEST))
    assert_close(estimate.returns(TABLE, None, KEY, **options), ours, 0.06)
    assert_close(estimate.gain(TABLE, BEST, KEY, baseline=None, **options), best - ours, 0.08)


@pytest.mark.parametrize("state", range(3))
def test_action_values_and_advantages(state):
    options = {"rollouts": 50_000, "delta": 0.01}
    q = estimate.action_values(TABLE, None, state, KEY, **options)
    assert_close(q, TRUTH.action_values[state], 0.1)
    assert_close(
        estimate.advantages(TABLE, None, state, KEY, **options), TRUTH.advantages[state], 0.1
    )


@pytest.mark.slow
def test_policy_advantage_counts_ended_episodes_as_zero():
    found = estimate.policy_advantage(TABLE, None, BEST, KEY, samples=100_000)
    assert_close(found, exact.policy_advantage(TABLE, None, BEST), 0.03)


def test_occupancy():
    assert_close(estimate.occupancy(TABLE, None, KEY, delta=0.01), TRUTH.occupancy, 0.01)


@pytest.mark.slow
def test_a_simulator_agrees_with_its_table():
    problem, truth = walk(), exact.analyse(walk_table())
    assert_close(estimate.returns(problem, None, KEY, rollouts=50_000), truth.start_return, 0.02)
    sample = estimate.states(problem, None, KEY, samples=50_000)
    histogram = sample.histogram(lambda state: state["position"], np.arange(7) - 0.5, delta=0.01)
    assert_close(histogram, truth.occupancy, 0.015)
    mean = sample.expectation(lambda state: state["position"], (0, 5))
    assert_close(mean, truth.occupancy @ np.arange(6), 0.1)
    with pytest.raises(cpi_jax.InputError, match="outside the bounds"):
        sample.expectation(lambda state: state["position"], (0, 4))


def test_visited_restarts_are_the_live_part_of_the_occupancy():
    problem = cpi_jax.visited_restarts(walk(), None, KEY, samples=20_000)
    positions = jax.vmap(problem.restart)(jax.random.split(KEY, 50_000))["position"]
    live = exact.analyse(walk_table().with_restart("start")).live_occupancy
    np.testing.assert_allclose(
        np.bincount(positions, minlength=6) / 50_000, live / live.sum(), atol=0.015
    )


def test_a_finite_horizon_at_discount_one():
    table = TABLE.with_discount(1)
    truth = table.start @ exact.values(table, None, horizon=3)
    assert_close(estimate.returns(table, None, KEY, horizon=3, rollouts=50_000), truth, 0.08)
    with pytest.raises(cpi_jax.InputError, match="horizon"):
        estimate.returns(table, None, KEY)


@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_a_return_at_the_end_of_its_range_is_inside_its_interval(discount):
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], discount=discount)
    assert holds(estimate.returns(table, [[0, 1]], KEY, rollouts=16), 1 / (1 - discount))


def test_intervals_allow_for_the_resolution_of_a_wide_restart_distribution():
    states = np.arange(600_000)
    table = cpi_jax.tabular(states, 0, 0, 1.0, states % 2, True, discount=0.9)
    block = sample(table, None, 100, 5)
    assert (block.upper - block.lower)[:100].min() > 2 * table.restarts.error > 1e-5


def test_a_cut_tail_is_bracketed_even_if_its_range_excludes_zero():
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [5.0, 6.0], discount=0.9)
    block = sample(table, [[0, 1]], 1, 3)
    assert block.lower[0] == pytest.approx(60 - 10 * 0.9**3, abs=1e-3)
    assert block.upper[0] == pytest.approx(60, abs=1e-3)
    assert block.steps == 3


def test_only_live_steps_are_charged_and_the_limit_is_hard():
    table = cpi_jax.tabular([0, 1], 0, [1, 2], 1.0, 1.0, discount=0.9, restart=[1, 0, 0])
    block = sample(table, None, 100, 10, limit=255)
    assert (block.valid.sum(), block.steps) == (25, 50)


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    usual = sample(TABLE, BEST, 3000, 40)
    monkeypatch.setattr(episodes, "_chunk_size", lambda *_: 37)
    jax.tree.map(np.testing.assert_array_equal, usual, sample(TABLE, BEST, 3000, 40))


@pytest.mark.slow
def test_on_one_draw_a_small_step_changes_few_episodes():
    simulator = walk(step=lambda key, state, action: (state, action / 3, True), num_actions=4)
    pair = (mixture(UniformPolicy(Discrete(4)), [(0, alpha)]) for alpha in (0, 1 / 16))
    old, new = (sample(simulator, each, 4096, 5).value for each in pair)
    assert (old != new).mean() == pytest.approx(3 / 64, abs=0.01)


def test_estimators_work_under_vmap_and_flag_faults_there():
    policies = jnp.stack([BEST, np.eye(3)[[1, 1, 1, 0]]])  # State a has no action 1.
    found = jax.vmap(lambda policy: estimate.returns(TABLE, policy, KEY))(policies)
    assert holds(found[0], exact.analyse(TABLE, BEST).start_return)
    assert np.isnan(found.low[1])


@pytest.mark.parametrize("policy", [None, BEST])
def test_a_tables_sampled_returns_agree_with_its_exact_ones(policy):
    found, truth = (cpi_jax.evaluate(TABLE, policy, rollouts=n) for n in (40_000, None))
    for name in ("start_return", "restart_return"):
        low, high = getattr(found, f"{name}_interval")
        assert low < getattr(truth, name) < high < low + 0.02 * TABLE.return_width()
