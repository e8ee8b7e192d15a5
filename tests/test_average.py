"""Exact long-run averages, and what happens where a window does not stand for them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import exact
from experiments.audit.unbounded import Offering
from tests.support import from_dense


def long_run(moves, rewards):
    """The limit of a lazy chain, which is the Cesàro limit of the chain itself."""
    lazy = (np.eye(len(moves)) + moves) / 2
    return np.linalg.matrix_power(lazy, 2**16) @ rewards


def sparse_model(seed, states=5):
    """Mostly deterministic, so that cycles, traps and several recurrent classes are common."""
    random = np.random.default_rng(seed)
    one, other = np.eye(states)[random.integers(states, size=(2, states, 2))]
    share = random.choice([1, 1, 0.5], (states, 2, 1))
    moves = share * one + (1 - share) * other
    moves[0] = np.eye(states)[0] if seed % 2 else moves[0]
    return moves, random.integers(-3, 4, (states, 2)).astype(float)


def test_values_and_optima_are_those_of_every_policy_tried_in_turn():
    varying = 0
    for seed in range(60):
        (moves, rewards), states = sparse_model(seed), np.arange(5)
        table, every = from_dense(moves, rewards, 0.9).with_average(), []
        for actions in itertools.product([0, 1], repeat=5):
            every.append(long_run(moves[states, actions], rewards[states, actions]))
        np.testing.assert_allclose(exact.values(table, np.eye(2)[[1] * 5]), every[-1], atol=1e-8)
        best = exact.optimum(table)
        np.testing.assert_allclose(best.values, np.max(every, axis=0), atol=1e-8)
        np.testing.assert_allclose(exact.values(table, best.policy), best.values, atol=1e-8)
        assert best.converged
        varying += np.ptp(best.values) > 0.01
    assert varying > 10


def test_an_episode_that_ends_averages_nothing():
    rows = [(0, 0, 1, 0.5, 9, False), (0, 0, 0, 0.5, 9, True), (1, 0, 1, 1, 4, False)]
    table = cpi_jax.tabular(*zip(*rows, strict=True), discount=0.5).with_average()
    assert exact.values(table, None) == pytest.approx([2, 4])


def test_a_long_queue_has_the_mean_of_its_formula():
    jobs = np.arange(3000)  # Its far end is visited once in 1e137 steps.
    after = np.stack([np.minimum(jobs + 1, 2999), np.maximum(jobs - 1, 0)])
    table = cpi_jax.tabular(jobs, 0, after, [[9 / 19], [10 / 19]], jobs, discount=1, costs=True)
    result = cpi_jax.solve(table.with_average(), cpi_jax.Exact())
    assert result.start_return == pytest.approx(0.9 / 0.1)
    assert "exact, for the long run" in str(result)


def test_an_unfinished_search_has_an_error_bound_that_holds():
    table = cpi_jax.catalog.chain(400).with_average()
    early = exact.optimum(table, max_iterations=1)
    assert not early.converged
    assert early.error_bound >= (1 - early.values).max() > 0.5
    assert exact.optimum(table).values == pytest.approx(1)


def queue(**options):
    def step(key, jobs, fast):
        chance = jax.random.uniform(key)
        served = (chance > jnp.where(fast, 0.4, 0.72)) & (jobs > 0)
        return jobs + (chance < 0.3) - served, jobs + 8.0 * fast, jnp.array(False)

    terms = {"average": True, "costs": True, "window": 50}
    return cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, **terms, **options)


def always(action):
    return cpi_jax.FunctionPolicy(lambda action, jobs: action, 2, jnp.int32(action))


@pytest.mark.slow
def test_an_unstable_queue_is_warned_of_and_a_stable_one_is_not():
    problem = queue()
    steady = cpi_jax.evaluate(problem, always(1))
    assert (steady.warnings, steady.start_return) == ((), pytest.approx(8 + 1, abs=0.05))
    with pytest.warns(UserWarning, match="drifts: the policy's mean goes from .* unstable"):
        cpi_jax.evaluate(problem, always(0))


@pytest.mark.slow
def test_a_range_that_is_left_only_after_the_window_is_warned_of():
    with pytest.warns(UserWarning, match="a reward left its range"):
        cpi_jax.evaluate(queue(reward_range=(0, 50)), always(0))


def bearing():
    """It fails for good after 8,000 hours without service."""

    def step(key, wear, service):
        wear = jnp.where(service & (wear < 8000), 0, wear + 1)
        return wear, 2.0 * service + 10.0 * (wear >= 8000) + jax.random.uniform(key), False

    terms = {"average": True, "costs": True, "reward_range": (0, 13)}
    return cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, **terms)


@pytest.mark.slow
@pytest.mark.parametrize("problem", [queue, bearing])
def test_a_gain_that_does_not_last_is_not_better_and_its_loss_is_not_worse(problem):
    for candidate, baseline in itertools.permutations([always(0), always(1)]):
        with pytest.warns(UserWarning, match="The long run does not bear out the window"):
            found = cpi_jax.certify(problem(), candidate, baseline=baseline, budget=4e6)
        assert found.verdict == "undecided"
        assert found.simulator_steps <= 4e6


@pytest.mark.slow
def test_a_few_lucky_long_episodes_do_not_bear_a_gain_out():
    def step(key, broken, hard):  # It pays 1 more, until it breaks and pays 0.6 less for good.
        broken |= (hard == 1) & (jax.random.uniform(key) < 1e-4)
        return broken, jnp.where(broken, 0, 0.6 + hard), False

    terms = {"average": True, "reward_range": (0, 1.6)}
    problem = cpi_jax.Problem(step=step, restart=lambda key: False, num_actions=2, **terms)
    with pytest.warns(UserWarning, match="The long run does not bear out the window"):
        found = [
            cpi_jax.certify(problem, always(1), baseline=always(0), budget=1e6, seed=seed)
            for seed in range(20)
        ]
    assert sum(each.verdict == "better" for each in found) <= 1


def test_a_gain_that_lasts_is_better_and_says_how_far_it_looked():
    sparing = cpi_jax.FunctionPolicy(lambda length, jobs: jobs >= length, 2, jnp.int32(3))
    found = cpi_jax.certify(queue(), sparing, baseline=always(1), budget=1e6)
    assert (found.verdict, found.warnings) == ("better", ())
    assert found.certificate.looked_ahead > 20 * 100


@pytest.mark.slow
def test_solve_does_not_return_a_gain_that_does_not_last():
    learner = cpi_jax.choosers.Learner(Offering(always(0)))
    result = cpi_jax.solve(queue(), cpi_jax.CPI(chooser=learner), init=always(1), budget=1e6)
    assert result.history  # Over the window it does gain.
    assert (result.policy.probabilities(0)[1], result.certificate.gain_at_least) == (1, 0)
    assert "did not last" in result.advice


@pytest.mark.slow
def test_a_tables_figures_are_for_the_long_run_and_its_bound_for_the_window():
    # Action 1 pays 1 from the second step on, and so in three of the window's four.
    table = cpi_jax.tabular(
        [0, 0, 1, 1], [0, 1, 0, 1], [1] * 4, 1, [0, 0, 0, 1], discount=0.9, start=[1, 0]
    )
    table = table.with_restart("start").with_average(warm_up=0, window=4)
    result = cpi_jax.solve(table, init=[[1, 0], [1, 0]], budget=2e5)
    assert result.start_gain == pytest.approx(1)
    assert 0.7 < result.certificate.gain_at_least <= 0.75
    assert "% of the" not in str(result)
