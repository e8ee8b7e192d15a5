"""What a result claims by default, in Python, on the command line and in a sweep."""

import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, Stop, estimate, exact, methods
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.world.host.stage import Stage
from cpi_jax.choosers import Learner
from experiments.audit.proposers import Place
from experiments.audit.unbounded import Offering
from tests.support import always, mostly_left, walk

KEY = jax.random.key(0)
# Action 1 loses a little in the start state 0, and gains a lot in state 1, where restarts are.
PAY = np.array([[1, 0.8], [0, 1]])
TABLE = cpi_jax.tabular(
    [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], 1.0, PAY.ravel(), discount=0.5, start=[1, 0]
)


def machine(pay=PAY):
    def step(key, state, action):
        return state, jnp.asarray(pay)[state, action], False

    ends = {"restart": lambda key: 1, "start": lambda key: 0}
    return cpi_jax.Problem(step=step, **ends, num_actions=2, discount=0.5, reward_range=(0, 1))


def careful(state):
    return jnp.int32(0)


def rushing(state):
    return jnp.int32(1)


class Rush(cpi_jax.choosers.Chooser):
    def choose(self, problem, policy, memory, meter, effort):
        return always(1), memory, meter


def command(capsys, line):
    with pytest.raises(SystemExit) as exit:
        main([*line.split(), "--json"])
    return exit.value.code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("source", "verdict"), [(None, "worse"), ("restart", "better")])
def test_certify_judges_from_starts_in_python_and_on_the_command_line(source, verdict, capsys):
    options = {"gain_from": source} if source else {}
    found = cpi_jax.certify(machine(), rushing, baseline=careful, **options)
    assert (found.verdict, found.certificate.gain_from) == (verdict, source or "start")
    line = f"certify {__file__}:machine --policy {__file__}:rushing --baseline {__file__}:careful"
    status, printed = command(capsys, line + f" --gain-from {source}" * bool(source))
    assert (status == 0, printed) == (verdict == "better", found.to_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "chooser", [Rush(), Learner(Offering(always(1)))], ids=["greedy", "learner"]
)
def test_what_loses_from_the_start_is_returned_only_if_asked_for(chooser):
    kept = cpi_jax.solve(machine(), CPI(chooser=chooser), init=always(0), budget=1e5)
    assert kept.policy.probabilities(0)[1] == 0
    assert (kept.certificate.start_gain_at_least, kept.certificate.updates) == (0, 0)
    assert kept.candidate.probabilities(0)[1] == 1
    assert ("from the start" if isinstance(chooser, Rush) else "failed to match") in kept.advice

    algorithm = CPI(chooser=chooser, gain_from="restart")
    with pytest.warns(UserWarning, match="is worse than the first"):
        taken = cpi_jax.solve(machine(), algorithm, init=always(0), budget=1e5)
    assert 0 < taken.certificate.gain_at_least <= 0.75 * 2 - 0.25 * 0.4
    assert taken.certificate.start_gain_at_least <= -0.4


@pytest.mark.slow
def test_on_a_table_the_start_is_guarded_exactly_by_both_drivers():
    options = {"init": [[1, 0], [1, 0]], "budget": 1e5}
    result = cpi_jax.solve(TABLE, CPI(chooser=Rush()), **options)
    run = cpi_jax.run(TABLE, CPI(chooser=Rush()), KEY, **options)
    assert len(result.history) == run.updates == 1  # The history keeps what was accepted.
    assert result.start_return == exact.values(TABLE, run.policy)[0] == 2
    assert result.certificate.gain_at_least == run.certificate.gain_at_least == 0

    # A policy that is just as good from the start is returned, which no sampled bound could show.
    best = cpi_jax.solve(TABLE, **options)
    assert (best.certificate.start_gain_at_least, best.restart_gain) == (0, pytest.approx(1))


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, "start"])
def test_a_table_returns_nothing_that_is_worse_by_its_exact_figures(source):
    def table(rare):
        """Running hard pays twice as much, but once in a million steps it scraps the machine."""
        states, after, chances = [0, 0, 0, 1], [0, 0, 1, 1], [1, 1 - 1e-6, 1e-6, 1]
        return cpi_jax.tabular(
            states, [0, 1, 1, 0], after, chances, [0.5, 1, rare, 0], discount=0.9
        )

    for problem in (
        table(1).with_average(warm_up=20, window=20),
        table(-1e7).with_floored_evidence(),
    ):
        result = cpi_jax.solve(problem, CPI(gain_from=source), init=[[1, 0], [1, 0]], budget=2e5)
        assert result.history
        assert (result.certificate.updates, result.probabilities[0, 1]) == (0, 0)
        assert "withdrawn" in str(result)


@pytest.mark.slow
def test_a_step_after_the_end_changes_nothing():
    problem, algorithm = machine(), CPI(chooser=Rush())
    state, step = algorithm.init(problem, KEY, budget=1e5, init=always(0)), jax.jit(algorithm.step)
    while state.stop == Stop.RUNNING:
        state, _ = step(problem, state)
    later, info = step(problem, state)
    assert (info.updated, int(later.meter.spent)) == (False, int(state.meter.spent))
    assert algorithm.claims(later).gain_at_least == later.policy.probabilities(0)[1] == 0


def test_an_interrupted_run_returns_nothing_that_awaits_its_closing_test():
    def interrupt(steps, budget, updates):
        if updates:
            raise KeyboardInterrupt

    result = cpi_jax.solve(
        machine(), CPI(chooser=Rush()), init=always(0), budget=1e5, progress=interrupt
    )
    assert (len(result.history), result.policy.probabilities(0)[1]) == (1, 0)


@pytest.mark.slow
def test_python_the_command_and_a_sweep_agree(tmp_path, capsys):
    result = cpi_jax.solve(cpi_jax.catalog.chain(6), budget=1e5)
    _, printed = command(capsys, "solve chain:n=6 --budget 1e5")
    spec = {"model": "chain:n=6", "budget": 1e5, "methods": ["cpi"]}
    (row,) = cpi_jax.sweep(spec, tmp_path).results.itertuples()
    assert printed["certificate"] == result.to_dict()["certificate"]
    assert row.simulator_steps == result.simulator_steps
    assert row.gain_at_least == pytest.approx(result.certificate.gain_at_least, rel=1e-5)
    assert walk(start_share=0.25).start_share == machine().start_share


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [CPI(), methods.PPO()], ids=lambda each: each.name)
def test_every_step_is_counted_and_within_the_budget(algorithm):
    gymnasium = pytest.importorskip("gymnasium")
    from tests.environments import Walk

    taken = []

    class Counting(gymnasium.Wrapper):
        def step(self, action):
            taken.append(action)
            return self.env.step(action)

    options = {"horizon": 12, "restart": lambda env, seed: env.reset(seed=seed)}
    problem, rows = cpi_jax.from_gymnasium(lambda: Counting(Walk()), **options), []
    taken.clear()
    with contextlib.closing(Stage(problem.runner.findings.recipe)) as stage:
        assert stage.can_be_copied
    assert (opening := len(taken)) <= 304  # The fixed check that the manual states.
    taken.clear()
    result = cpi_jax.solve(problem, algorithm, budget=2e4, callback=rows.append)
    assert 0.95 * 2e4 < (counted := result.simulator_steps + result.evaluation_steps) <= 2e4
    assert len(taken) == counted + opening

    curve = result.curve
    assert curve["learner_return"].count() >= 50
    assert curve["learner_return"].dropna().iloc[-1] > curve["learner_return"].dropna().iloc[0]
    assert np.log(2) + 1e-6 >= curve["entropy"][0] > 0.6 > curve["entropy"].min()
    assert curve["kl"].min() >= 0 < curve["kl"].max()
    assert all(type(value) is float for row in rows for value in row.values())
    for name in ("steps", "learner_return", "entropy", "gain_at_least"):
        np.testing.assert_array_equal([row[name] for row in rows], curve[name])


@pytest.mark.slow
def test_an_unproved_candidate_is_saved_and_can_be_certified(tmp_path):
    problem, learner = walk(reward_range=(-30, 30)), Learner(Offering(always(1)))
    result = cpi_jax.solve(problem, CPI(chooser=learner), init=mostly_left, budget=5e4)
    assert (result.history, result.certificate.gain_at_least) == ((), 0)
    cpi_jax.save(result, tmp_path)
    loaded = cpi_jax.load(tmp_path, code={"policy": mostly_left, "policy_2": always(1).function})
    assert loaded.curve.equals(result.curve)
    assert cpi_jax.certify(problem, loaded.candidate, baseline=mostly_left).verdict == "better"

    advised = float(result.advice.split("Try a budget of ")[1].split(". ")[0])
    assert cpi_jax.solve(problem, CPI(chooser=learner), init=mostly_left, budget=advised).history


class Sneaking(methods.Algorithm):
    def first_state(self, problem, policy, meter):
        return Place(policy, meter, jnp.int32(Stop.RUNNING))

    def step(self, problem, state):
        problem.step(KEY, problem.restart(KEY), 0)


@pytest.mark.slow
def test_a_learner_of_ones_own_can_step_only_through_the_meter():
    with pytest.raises(InputError, match="sample_steps"):
        cpi_jax.solve(walk(), CPI(chooser=Learner(Sneaking())), budget=1e4)

    problem, meter = walk(), Sneaking().init(walk(), KEY, budget=1000).meter
    steps, _, meter = estimate.sample_steps(
        problem, always(1), estimate.walkers(problem, 16), meter, 100
    )
    assert int(meter.spent) == steps.valid.sum() == 1000
    position, after = steps.observation["position"], steps.next_observation["position"]
    np.testing.assert_array_equal(steps.reward == 1, after == 5)
    np.testing.assert_array_equal(position[1:][~steps.last[:-1]], after[:-1][~steps.last[:-1]])


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_progress_is_shown_where_someone_watches(place, monkeypatch, capsys):
    shown = []

    class Notebook:
        def display(self, content, **options):
            return self

        def update(self, content, **options):
            shown.append(content["text/html"])

    if place == "notebook":
        for name in ("ipykernel", "IPython", "IPython.display"):
            monkeypatch.setitem(sys.modules, name, Notebook())
    if place == "terminal":
        monkeypatch.setattr("sys.stderr.isatty", lambda: True)
        monkeypatch.setenv("TERM", "xterm")
    cpi_jax.solve(TABLE, budget=1e5)
    assert ("of 1e+05 steps" in capsys.readouterr().err + "".join(shown)) == (place != "log")
