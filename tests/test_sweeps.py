import errno
import os
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pandas as pd
import pytest

import cpi_jax
from cpi_jax import InputError, methods
from cpi_jax._src.app.runs.identity import digest_of, same_digest
from cpi_jax._src.app.sweeps import batches, progress
from cpi_jax._src.policies.coerce import as_policy
from tests.support import walk, walk_table

MODEL = "garnet:states=8,actions=3"
SPEC = {
    "model": MODEL,
    "model_seeds": 2,
    "discount": 0.8,
    "budget": 4e4,
    "seeds": 3,
    "methods": {
        "cpi": {"epsilon": [0.1, 0.003]},
        "=pg": {"method": "pg", "learning_rate": [0.1, 3.0, 1e38]},
    },
}
QUICK = SPEC | {"methods": {"cpi": {"epsilon": 0.003}}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return cpi_jax.sweep(SPEC, tmp_path_factory.mktemp("whole"))


def same_runs(part, whole, **tolerance):
    expected = whole.results.set_index("run_id").loc[part.results["run_id"]].reset_index()
    expected = expected[part.results.columns].astype(part.results.dtypes)
    pd.testing.assert_frame_equal(part.results, expected, **tolerance)


@pytest.mark.slow
def test_the_tables_open_in_pandas_and_agree_with_exact_values(whole):
    table = pd.read_csv(whole.directory / "results.csv")
    assert len(table) == table["run_id"].nunique() == 30
    assert set(table["method"]) == {"cpi", "'=pg"}
    assert set(whole.results["method"]) == {"cpi", "=pg"}
    assert (table["simulator_steps"] <= 4e4).all()
    assert whole.manifest["spec"] == SPEC
    assert {"jax", "cpi-jax"} < set(whole.manifest["versions"])
    for row in whole.results.query("stop_reason != 'failed'").itertuples():
        model = cpi_jax.catalog.garnet(8, 3, seed=row.model_seed, discount=0.8)
        found = cpi_jax.evaluate(model, whole.load(row.run_id).policy, baseline="uniform")
        best = cpi_jax.solve(model, cpi_jax.Exact(), init="uniform")
        assert row.start_return == pytest.approx(found.start_return)
        assert row.score == pytest.approx(found.start_gain / best.start_gain)
        curve = whole.curves[whole.curves["run_id"] == row.run_id]
        assert curve["start_return"].iloc[-1] == pytest.approx(found.start_return, rel=1e-5)
        np.testing.assert_allclose(curve["gain"][1:], np.diff(curve["restart_return"]), atol=1e-5)
    assert whole.results.query("method == 'cpi'")["losing_updates"].sum() == 0
    assert whole.results.query("learning_rate == 3")["losing_updates"].sum() > 0


def test_a_run_that_turns_nan_is_recorded_and_spoils_no_other(whole):
    failed = whole.results["stop_reason"] == "failed"
    assert failed.equals(whole.results["learning_rate"] == 1e38)
    with pytest.raises(InputError, match="NaN"):
        whole.load(whole.results["run_id"][failed].iloc[0])
    assert whole.summary().set_index("variant").loc["=pg learning_rate=1e+38", "failed"] == 6


@pytest.mark.slow
def test_a_run_is_the_same_from_solve(whole):
    model = cpi_jax.catalog.garnet(8, 3, seed=1, discount=0.8).with_restart("mixed")
    alone = cpi_jax.solve(model, cpi_jax.CPI(epsilon=0.003), seed=2, budget=4e4)
    (run_id,) = whole.results.query("model_seed == 1 and seed == 2 and epsilon == 0.003")["run_id"]
    assert alone.simulator_steps == whole.load(run_id).simulator_steps
    assert alone.certificate.gain_at_least == pytest.approx(
        whole.load(run_id).certificate.gain_at_least
    )
    np.testing.assert_allclose(alone.probabilities, whole.load(run_id).probabilities, atol=1e-6)


@pytest.mark.slow
def test_a_simulators_history_ends_with_the_runs_own_return(tmp_path):
    def step(key, state, action):
        return state, action + jax.random.normal(key), False

    model = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=5)
    spec = {"model": {"noisy": model}, "seeds": 1, "budget": 5e4, "methods": {"cpi": {}}}
    found = cpi_jax.sweep(spec, tmp_path)
    result = found.load(found.results["run_id"][0])
    assert result.history[-1].start_return == pytest.approx(result.start_return)


@pytest.mark.slow
def test_a_run_is_the_same_under_vmap_where_others_stop_early(whole, tmp_path):
    wide = cpi_jax.sweep(SPEC | {"methods": {"cpi": SPEC["methods"]["cpi"]}}, tmp_path, width=4)
    assert set(wide.results["stop_reason"]) == {"converged", "budget"}
    same_runs(wide, whole, rtol=1e-4)


def test_a_sweep_is_extended_and_never_repeats_a_run(whole, tmp_path):
    counts = []
    for spec in (QUICK | {"seeds": 1}, QUICK, QUICK | {"seeds": [2]}):
        counts.append([])
        found = cpi_jax.sweep(spec, tmp_path, progress=lambda done, _: counts[-1].append(done))
    assert counts == [[1, 2], [3, 4, 5, 6], []]
    assert len(found.results) == 6
    same_runs(found, whole, check_exact=True)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return cpi_jax.sweep(QUICK | {"seeds": 20}, tmp_path_factory.mktemp("calm"))


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_twenty_crashes_change_nothing(calm, tmp_path, monkeypatch, error):
    """From a random write onwards, every write fails, as if the process were gone."""
    spec, random = calm.manifest["spec"], np.random.default_rng(0)
    for _ in range(20):
        left = iter(range(random.integers(1, 20)))

        def failing(real, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise error
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            with pytest.raises(type(error)):
                cpi_jax.sweep(spec, tmp_path / "rough")
    assert 0 < len(list((tmp_path / "rough" / "runs").glob("r*"))) < 40
    cpi_jax.sweep(spec, tmp_path / "rough")
    for name in ("results.csv", "curves.csv"):
        assert (tmp_path / "rough" / name).read_bytes() == (calm.directory / name).read_bytes()


def test_a_folder_with_another_experiment_or_writer_is_refused(whole, tmp_path):
    before = (whole.directory / "results.csv").read_bytes()
    with pytest.raises(InputError, match=r"different experiment.*budget = 40000"):
        cpi_jax.sweep(SPEC | {"budget": 5e4}, whole.directory)
    with (
        filelock.FileLock(whole.directory / ".lock"),
        pytest.raises(InputError, match="Another process"),
    ):
        cpi_jax.sweep(SPEC, whole.directory)
    assert (whole.directory / "results.csv").read_bytes() == before
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="but no sweep"):
        cpi_jax.sweep(SPEC, tmp_path)


def test_files_are_found_beside_the_spec_and_may_not_change(tmp_path):
    model = "state,action,next_state,probability,cost\n0,a,0,1,{}\n0,b,0,1,3\n"
    (tmp_path / "m.csv").write_text(model.format(1))
    (tmp_path / "s.toml").write_text('model = "m.csv"\ndiscount = 0.5\n[methods.exact]')
    row = cpi_jax.sweep(tmp_path / "s.toml", tmp_path).results.iloc[0]
    assert (row["start_return"], row["score"], row["objective"]) == (2, 1, "cost")
    (tmp_path / "m.csv").write_text(model.format(2))
    with pytest.raises(InputError, match="model or first policy has changed"):
        cpi_jax.sweep(tmp_path / "s.toml", tmp_path)


def test_problems_that_differ_are_never_compared(tmp_path):
    groups = [
        {"discount": g, "methods": {name: {"method": "exact"}}}
        for g, name in [(0.5, "a"), (0.9, "b")]
    ]
    found = cpi_jax.sweep({"model": "chain:n=4", "group": groups}, tmp_path)
    assert found.summary()["problem"].tolist() == [
        "chain:n=4, discount=0.5",
        "chain:n=4, discount=0.9",
    ]
    assert found.improvements().empty


def test_a_simulator_is_known_by_its_program():
    def digest(goal=20, sign=1.0):
        def step(key, state, action):
            position = state[0] + action
            return (position, jax.random.split(state[1])[0]), sign * action, position == goal

        problem = cpi_jax.Problem(
            step=step,
            restart=lambda key: (0, key),
            observe=lambda state: state[0],
            num_actions=2,
            reward_range=(-1, 1),
            discount=0.9,
        )
        return digest_of(problem, as_policy(problem, None))

    usual, rare, flipped = digest(), digest(goal=10), digest(sign=-1.0)
    assert same_digest(usual, digest())
    assert not same_digest(usual, rare)
    assert same_digest(usual, usual | {"traced_by": "another JAX", "hash": ""})
    assert not same_digest(usual, flipped | {"traced_by": "another JAX"})


def test_a_batch_that_fails_is_recorded_and_tried_again(whole, tmp_path, monkeypatch):
    def broken(device, batched):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(batches, "program", broken)
        assert cpi_jax.sweep(QUICK, tmp_path).results["error"].str.contains("memory").all()
    same_runs(cpi_jax.sweep(QUICK, tmp_path), whole)


def test_a_batch_too_large_for_the_memory_is_halved(whole, tmp_path, monkeypatch):
    real, widths = batches._train, []

    def small(inputs, seeds, width, *arguments):
        widths.append(width)
        if width > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return real(inputs, seeds, width, *arguments)

    monkeypatch.setattr(batches, "_train", small)
    same_runs(cpi_jax.sweep(QUICK, tmp_path, width=4), whole)
    assert set(widths) == {4, 2, 1}


@pytest.mark.slow
def test_a_users_simulator_from_python(tmp_path):
    spec = {
        "budget": 6e4,
        "seeds": 2,
        "methods": {"mine": {"method": methods.PG, "network": "linear", "learning_rate": 0.3}},
    }
    found = cpi_jax.sweep(spec | {"model": {"$walk$": walk()}}, tmp_path)
    assert (found.results["start_return_low"] < found.results["start_return"]).all()
    assert (found.results["start_gain"] > 0.2).all()
    last = found.curves.groupby("run_id")["start_return"].last()
    truth = pytest.approx(cpi_jax.exact.optimum(walk_table()).values[0], abs=0.1)
    assert last.to_numpy() == truth
    assert (found.results["start_return_low"] < last.to_numpy()).all()
    assert (last.to_numpy() < found.results["start_return_high"]).all()
    assert found.summary()["score"].iloc[0] > 0.9
    assert cpi_jax.plot(found)["curves"].axes[0].get_title() == "$walk$"
    with pytest.raises(InputError, match="has changed"):
        cpi_jax.sweep(spec | {"model": {"$walk$": walk(start=None)}}, tmp_path)


def test_every_figure_is_drawn_and_the_statistics_tell_methods_apart(whole, tmp_path):
    figures = cpi_jax.plot(whole.directory)
    assert list(figures) == [
        *("scores", "improvement", "profiles", "sensitivity"),
        *("curves", "areas", "thresholds", "losses"),
    ]
    for figure in figures.values():
        figure.savefig(tmp_path / "figure.png", dpi=30)
    pairs = whole.improvements().set_index(["variant", "over"])["probability"]
    assert pairs["cpi epsilon=0.003", "=pg learning_rate=1e+38"] == 1


def test_damaged_tables_are_refused_and_rebuilt(whole, tmp_path):
    copy = Path(shutil.copytree(whole.directory, tmp_path / "copy"))
    (copy / "results.csv").write_text("run_id\nx")
    next(copy.glob("runs/r*/row.json")).write_text("{")
    with pytest.raises(InputError, match="rebuild"):
        cpi_jax.plot(copy)
    same_runs(cpi_jax.sweep(SPEC, copy), whole, check_exact=True)
    assert len(cpi_jax.Sweep(copy).results) == 30


def test_areas_and_thresholds_follow_the_policy_in_hand():
    """In 100 steps `a` saves 10 at step 20, `b` 5 at 10, `c` is withdrawn, and `d` fails."""
    costs = {"a": [(0, 9030), (20, 9020)], "b": [(0, 30), (10, 25)], "c": [(0, 30), (50, 20)]}
    rows = [(name, *point) for name in costs for point in costs[name]]
    points = pd.DataFrame(rows, columns=["run_id", "simulator_steps", "start_return"])
    runs = pd.DataFrame({"run_id": [*"abcd"], "variant": [*"abcd"], "start_gain": [10, 5, 0, None]})
    runs = runs.assign(task=0, budget=100, simulator_steps=90, objective="cost")
    runs = runs.assign(gain_at_least=[8, None, 0, None], stop_reason=[*["budget"] * 3, "failed"])
    found = progress.with_speeds(runs, points.assign(gain_error=1.0), 0.9)
    assert found["area"].tolist() == pytest.approx([0.8, 0.45, 0, 0])
    assert found["steps_to_threshold"].tolist() == [20, np.inf, np.inf, np.inf]
    in_noise = progress.with_speeds(runs, points.assign(gain_error=11.0), 0.9)
    assert in_noise[["area", "steps_to_threshold"]].isna().all(axis=None)


@pytest.mark.slow
def test_curves_have_the_first_policy_and_a_gates_learner_and_floor(tmp_path):
    table = cpi_jax.catalog.garnet(8, 3, discount=0.8)
    first = np.eye(3)[np.zeros(8, int)]  # A softmax can only come near it.
    spec = {"model": table, "init": {"rule": first}, "budget": 2e5}
    found = cpi_jax.sweep(spec | {"methods": {"cpi": {"chooser": "npg"}, "npg": {}}}, tmp_path)
    exact = cpi_jax.evaluate(table, first).start_return
    assert found.curves.query("update == 0")["start_return"].tolist() == pytest.approx(
        [exact] * 2, abs=1e-5
    )
    gated = found.results.iloc[0]
    assert set(found.learners["run_id"]) == {gated["run_id"]}
    assert len(found.learners) > 30
    assert found.learners["start_return"].iloc[-1] == pytest.approx(gated["start_return"], rel=0.05)
    _, learner, floor, _ = cpi_jax.plot(found)["curves"].axes[0].lines
    assert learner.get_ydata()[-1] == found.learners["start_return"].iloc[-1]
    assert floor.get_ydata()[-1] == pytest.approx(exact + gated["gain_at_least"], rel=1e-4)
