"""`saved/vN` was written in format version N. Every later release must open it, as it is."""

import collections
import json
import re
import shutil

import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError, methods
from cpi_jax._src.methods import driver
from tests import saved_runs, unfinished
from tests.support import (
    SAVED,
    awkward_table,
    load_saved,
    mostly_left,
    on_walk_table,
    walk,
    walk_table,
)

SECOND, THIRD = SAVED.with_name("v2"), SAVED.with_name("v3")
CHAIN = cpi_jax.catalog.chain(10, discount=0.9)
LEFT = [[0.7, 0.3]] * 6
SPEC = {
    "model": "chain:n=4",
    "discount": 0.8,
    "budget": 1e5,
    "seeds": 2,
    "methods": {"cpi": {}, "exact": {}},
}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "copy")


def assert_holds_all_of(result, written):
    read, certificate = result.to_dict(), written.pop("certificate")
    certificate["statement"] = str(result.certificate)  # Its wording is not stored data.
    if not certificate.pop("first_order_sampled", True):  # That number followed from the range.
        certificate["first_order_gain_at_most"] = None
    for old, new in zip(written.pop("history"), read["history"], strict=True):
        assert old.items() <= new.items()
    assert written.items() <= read.items()
    assert certificate.items() <= read["certificate"].items()


@pytest.mark.parametrize("name", ["table", "simulator"])
def test_a_run_opens_whole(name):
    written = json.loads((SAVED / name / "run.json").read_text())["result"]
    result = load_saved(name)
    assert_holds_all_of(result, written)
    assert len(result.history) == result.certificate.updates > 0
    by_update = {"step_sizes", "gains"} if len(result.history) > 1 else set()
    assert set(cpi_jax.plot(SAVED / name)) == {"returns", "occupancy"} | by_update


def test_a_saved_table_still_earns_what_was_reported():
    table, result = awkward_table(), load_saved("table")
    for policy in (result.policy, cpi_jax.read_policy(SAVED / "table" / "policy.csv", table)):
        assert cpi_jax.evaluate(table, policy).start_return == pytest.approx(result.start_return)


@pytest.mark.parametrize("name", ["simulator", "softmax"])
def test_saved_rules_and_networks_still_act_as_they_did(name):
    result = load_saved(name)
    policy = on_walk_table(result.policy)
    np.testing.assert_allclose(policy, np.loadtxt(SAVED / f"{name}.txt"), atol=1e-6)
    low, high = result.start_return_interval
    assert low <= cpi_jax.evaluate(walk_table(), policy).start_return <= high


@pytest.mark.parametrize("name", ["model.csv", "model.npz"])
def test_an_exported_model_opens_whole(name):
    table, written = cpi_jax.read_model(SAVED / name), awkward_table()
    assert (table.states, table.actions, table.discount) == (written.states, written.actions, 0.8)
    ours, theirs = (cpi_jax.solve(each, cpi_jax.Exact()).to_dict() for each in (table, written))
    assert ours == theirs


def resume(folder, **options):
    algorithm, checkpoint = cpi_jax.CPI(epsilon=0.01), folder / "checkpoint.npz"
    return cpi_jax.solve(CHAIN, algorithm, budget=1e6, checkpoint=checkpoint, **options)


@pytest.mark.slow
def test_a_checkpoint_resumes(copy):
    rounds = []
    result = resume(copy, progress=lambda *now: rounds.append(now))
    assert (result.stop_reason, len(result.history)) == ("converged", 1)
    assert rounds[0][0] > result.history[0].simulator_steps  # That round was not made again.
    assert 0 < result.certificate.gain_at_least <= result.restart_gain


@pytest.mark.filterwarnings("ignore:This sweep was begun with other versions")
def test_a_sweep_opens_whole_and_is_extended(copy):
    before, made = cpi_jax.Sweep(copy / "sweep"), []
    assert before.manifest["spec"] == SPEC
    assert before.summary()["score"].tolist() == pytest.approx([1, 1])
    assert len(before.curves) == 4
    for row in before.results.itertuples():
        assert before.load(row.run_id).start_return == pytest.approx(5 * 0.8**3)

    wider = SPEC | {"methods": SPEC["methods"] | {"again": {"method": "exact"}}}
    after = cpi_jax.sweep(wider, copy / "sweep", progress=lambda done, _: made.append(done))
    assert made == [5, 6]
    assert after.results[:4][before.results.columns].equals(before.results)


CHECKPOINTS = {
    "cpi": (walk, cpi_jax.CPI(), mostly_left, 1e6),
    "ppo": (walk, methods.PPO(network=cpi_jax.MLP((8,)), max_updates=4), None, 1e5),
    "cpi-alpha": (lambda: CHAIN, methods.FixedStep(max_updates=4), None, 1e5),
    "cpi-paper": (lambda: CHAIN, methods.PaperCPI(exact=True, max_updates=4), None, 1e5),
}


def resume_kind(name, folder, **changes):
    make, algorithm, init, budget = CHECKPOINTS[name]
    options = {"problem": make(), "algorithm": algorithm, "init": init, "budget": budget} | changes
    return cpi_jax.solve(**options, checkpoint=folder / "checkpoints" / f"{name}.npz")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written under other versions")
@pytest.mark.parametrize("name", ["ppo", "cpi-alpha", "cpi-paper"])
def test_every_kind_of_checkpoint_resumes(copy, name):
    with np.load(copy / "checkpoints" / f"{name}.npz") as saved:
        returns = json.loads(str(saved["record"]))["returns"]
    history = resume_kind(name, copy).history
    assert [update.restart_return for update in history[:2]] == pytest.approx(returns)
    assert len(history) == 4


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore:.*written under other versions")
def test_a_simulators_checkpoint_resumes_with_its_chooser_and_its_spent_delta(copy):
    def interrupt(*progress):
        raise KeyboardInterrupt

    with np.load(path := copy / "checkpoints" / "cpi.npz") as saved:
        bounds, gain = saved["state.bounds"], saved["history.gain_at_least"][0]
    resume_kind("cpi", copy, progress=interrupt)
    with np.load(path) as saved:  # It is now in the present format.
        assert saved["delta_shares"] >= bounds > 0
        assert saved["start_gain_at_least"] == -np.inf
    result = resume_kind("cpi", copy)
    assert result.settings["algorithm"]["chooser"]["type"] == "PolicySearch"
    assert result.history[0].gain_at_least == gain
    values = [cpi_jax.exact.values(walk_table(), p) for p in (on_walk_table(result.policy), LEFT)]
    assert gain < result.certificate.gain_at_least <= (values[0] - values[1])[:5].mean()
    assert result.certificate.first_order_gain_at_most


@pytest.mark.parametrize(
    "changes",
    [
        lambda: {"algorithm": cpi_jax.CPI(first_order=False)},
        lambda: {"init": None},
        lambda: {"problem": walk(reward_range=(-1, 1))},
    ],
)
def test_an_old_checkpoint_of_another_run_is_refused(copy, changes):
    with pytest.raises(InputError, match="unfinished run with another"):
        resume_kind("cpi", copy, **changes())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This sweep was begun with other versions")
def test_a_simulators_sweep_is_extended_with_the_chooser_that_it_began_with(copy):
    spec = {"model": {"walk": walk()}, "init": {"left": mostly_left}, "budget": 2e5}
    before = cpi_jax.Sweep(copy / "simulator-sweep").results
    after = cpi_jax.sweep(spec | {"seeds": 2, "methods": {"cpi": {}}}, copy / "simulator-sweep")
    assert after.results[:1][before.columns].equals(before)
    added = after.load(after.results["run_id"][1], code={"policy": mostly_left})
    assert added.settings["algorithm"]["chooser"]["type"] == "PolicySearch"
    assert after.manifest["defaults"]["chooser"] == "policy-search"


@pytest.mark.parametrize("folder", [SECOND, THIRD], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", saved_runs.RUNS)
def test_a_later_run_opens_whole_and_acts_as_it_did(name, folder):
    _, rule, ask = saved_runs.RUNS[name]
    result = cpi_jax.load(folder / name, code=rule and {"policy": rule})
    assert_holds_all_of(result, json.loads((folder / name / "run.json").read_text())["result"])
    assert result.certificate.gain_at_least > 0
    answers = np.loadtxt(folder / f"{name}.txt", ndmin=2)
    np.testing.assert_allclose(ask(result.policy), answers, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore:.*written under other versions")
def test_a_checkpoint_of_version_2_resumes(tmp_path):
    shutil.copy(SECOND / "checkpoint.npz", tmp_path)
    spent = []
    result = saved_runs.checkpointed(tmp_path, progress=lambda steps, *_: spent.append(steps))
    assert spent[0] > 1.5e5
    values = [cpi_jax.exact.values(walk_table(), p) for p in (on_walk_table(result.policy), LEFT)]
    assert 0 < result.certificate.gain_at_least <= (values[0] - values[1])[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written under other versions")
@pytest.mark.parametrize("folder", [SECOND, THIRD], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", unfinished.RUNS)
def test_an_unfinished_run_keeps_its_policy_steps_delta_and_learner(name, folder, tmp_path):
    shutil.copy(path := folder / "unfinished" / f"{name}.npz", tmp_path)
    with pytest.MonkeyPatch.context() as patch:  # It is opened and written again, with no round.
        patch.setattr(driver, "advance", interrupt)
        unfinished.solve(name, tmp_path)
    places = {"state.meter.spent": "steps", "state.record.bounds": "delta_shares"}
    places |= {"state.policy": "policy", "state.memory": "learner"}
    with np.load(path) as old, np.load(tmp_path / path.name) as new:
        names = {each: each for each in old if each != "record"}
        if folder == SECOND:
            places = places if name != "ppo" else {"state.actor": "learner.actor"}
            names = {
                n: n.replace(a, b, 1) for n in old for a, b in places.items() if n.startswith(a)
            }
        if name == "environment":  # Its copies were never saved, only tickets for them.
            names = {was: now for was, now in names.items() if ".walkers." not in was}
        assert len(names) > 5
        parts = collections.defaultdict(list)
        for was, now in names.items():  # Each of Adam's moments is now one vector.
            parts[re.sub(r"(\.[mn]u)\..*", r"\1", now)].append(old[was].ravel())
        for now, arrays in parts.items():
            np.testing.assert_array_equal(np.concatenate(arrays), new[now].ravel(), now)
        steps, updates = int(new["steps.low"]), int(new["updates"])

    spent = []
    result = unfinished.solve(name, tmp_path, progress=lambda steps, *_: spent.append(steps))
    assert (
        steps
        < spent[0]
        <= result.simulator_steps + result.evaluation_steps
        <= unfinished.RUNS[name][-1]
    )
    assert len(result.history) >= updates
    assert name == "ppo" or 0 < result.certificate.gain_at_least <= 1.1 * getattr(
        result, f"{result.certificate.gain_from}_gain"
    )


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written under other versions")
def test_an_old_checkpoint_keeps_the_restarts_that_were_then_the_default(tmp_path):
    shutil.copy(SECOND / "unfinished" / "simulator.npz", tmp_path / "kept.npz")
    options = {"init": mostly_left, "budget": 6e5, "checkpoint": tmp_path / "kept.npz"}
    for _ in range(2):
        result = cpi_jax.solve(walk(start_share=0.25), **options, progress=interrupt)
        assert result.settings["start_share"] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This sweep was begun with other versions")
@pytest.mark.parametrize(
    ("folder", "source"), [(SECOND, "restart"), (THIRD, "start")], ids=["v2", "v3"]
)
def test_an_unfinished_sweep_goes_on_as_it_began(folder, source, tmp_path):
    before = cpi_jax.Sweep(
        shutil.copytree(folder / "unfinished" / "sweep", tmp_path / "sweep")
    ).results
    after = unfinished.sweep(tmp_path).results
    assert (len(before), len(after)) == (1, 3)
    kept = after["run_id"].isin(before["run_id"])  # With two devices, any run may end first.
    assert after[kept][before.columns].reset_index(drop=True).equals(before)
    assert after["gain_from"][~kept].tolist() == [source] * 2
    assert (after["gain_at_least"] > 0).all()


@pytest.mark.filterwarnings("ignore:This sweep was begun with other versions")
def test_a_sweep_of_version_2_opens_whole_and_is_extended(tmp_path):
    before, made = cpi_jax.Sweep(shutil.copytree(SECOND / "sweep", tmp_path / "sweep")), []
    returns = [before.load(run).start_return for run in before.results["run_id"]]
    assert returns == pytest.approx([2, 1])
    wider = saved_runs.SPEC | {"methods": {"cpi": {}, "exact": {}}}
    after = cpi_jax.sweep(wider, tmp_path / "sweep", progress=lambda done, _: made.append(done))
    assert made == [3, 4]
    kept = after.results[after.results["method"] == "cpi"].reset_index(drop=True)
    assert kept[before.results.columns].equals(before.results)


def rewrite_record(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {"record": change(str(arrays["record"]))})


OPENERS = {
    "table/run.json": lambda folder: cpi_jax.load(folder / "table"),
    "sweep/manifest.json": lambda folder: cpi_jax.Sweep(folder / "sweep"),
    "sweep/plan.json": lambda folder: cpi_jax.sweep(SPEC, folder / "sweep"),
    "model.npz": lambda folder: cpi_jax.read_model(folder / "model.npz"),
    "checkpoint.npz": resume,
}


@pytest.mark.parametrize("name", OPENERS)
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: json.dumps(json.loads(text) | {"version": 4}), "Upgrade"),
        (lambda text: text[:-9], "damaged"),
    ],
    ids=["newer", "damaged"],
)
def test_a_newer_or_damaged_file_is_refused_and_left_alone(copy, name, change, complaint):
    if (path := copy / name).suffix == ".npz":
        rewrite_record(path, change)
    else:
        path.write_text(change(path.read_text()))
    content = path.read_bytes()
    with pytest.raises(InputError, match=complaint):
        OPENERS[name](copy)
    assert path.read_bytes() == content
