"""Learners behind the gate, the closing test and the report. Most tests share one compilation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, Stop, exact, methods
from cpi_jax.choosers import Learner
from experiments.audit.proposers import STAGES, Place
from tests.support import always, on_walk_table, walk, walk_table

TABLE = walk_table().with_distributions(restart=[1, 1, 1, 1, 1, 0])
PROBLEM = walk(observe=lambda state: state["position"])


def chance(right, position):
    return jnp.stack([1 - right[position], right[position]])


def going_right(share):
    return cpi_jax.FunctionPolicy(chance, 2, jnp.broadcast_to(jnp.float32(share), 6))


class Script(methods.Algorithm):
    """Its chance of going right is each of `shares` in turn."""

    shares: jax.Array

    def first_state(self, problem, policy, meter):
        return Place(going_right(self.shares[0]), meter, jnp.int32(0))

    def step(self, problem, state):
        meter = state.meter.charged(state.meter.affordable(1000, 1))
        stage = (STAGES * (meter.spent.rounded() / meter.limit.rounded() - 0.05)).astype(int)
        stop = methods.stop_reason(state.stop, meter, {Stop.BUDGET: meter.left == 0})
        return Place(going_right(self.shares[stage]), meter, stop), methods.Info(jnp.array(True))


def solve(*shares, first=0.5, budget=2e6, **options):
    """The last share lasts to the end."""
    stages = [np.broadcast_to(share, 6) for share in shares + shares[-1:] * STAGES]
    algorithm = CPI(chooser=Learner(Script(np.float32(stages[:STAGES]))))
    return cpi_jax.solve(PROBLEM, algorithm, init=going_right(first), budget=budget, **options)


def rows(policy):
    return np.array([policy.probabilities(position) for position in range(6)])


def true_gains(policy, first=0.5):
    gains = exact.values(TABLE, rows(policy)) - exact.values(TABLE, rows(going_right(first)))
    return gains[:5].mean(), gains[0]


@pytest.mark.slow
def test_the_closing_test_proves_most_of_the_gain_from_the_start():
    result = solve(0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.99, 1.0)
    certificate, (gain, start_gain) = result.certificate, true_gains(result.policy)
    assert (rows(result.policy)[:, 1] == 1).all()
    assert result.simulator_steps + result.evaluation_steps <= 2e6
    assert certificate.gain_from == "start"
    assert (
        0.9 * start_gain
        < certificate.gain_at_least
        == certificate.start_gain_at_least
        <= start_gain
    )
    assert result.start_gain_interval[0] == certificate.gain_at_least
    assert result.restart_gain_interval[0] < gain < result.restart_gain_interval[1]

    # The history keeps every policy that was accepted, each with a bound that was true of it.
    bounds = [update.gain_at_least for update in result.history]
    assert len(bounds) == certificate.updates > 2
    assert bounds == sorted(bounds)
    assert {(update.over, update.gain_from) for update in result.history} == {("first", "start")}
    assert 0 < bounds[0] <= true_gains(going_right(0.85))[1]
    assert result.curve["alpha"].count() == len(bounds)

    text = " ".join(str(result).split())
    before = float(text.split("from starts")[1].split()[0])
    assert before == pytest.approx(exact.values(TABLE, None)[0], abs=0.01)
    assert "% of the estimated gain" in text
    assert "first-order" not in text
    assert certificate.first_order_gain_at_most is None
    assert result.to_dict()["certificate"]["evidence"] == "finite-sample"


@pytest.mark.parametrize("fate", [0.0, np.nan, 2.0, [1, 1, 1, 1, np.nan, 1]], ids=str)
def test_a_learner_that_fails_never_costs_what_it_had_found(fate):
    result = solve(0.9, 0.9, fate)
    assert (rows(result.policy)[:5, 1] >= np.float32(0.9)).all()
    assert 0.8 < result.certificate.gain_at_least / true_gains(result.policy)[1] <= 1


@pytest.mark.slow
def test_a_proposal_that_breaks_only_beyond_the_restarts_is_rejected_in_its_test():
    options = {"observe": PROBLEM.observe, "restart": lambda key: {"position": 0}, "start": None}
    chooser = Learner(Script(np.float32([[1, 1, 1, np.nan, 1, 1]] * STAGES)))
    result = cpi_jax.solve(walk(**options), CPI(chooser=chooser), budget=1e6)
    assert not result.history
    assert "The learner failed. Proposals rejected for NaN" in result.advice


class Reckless(cpi_jax.choosers.Chooser):
    def choose(self, problem, policy, memory, meter, effort):
        return always(1), memory, meter


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [CPI(chooser=Reckless(), tolerance=1.0), methods.FixedStep(chooser=Reckless(), max_updates=3)],
    ids=["the paper's step", "a step rule"],
)
def test_no_step_is_taken_towards_a_proposal_that_breaks_where_only_it_goes(algorithm):
    problem = cpi_jax.Problem(
        step=lambda key, state, action: (action, 1.0 * action, False),
        restart=lambda key: 0,
        action_mask=lambda state: jnp.array([True, state == 0]),
        num_actions=2,
        reward_range=(0, 1),
        discount=0.5,
    )
    found = cpi_jax.run(problem, algorithm, jax.random.key(0), budget=1e6, init=always(0))
    assert found.stop != Stop.FAILED
    assert found.updates == 0


def test_a_fault_of_the_first_policy_still_voids_the_run():
    with pytest.raises(InputError, match="NaN"):
        solve(0.9, first=np.array([0.5, 0.5, 0.5, np.nan, 0.5, 0.5]))


@pytest.mark.slow
def test_when_nothing_is_accepted_the_report_says_why():
    result = solve(1.0, first=0.998, budget=3e5)
    assert (result.history, result.restart_gain, result.restart_gain_interval) == ((), 0, (0, 0))
    assert result.certificate.start_gain_at_least == 0
    assert result.advice in " ".join(str(result).split())
    assert "failed to match the first policy" in solve(0.2, first=0.9).advice


@pytest.mark.slow
def test_an_interrupted_learner_keeps_a_certified_policy_and_resumes(tmp_path):
    def interrupt(steps, budget, updates):
        if updates:
            raise KeyboardInterrupt

    shares, kept = (0.9, 0.95, 1.0), tmp_path / "kept.npz"
    cut = solve(*shares, checkpoint=kept, progress=interrupt)
    assert cut.stop_reason == "interrupted"
    assert 0 < cut.certificate.gain_at_least <= true_gains(cut.policy)[1]
    assert solve(*shares, checkpoint=kept).to_dict() == solve(*shares).to_dict()


@pytest.mark.slow
def test_a_learners_candidate_must_keep_the_start_margin():
    # Action 1 gains 1 in state 1, and loses 1 in the start state 0. Restarts are mostly in 1.
    options = {"discount": 0.5, "start": [1, 0], "restart": [1, 9]}
    table = cpi_jax.tabular([0, 0, 1, 1], [0, 1, 0, 1], 0, 1.0, [1, 0, 0, 1], True, **options)
    algorithm = CPI(
        chooser=Learner(Script(jnp.ones(STAGES))), start_margin=0.3, gain_from="restart"
    )
    found = cpi_jax.run(table, algorithm, jax.random.key(0), budget=1e6, init=[[1, 0]] * 2)
    loss = 1 - exact.values(table, found.policy)[0]
    assert 0 <= loss <= -found.certificate.start_gain_at_least < 0.3
    assert found.certificate.gain_at_least <= 0.8 * loss  # That is the true gain from μ.


@pytest.mark.slow
def test_a_sweeps_curve_shows_every_policy_that_was_accepted(tmp_path):
    shares = np.float32([[share] * 6 for share in np.linspace(0.8, 1, STAGES)])
    spec = {"model": {"walk": PROBLEM}, "restart": "uniform", "budget": 2e6}
    sweep = cpi_jax.sweep(
        spec | {"methods": {"cpi": {"chooser": Learner(Script(shares))}}}, tmp_path
    )
    (row,), curve = sweep.results.itertuples(), sweep.curves
    assert len(curve) == 1 + row.updates > 3
    assert curve["simulator_steps"][1] < 0.2 * 2e6
    assert curve["gain"][1] == pytest.approx(np.diff(curve["restart_return"])[0], abs=1e-5)
    assert curve["gain"].sum() == pytest.approx(true_gains(going_right(1))[0], abs=0.1)
    assert row.simulator_steps + row.evaluation_steps <= 2e6
    assert 0 < row.start_gain_at_least <= true_gains(going_right(1))[1]


@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_starts_from_a_rule_and_is_saved(tmp_path):
    def rule(state):
        return state["position"] != 2

    result = cpi_jax.solve(walk(), init=rule, budget=3e5)
    assert (on_walk_table(result.policy)[:5, 1] == 1).all()  # Greedy, and optimal.
    first = np.eye(2)[[1, 1, 0, 1, 1, 1]]
    gain = (exact.values(TABLE, on_walk_table(result.policy)) - exact.values(TABLE, first))[0]
    assert 0.7 * gain < result.certificate.gain_at_least <= gain
    cpi_jax.save(result, tmp_path)
    loaded = cpi_jax.load(tmp_path)
    assert loaded.to_dict() == result.to_dict()
    np.testing.assert_array_equal(on_walk_table(loaded.policy), on_walk_table(result.policy))


def test_a_network_starts_as_a_clone_of_the_rule_at_any_scale():
    problem = walk(observe=lambda state: 1e6 + 1e4 * state["position"])
    algorithm, key = methods.NPG(exploration=0.2), jax.random.key(0)
    state = jax.jit(lambda: algorithm.init(problem, key, budget=1e6, init=lambda x: x > 1.025e6))()
    right = [state.policy.probabilities(1e6 + 1e4 * position)[1] for position in range(5)]
    assert right == pytest.approx([0.1, 0.1, 0.1, 0.9, 0.9], abs=0.02)
    assert 0 < int(state.meter.spent) <= 0.011e6


class Kept(NamedTuple):
    policy: Any
    meter: Any
    gain: jax.Array
    stop: jax.Array


class OneTry(methods.Algorithm):
    """A certified method, from public names alone."""

    candidate: cpi_jax.Policy

    def first_state(self, problem, policy, meter):
        return Kept(policy, meter, jnp.float32(0), jnp.int32(Stop.RUNNING))

    def step(self, problem, state):
        pair = state.policy, self.candidate
        evidence, meter = cpi_jax.estimate.sample_gain(problem, *pair, state.meter, 10_000)
        least, _ = evidence.bounds(0.9 * 0.05)
        policy = jax.tree.map(lambda old, new: jnp.where(least > 0, new, old), *pair)
        stop = methods.stop_reason(state.stop, meter, {Stop.ITERATIONS: True})
        return Kept(policy, meter, jnp.maximum(least, 0), stop), methods.Info(least > 0)

    def claims(self, state):
        return cpi_jax.Claims(0.05, state.gain)


@pytest.mark.slow
def test_a_certified_method_can_be_written_from_public_names():
    def found(share):
        return cpi_jax.solve(PROBLEM, OneTry(going_right(share)), init=going_right(0.5))

    result = found(1.0)
    assert 0.9 < result.certificate.gain_at_least / true_gains(result.policy)[0] <= 1
    assert not found(np.nan).history
