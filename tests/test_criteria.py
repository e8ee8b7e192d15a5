"""Costs, horizons and averages, against dense NumPy values."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, choosers, estimate, methods
from cpi_jax._src.app.cli.main import main
from tests.support import from_dense, holds, mostly_left, random_dense, walk, walk_step, walk_table

KEY = jax.random.key(0)
MOVES, REWARDS, POLICY = random_dense(3, states=5)
TABLE = from_dense(MOVES, REWARDS, 1.0, start=np.eye(5)[0])
LEFT = np.array([[0.7, 0.3]] * 6)


def by_step(steps, policy=POLICY):
    """The mean reward of each step, from state 0."""
    here, rewards = np.eye(5)[0], []
    for rows in np.broadcast_to(policy, (steps, 5, 3)):
        rewards.append(here @ (rows * REWARDS).sum(1))
        here = np.einsum("s,sa,sat->t", here, rows, MOVES)
    return np.array(rewards)


def simulator(costs=False, **terms):
    def step(key, state, action):
        after = jax.random.choice(key, 5, p=jnp.asarray(MOVES)[state, action])
        paid = jnp.asarray(REWARDS)[state, action]
        return after, 3 - paid if costs else paid, jnp.array(False)

    return cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=3, costs=costs, **terms)


def last_chance(**terms):
    """Saving pays only if a step is left to spend in, so the best action needs the time."""

    def step(key, saved, spend):
        bonus = 3 * saved * jax.random.bernoulli(key, 0.9)
        return jnp.where(spend, 0, 1), jnp.where(spend, 1.0 + bonus, 0), jnp.array(False)

    options = {"step": step, "restart": lambda key: 0, "num_actions": 2, "horizon": 3}
    return cpi_jax.Problem(**options | terms)


def last_chance_table():
    rows = [(0, 0, 1, 1, 0), (1, 0, 1, 1, 0), (0, 1, 0, 1, 1), (1, 1, 0, 0.9, 4), (1, 1, 0, 0.1, 1)]
    return cpi_jax.tabular(*zip(*rows, strict=True), discount=1, start=[1, 0], restart=[1, 0])


CRITERIA = {
    "horizon": ({"horizon": 7}, by_step(7).sum()),
    "discounted horizon": ({"horizon": 7, "discount": 0.8}, by_step(7) @ 0.8 ** np.arange(7)),
    "window": ({"average": True, "warm_up": 1, "window": 2}, by_step(3)[1:].mean()),
    "discount": ({"discount": 0.8}, by_step(99) @ 0.8 ** np.arange(99)),
}


@pytest.mark.slow
@pytest.mark.parametrize("reward_range", [(-1, 2), None])
@pytest.mark.parametrize("name", CRITERIA)
def test_sampled_returns_are_those_of_the_criterion(name, reward_range):
    terms, truth = CRITERIA[name]
    problem = simulator(reward_range=reward_range, **terms)
    found = estimate.returns(problem, POLICY, KEY, rollouts=100_000)
    assert holds(found, truth)
    assert found.high - found.low < 0.03 * truth


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The mean drifts")
@pytest.mark.parametrize("name", ["horizon", "window", "discount"])
def test_a_saving_is_the_gain_of_the_same_problem_in_rewards(name):
    terms, _ = CRITERIA[name]
    paying, earning = (
        cpi_jax.evaluate(each, POLICY, baseline="uniform")
        for each in (
            simulator(True, reward_range=(1, 4), **terms),
            simulator(reward_range=(-1, 2), **terms),
        )
    )
    weight = {"horizon": 7, "window": 1, "discount": 5}[name]
    assert paying.start_gain == pytest.approx(earning.start_gain, abs=1e-4)
    assert paying.start_return == pytest.approx(3 * weight - earning.start_return, abs=0.01)
    assert paying.start_return_interval[0] < paying.start_return < paying.start_return_interval[1]
    assert (paying.objective, "saving" in str(paying)) == ("cost", True)


def test_a_cost_outside_its_range_is_named_as_a_cost():
    with pytest.raises(InputError, match=r"gave costs from 1\..* outside reward_range"):
        simulator(True, reward_range=(-4, -1), discount=0.9)


def test_a_table_samples_a_policy_that_depends_on_the_step():
    timed, table = np.random.default_rng(0).dirichlet([0.2] * 3, (6, 5)), TABLE.with_horizon(6)
    truth = by_step(6, timed).sum()
    assert cpi_jax.evaluate(table, timed).start_return == pytest.approx(truth)
    assert holds(estimate.returns(table, timed, KEY, rollouts=50_000), truth)
    assert not holds(estimate.returns(table, timed[::-1], KEY, rollouts=50_000), truth)
    with pytest.raises(InputError, match="made for a horizon of 6"):
        cpi_jax.evaluate(table, timed, horizon=7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [CPI(), methods.FixedStep(alpha=1, max_updates=4), methods.NPG()]
)
def test_a_table_with_a_horizon_reaches_its_optimum(algorithm, tmp_path):
    table = last_chance_table().with_horizon(3)
    result = cpi_jax.solve(table, algorithm, budget=2e6)
    assert result.start_return == pytest.approx(4.7, abs=0.02)  # No stationary rule exceeds 4.
    if result.certificate:
        assert 0.8 * result.start_gain < result.certificate.gain_at_least <= result.start_gain
        assert result.certificate.first_order_gain_at_most is None
    cpi_jax.save(result, tmp_path)
    again = cpi_jax.load(tmp_path)
    assert again.to_dict() == result.to_dict()
    assert cpi_jax.evaluate(table, again.policy).start_return == pytest.approx(result.start_return)
    assert (tmp_path / "policy.csv").read_text().startswith("step,state,action")


@pytest.mark.slow
@pytest.mark.optimised
def test_a_network_sees_the_step_although_the_rule_does_not(tmp_path):
    problem = last_chance(reward_range=(0, 4))
    result = cpi_jax.solve(problem, init=lambda saved: saved, budget=5e5)
    cpi_jax.save(result, tmp_path)
    policy = cpi_jax.load(tmp_path).policy
    rows = np.array([[policy.probabilities(s, step=t) for s in (0, 1)] for t in range(3)])
    gain = cpi_jax.evaluate(last_chance_table(), rows, horizon=3).start_return - 3.7
    assert 0.7 < result.certificate.gain_at_least <= gain
    assert (result.cut_share, result.certificate.horizon) == (1, 3)
    with pytest.raises(InputError, match="give `act` the step"):
        policy.act(KEY, 0)
    with pytest.raises(InputError, match="step must be"):
        policy.act(KEY, 0, step=3)


@pytest.mark.slow
def test_a_critic_may_be_near_zero_near_the_horizon():
    table = from_dense(MOVES, REWARDS + 9, 1.0).with_horizon(12)
    result = cpi_jax.solve(table, methods.PPO(trace_decay=0.0), budget=2e6)
    assert result.distance_to_optimal < 0.02 * result.start_gain


def test_a_walk_that_stops_early_is_not_taken_for_a_return():
    def step(key, day, action):
        return day + 1, jnp.where(day < 5, -1.0, 2.0), jnp.array(False)

    terms = {"horizon": 10, "reward_range": (-1, 2), "return_range": (0, 20)}
    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=1, **terms)
    wider = cpi_jax.visited_restarts(problem, None, KEY, samples=500)
    assert set(jax.vmap(wider.restart)(jax.random.split(KEY, 500)).tolist()) == set(range(10))


def test_the_share_of_episodes_that_a_cap_cuts_is_reported():
    moves = 0.62 * np.eye(5, k=-1) + 0.38 * np.eye(5, k=1) + np.diag([0.62, 0, 0, 0, 0])
    truth = np.linalg.matrix_power(moves, 40)[0].sum()
    exact = cpi_jax.evaluate(walk_table(), LEFT, horizon=40)
    sampled = cpi_jax.evaluate(walk(discount=None, horizon=40), mostly_left)
    assert exact.cut_share == pytest.approx(truth)
    assert sampled.cut_share == pytest.approx(truth, abs=0.015)
    assert "% of episodes were cut at 40 steps" in " ".join(str(sampled).split())


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore:The mean drifts")
def test_an_average_cost_with_no_range_is_improved_and_called_floored(tmp_path):
    problem = simulator(True, average=True, window=10)
    result = cpi_jax.solve(problem, init=POLICY, budget=1e6)
    rows = np.array([result.policy.probabilities(state) for state in range(5)])
    before, after = (by_step(20, each)[10:].mean() for each in (POLICY, rows))
    best = cpi_jax.exact.optimum(TABLE.with_average()).values[0]
    assert after - before > 0.95 * (best - before)
    assert 0.8 * (after - before) < result.certificate.gain_at_least <= after - before
    assert result.start_return == pytest.approx(3 - after, abs=0.02)

    cpi_jax.save(result, tmp_path)
    record = cpi_jax.load(tmp_path).to_dict()
    assert record == result.to_dict()
    assert record["evidence"] == record["certificate"]["evidence"] == "floored"
    assert 0 < record["certificate"]["unseen_share"] < 0.01
    assert record["certificate"]["first_order_gain_at_most"] is None
    legends = [f.axes[0].get_legend() for f in cpi_jax.plot(tmp_path).values()]
    words = str(result) + " ".join(t.get_text() for each in legends if each for t in each.texts)
    assert all(word in words for word in ("floored bound", "cost per step", "warm-up of 10"))


def test_a_checkpoint_of_another_criterion_is_refused(tmp_path):
    table, kept = last_chance_table(), {"budget": 2e6, "checkpoint": tmp_path / "checkpoint.npz"}
    cpi_jax.solve(table.with_horizon(3), **kept)
    with pytest.raises(InputError, match="with another floored"):
        cpi_jax.solve(table.with_horizon(3).with_floored_evidence(), **kept)


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"discount": None}, "Say what counts"),
        ({"discount": None, "average": True, "horizon": 5}, "an average or a horizon, not both"),
        ({"average": True}, "An average has no discount"),
        ({"window": 5}, "are for average=True"),
        ({"discount": None, "average": True, "window": 0}, "window must be"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"costs": "yes"}, "costs must be True or False"),
        ({"reward_range": None, "return_range": (-1, 1)}, "Give both, or neither"),
    ],
)
def test_a_bad_criterion_is_refused_before_the_step_is_traced(terms, complaint):
    with pytest.raises(InputError, match=complaint):
        walk(step=None, **terms)


def test_a_model_file_never_drops_a_criterion(tmp_path):
    with pytest.raises(InputError, match="no horizon, average"):
        cpi_jax.write_model(TABLE.with_horizon(3), tmp_path / "model.csv")


def test_a_problem_can_be_copied_with_another_step():
    problem = dataclasses.replace(walk(discount=None, average=True, warm_up=0), step=walk_step)
    assert (problem.warm_up, problem.window) == (0, 250)


DISCOUNTED_ONLY = [
    CPI(tolerance=1.0),
    CPI(epsilon=0.1),
    CPI(first_order=True),
    CPI(chooser=choosers.Learner(methods.NPG(exact=True))),
    methods.PaperCPI(exact=True),
    methods.LineSearch(),
    methods.USPI(),
    methods.PSDP(),
    methods.PG(exact=True),
]


@pytest.mark.parametrize(
    ("table", "refused"),
    [
        (TABLE.with_horizon(5), [*DISCOUNTED_ONLY, CPI(chooser=choosers.Regression())]),
        (TABLE.with_average(), DISCOUNTED_ONLY[:3] + DISCOUNTED_ONLY[4:]),
        (
            walk_table().with_floored_evidence(),
            [*DISCOUNTED_ONLY[:3], methods.PaperCPI(exact=True)],
        ),
    ],
)
def test_what_does_not_apply_is_refused_before_any_compiling(table, refused, monkeypatch):
    monkeypatch.setattr("cpi_jax._src.app.runs.solve.begun", None)
    for algorithm in refused:
        with pytest.raises(InputError, match="does not apply to"):
            cpi_jax.solve(table, algorithm)


def command(capsys, line):
    with pytest.raises(SystemExit) as ending:
        main([*line.split(), "--json"])
    out, err = capsys.readouterr()
    return ending.value.code, json.loads(out) if out else err


@pytest.mark.slow
def test_the_command_takes_each_criterion(capsys, tmp_path):
    chain = "chain:n=4 --restart start"
    _, found = command(
        capsys, f"solve {chain} --discount 1 --horizon 5 --budget 1e6 --out {tmp_path}"
    )
    assert (found["start_return"], found["horizon"]) == (pytest.approx(2), 5)
    test = f"certify {chain} --horizon 5 --policy {tmp_path} --baseline uniform --floored"
    status, found = command(capsys, test)
    assert (status, found["certificate"]["evidence"]) == (0, "floored")
    _, found = command(capsys, "solve two-state --average --method exact")
    assert found["values"] == pytest.approx([2, 2])
    for flags in (
        "--average --horizon 3",
        "--window 3",
        "--average --discount 0.9",
        "--average --window 3",
    ):
        status, error = command(capsys, f"evaluate chain --policy uniform {flags}")
        assert (status, "average" in error) == (2, True)


@pytest.mark.slow
def test_a_sweep_has_the_criterion_among_its_axes(tmp_path):
    spec = {"model": "chain:n=4", "restart": "start", "budget": 5e5, "methods": ["cpi", "exact"]}
    groups = [{"horizon": [5, 6], "discount": 1}, {"average": True, "window": 20}]
    found = cpi_jax.sweep(spec | {"group": groups}, tmp_path)
    assert found.results["start_return"].tolist() == pytest.approx([2, 2, 3, 3, 1, 1])
    assert found.summary()["problem"].nunique() == 3
    assert found.results["score"].tolist() == pytest.approx([1] * 6)
    assert found.curves.groupby("run_id")["start_return"].last().round(4).isin([1, 2, 3]).all()
    assert cpi_jax.plot(tmp_path)
