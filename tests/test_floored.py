"""Evidence without a range, against distributions whose floored means are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import cpi_jax
from cpi_jax._src.stats.floored import Floored
from cpi_jax._src.stats.moments import Moments
from experiments.audit import unbounded
from tests.support import always, mostly_left, walk


@jax.jit
def claim(pilot, samples, delta=0.05, worst=np.inf):
    """The lower bound, its floor and its unseen share."""
    evidence = Floored.empty(jnp.full(pilot.shape[:-1], worst)).add(pilot).add(samples)
    return evidence.bounds(delta)[0], *evidence.floors(delta)[0]


def test_the_sentence_is_true_of_heavy_losses():
    losses, delta = scipy.stats.pareto(1.2), 0.5
    gains = -losses.rvs((400, 210), random_state=0)
    bounds, floors, unseen = map(np.float64, claim(gains[:, :10], gains[:, 10:], delta))
    means = -(1 + (1 - (-floors) ** -0.2) / 0.2)  # −E min(loss, −floor)
    false = (bounds > means) | (unseen < losses.sf(-floors))
    assert (floors <= gains.min(1)).all()
    assert false.mean() < delta / 4
    assert (bounds > -losses.mean()).any()  # The plain mean is not what it bounds.


@pytest.mark.parametrize(("pairs", "least"), [(40, 8), (200, 8.65), (10_000, 8.95)])
def test_a_plain_gain_is_shown_by_few_pairs(pairs, least):
    gains = np.random.default_rng(1).normal(9, 1, (50, 10 + pairs))
    bounds, _, unseen = claim(gains[:, :10], gains[:, 10:])
    assert least < np.median(bounds) < 9
    assert np.min(unseen) == pytest.approx(1 - (0.05 / 4) ** (1 / pairs), rel=0.25)


def test_nothing_is_claimed_of_too_few_pairs_or_past_the_last_rung():
    pilot = np.arange(10.0)
    assert claim(pilot, np.ones(39))[0] == -np.inf
    assert claim(pilot, np.append(np.ones(999), -1e12))[0] == -np.inf


def test_the_pilot_counts_in_no_bound():
    low, high = (claim(np.array([0.0] + [x] * 98 + [1]), np.full(50, 0.5)) for x in (0, 1))
    assert low == high


def test_a_loss_met_anywhere_lowers_the_floor_and_the_bound():
    pilot, samples = np.linspace(0.9, 1.1, 10), np.ones(1000)
    assert claim(pilot, samples)[0] > 0.99
    for found in (claim(pilot, samples, worst=-500.0), claim(pilot, np.append(samples, -500))):
        assert found[0] < 0
        assert found[1] <= -500


def test_gains_that_are_all_alike_take_their_scale_from_their_size():
    assert 0.99 < claim(np.ones(10), np.ones(100))[0] < 1


def test_moments_of_blocks_are_those_of_all_their_samples_far_from_zero():
    samples = np.float32(1e4 + np.random.default_rng(0).normal(size=(50, 100)))
    found, valid = Moments.empty(), np.arange(100) < 90
    for block in samples:
        found = found.joined(Moments.of(np.where(valid, block, np.nan), valid))
    kept = np.float64(samples[:, :90]).ravel()
    assert found.mean == pytest.approx(kept.mean(), abs=5e-3)
    assert found.error == pytest.approx(scipy.stats.sem(kept), rel=1e-3)


def test_asking_for_it_narrows_the_interval_of_a_very_wide_range():
    wide = walk(reward_range=(-1e4, 1e4))
    sure, rough = (cpi_jax.evaluate(p, mostly_left) for p in (wide, wide.with_floored_evidence()))
    assert (sure.evidence, rough.evidence) == ("finite-sample", "floored")
    assert np.ptp(rough.start_return_interval) < np.ptp(sure.start_return_interval) / 1000
    with pytest.raises(cpi_jax.InputError, match="needs 50 rollouts"):
        cpi_jax.evaluate(walk(reward_range=None), mostly_left, rollouts=49)


def inspection(one_in, **options):
    """Skipping it saves 1, but once in a while costs so much that its gain is −3."""

    def step(key, state, skip):
        noise, luck = jax.random.uniform(key, (2,))
        return state, 10 + noise + skip * (1 - 4.0 * one_in * (luck < 1 / one_in)), True

    return cpi_jax.Problem(step=step, restart=lambda key: 0.0, num_actions=2, horizon=1, **options)


def test_certify_spends_its_budget_and_so_meets_a_rare_loss():
    problem = inspection(2000)
    for seed in range(3):
        found = cpi_jax.certify(problem, always(1), baseline=always(0), budget=1e5, seed=seed)
        assert found.verdict != "better"
        assert found.simulator_steps > 0.98e5
        assert found.certificate.floor < -8000


def test_a_loss_too_rare_to_meet_is_within_what_the_certificate_allows():
    found = cpi_jax.certify(inspection(10**6), always(1), baseline=always(0), budget=2000)
    certificate = found.certificate
    assert (found.verdict, certificate.evidence) == ("better", "floored")
    assert certificate.floor < certificate.gain_at_least <= 1
    assert certificate.unseen_share == pytest.approx(-np.log(0.025 / 4) / 1000, rel=0.2)
    assert certificate.break_even == certificate.gain_at_least / certificate.unseen_share
    assert f"at most 1 in {int(1 / certificate.unseen_share)} " in " ".join(str(found).split())


def test_too_few_pairs_leave_a_verdict_open_and_the_advice_decides_it():
    def found(budget):
        return cpi_jax.certify(
            walk(reward_range=None), always(1), baseline=mostly_left, budget=budget
        )

    short = found(2500)
    assert (short.verdict, short.to_dict()["certificate"]["gain_at_least"]) == ("undecided", None)
    assert found(round(short.steps_needed)).verdict == "better"


def test_what_float32_loses_between_two_large_payments_is_no_gain():
    def step(key, day, action):  # Action 1 costs 0.9 a day, and adds only 100 to the sale.
        running = jnp.where(day == 364, 2e7 + 100.0 * action, -0.9 * action)
        return day + 1, jnp.where(day == 0, -2e7, running), False

    plant = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=365)
    found = cpi_jax.certify(plant, always(1), baseline=always(0), budget=1e5)
    assert found.certificate.gain_at_least <= 100 - 0.9 * 363 <= found.gain_at_most


def test_a_discounted_return_says_where_it_was_cut():
    def step(key, state, action):
        return state, 1.0 * action, False

    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, discount=0.9)
    found = cpi_jax.evaluate(problem, always(1), rollouts=100)
    low, high = found.start_return_interval
    assert low <= 10 * (1 - 0.9**found.counted_steps) <= high
    verdict = cpi_jax.certify(problem, always(1), baseline=always(0), budget=2e4)
    assert "first 66 steps" in str(verdict).splitlines()[0]
    assert "first 66 steps" in " ".join(str(found).split())


def test_a_range_that_is_added_later_is_used():
    added = dataclasses.replace(inspection(100), reward_range=(-400, 12))
    found = cpi_jax.certify(added, always(1), baseline=always(0))
    assert (found.verdict, found.certificate.evidence) == ("worse", "finite-sample")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_solve_drops_a_policy_that_it_has_seen_lose(seed):
    learner = cpi_jax.choosers.Learner(unbounded.Offering(always(1)))
    options = {"init": always(0), "budget": 2e5, "seed": seed}
    result = cpi_jax.solve(inspection(5000), cpi_jax.CPI(chooser=learner), **options)
    assert result.policy.probabilities(0.0)[1] == 0
    assert (result.certificate.updates, result.certificate.gain_at_least) == (0, 0)
    assert "in one episode" in result.advice


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("queue, a better rule", range(35, 41)),
        ("Pareto loss, shape 1.5", range(1, 41)),
        ("a loss in 2,000", range(3)),
        ("a loss in 100,000", range(20, 41)),
        ("the same, with its range", [0]),
    ],
)
def test_the_audit_holds_on_queues_heavy_tails_and_rare_losses(name, taken):
    found, false, _ = unbounded.audited(name, 40)
    assert found in taken
    assert false <= 1
