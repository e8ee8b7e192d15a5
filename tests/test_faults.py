"""Inputs that once gave a wrong number, lost a file or met a dead end."""

import collections
import errno
import json
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.base import machine
from tests.support import awkward_table, walk

GRID = [(0, 1), (2, 3)], ["east", "south"], [(2, 3), (4, 5)], 1.0, [1, 2]


def coin(step, **changes):
    options = {"restart": lambda key: 0.0, "num_actions": 2, "reward_range": (0, 1)}
    return cpi_jax.Problem(step=step, discount=0.5, **options | changes)


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


@pytest.fixture(scope="module")
def runs():
    keys = jax.random.split(jax.random.key(0), 2)
    return jax.vmap(lambda k: cpi_jax.run(awkward_table(), cpi_jax.CPI(), k, budget=1e5))(keys)


def test_a_late_nan_is_refused_although_the_observation_hides_it():
    def step(key, state, action):
        return jnp.where(state == 39, jnp.nan, state + 1), 0.5, False

    problem = coin(step, observe=lambda state: state.astype(int)).with_discount(0.99)
    with pytest.raises(cpi_jax.InputError, match="holds NaN"):
        cpi_jax.evaluate(problem, None, rollouts=100)


def test_tiny_rewards_are_right_or_refused():
    def paying(size):
        return cpi_jax.tabular(0, 0, [0, 0], 0.5, [0, size], discount=0.99)

    low, high = cpi_jax.evaluate(paying(2e-25), None, rollouts=2000).start_return_interval
    assert 0.8e-23 < low < 1e-23 < high < 1.2e-23
    assert cpi_jax.evaluate(paying(1e-37), None).start_return == pytest.approx(5e-36, 1e-9, 0)
    for tiny in (paying(1e-37), coin(lambda k, s, a: (s, 0.0, True), reward_range=(0, 1e-37))):
        with pytest.raises(cpi_jax.InputError, match="size 1e-37 would be lost"):
            cpi_jax.evaluate(tiny, None, rollouts=2000)
    unbounded = coin(lambda k, s, a: (s, 1e-20 * jax.random.normal(k), True), reward_range=None)
    low, high = cpi_jax.evaluate(unbounded, None, rollouts=2000).start_return_interval
    assert low < 0 < high


def test_a_discount_too_near_one_is_not_called_converged(capsys):
    assert command("solve", "chain:n=50", "--discount", 1 - 1e-16, "--method", "exact") == 0
    text, errors = capsys.readouterr()
    assert "discount 0.9999999999999999" in text
    assert "converged" not in text
    assert "are exact" not in text
    assert "Not converged" in errors


def test_each_tuple_is_one_label_wherever_it_goes(tmp_path):
    grid = cpi_jax.tabular(*GRID, discount=0.5)
    result = cpi_jax.solve(grid, cpi_jax.Exact())
    assert (result.states, list(result.values)) == (((0, 1), (2, 3), (4, 5)), [2, 2, 0])
    cpi_jax.save(result, tmp_path)
    assert cpi_jax.load(tmp_path).actions_at((2, 3)) == {"south": 1}
    assert cpi_jax.read_policy(tmp_path / "policy.csv", grid)[:2].tolist() == [[1, 0], [0, 1]]
    cpi_jax.export(tmp_path, tmp_path / "policy.py")
    exec((tmp_path / "policy.py").read_text(), module := {})
    assert module["act"]((0, 1)) == "east"
    cpi_jax.write_model(grid, tmp_path / "grid.npz")
    assert cpi_jax.read_model(tmp_path / "grid.npz").states == grid.states
    with pytest.raises(cpi_jax.InputError, match="would not keep the label"):
        cpi_jax.write_model(grid, tmp_path / "grid.csv")
    mixed = cpi_jax.tabular([(np.int64(1), 2)], [(0, -1)], ["end"], 1.0, 1.0, discount=0.5)
    assert repr((mixed.states, mixed.actions)) == "(((1, 2), 'end'), ((0, -1),))"


def test_a_table_whose_ids_start_at_one_answers_by_label_and_by_position():
    table = cpi_jax.tabular([1, 1, 2, 2], [1, 2, 1, 2], [2, 1, 2, 2], 1, [0, 1, 3, 0], discount=0.1)
    result = cpi_jax.solve(table, cpi_jax.Exact())
    assert (result.actions_at(1), result.actions_at(2)) == ({2: 1}, {1: 1})
    assert result.policy.probabilities(1).tolist() == [1, 0]
    with pytest.raises(cpi_jax.InputError, match="no state 0"):
        result.actions_at(0)
    timed = cpi_jax.solve(table.with_discount(1), cpi_jax.Exact(horizon=3))
    assert (timed.actions_at(1, step=0), timed.actions_at(1, step=2)) == ({1: 1}, {2: 1})
    with pytest.raises(cpi_jax.InputError, match="step must be"):
        timed.actions_at(1)


@pytest.mark.slow
def test_a_batch_of_policies_acts_only_under_vmap(runs):
    for use in (
        lambda policy: policy.act(jax.random.key(0), 0),
        lambda policy: policy.probabilities(0, step=0),
        lambda policy: cpi_jax.evaluate(awkward_table().with_horizon(2), policy),
    ):
        with pytest.raises(cpi_jax.InputError, match="a batch of policies"):
            use(runs.policy)
    assert np.allclose(jax.vmap(lambda p: p.probabilities(0))(runs.policy), runs.policy.table[:, 0])


def test_act_takes_a_dict_by_its_keys_and_refuses_what_has_no_action():
    problem = walk(restart=lambda key: {"position": 1, "alarm": 0.5}, start=None, step=_stay)
    ppo, key = cpi_jax.methods.PPO(lanes=8, length=4), jax.random.key(0)
    policy = cpi_jax.run(problem, ppo, key, budget=64).policy
    seen = {"position": 1, "alarm": 0.9}
    assert (policy.probabilities(collections.OrderedDict(seen)) == policy.probabilities(seen)).all()
    for arguments, message in [
        (({"Position": 1, "alarm": 0.9},), "The policy takes"),
        ((seen | {"alarm": np.nan},), "NaN"),
        ((seen, [False, False]), "allows no action"),
    ]:
        with pytest.raises(cpi_jax.InputError, match=message):
            policy.act(key, *arguments)
    with pytest.raises(cpi_jax.InputError, match="a batch of policies"):
        jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), policy).act(key, seen)


def _stay(key, state, action):
    return state, 1.0 * action, True


def test_runs_become_a_data_frame_figures_and_folders(runs, tmp_path):
    frame = runs.to_frame()
    for place, one in frame.groupby("run"):
        count = int(runs.updates[place])
        assert one["update"].tolist() == [*range(count + 1), count]
        steps = np.asarray(runs.history.simulator_steps)[place, :count].tolist()
        assert one["simulator_steps"].tolist() == [
            0,
            *steps,
            np.asarray(runs.simulator_steps)[place],
        ]
        assert one["total_gain_at_least"].iloc[[0, -1]].tolist() == [
            0,
            runs.certificate.gain_at_least[place],
        ]
        assert set(one["stop_reason"]) == {cpi_jax.Stop(int(runs.stop[place])).name.lower()}
    assert len(cpi_jax.plot(runs)["gains"].axes[0].lines) == 2
    cpi_jax.save(runs, tmp_path)
    loaded = cpi_jax.load(tmp_path / "1")
    assert (loaded.policy.table == runs.policy.table[1]).all()
    assert loaded.certificate.gain_at_least == runs.certificate.gain_at_least[1] > 0
    assert loaded.certificate.restart == "uniform over 3 of 4 states"
    assert "were not measured" in str(loaded)
    assert "gains" in cpi_jax.plot(tmp_path / "1")
    cpi_jax.save(jax.tree.map(lambda leaf: leaf[1], runs), tmp_path / "one")
    assert cpi_jax.load(tmp_path / "one").certificate == loaded.certificate


@pytest.mark.slow
def test_an_offset_is_named_as_the_cause_of_no_update():
    rewards = 1e6 + np.array([0.1, 0.9, 0.8, 0.2])
    table = cpi_jax.tabular([0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0], 1, rewards, discount=0.9)
    result = cpi_jax.solve(table, budget=1e5)
    assert "share an offset of about 1e+06" in result.advice
    assert not result.warnings
    assert (result.start_gain, result.restart_gain) == (0, 0)


@pytest.mark.slow
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(monkeypatch):
    def step(key, state, action):
        return state * 0.9, 0.0, False

    wide = coin(step, restart=lambda key: jax.random.uniform(key, (5000,)))
    monkeypatch.setattr(machine, "memory", lambda: 4e9)
    with pytest.raises(cpi_jax.InputError, match=r"about 5.2 GB .* there are 4.0. Lower"):
        cpi_jax.solve(wide, cpi_jax.CPI(chooser=cpi_jax.choosers.PolicySearch()))
    monkeypatch.setattr(machine, "memory", lambda: 1e7)
    with pytest.raises(cpi_jax.InputError, match="GB of memory"):
        cpi_jax.evaluate(wide, None)


def test_refusals_say_what_to_do():
    moves = np.full((4, 4, 4), 0.25)
    moves[1, 2] = 0
    with pytest.raises(cpi_jax.InputError, match=r"-inf.*mask"):
        cpi_jax.from_arrays(moves, np.ones((4, 4)), discount=0.9, layout="ASS")
    with pytest.raises(cpi_jax.InputError, match="average"):
        cpi_jax.solve(cpi_jax.tabular([0], [0], [0], 1, 1, discount=1), cpi_jax.Exact())


@pytest.mark.parametrize("name", ["policy.npz", "policy.csv", "run.json", "checkpoint.npz"])
@pytest.mark.parametrize("method", ["exact", "cpi"])
def test_a_users_own_file_is_never_replaced(name, method, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert command("solve", "two-state", "--method", method, "--out", tmp_path) == 2
    assert (tmp_path / name).read_text() == "mine"
    assert str(tmp_path) in capsys.readouterr().err


def test_a_users_picture_is_set_aside_and_ours_is_drawn_over(tmp_path, capsys):
    table = cpi_jax.tabular(["北", "南"], 0, ["南", "北"], 1, [1, 2], discount=0.5)
    cpi_jax.save(cpi_jax.solve(table, cpi_jax.methods.PSDP(max_updates=2)), tmp_path)
    (tmp_path / "returns.png").write_text("mine")
    assert command("plot", tmp_path) == command("plot", tmp_path) == 0
    assert [path.read_text() for path in tmp_path.glob("*.*.png")] == ["mine"]
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 3
    assert "font" in notes[1] == notes[2]


def test_a_full_disk_is_named_and_the_result_is_still_reported(tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert command("solve", "two-state", "--budget", 1e5, "--out", tmp_path, "--json") == 1
    text, errors = capsys.readouterr()
    assert json.loads(text)["certificate"]["gain_at_least"] > 0
    assert f"Cannot write {tmp_path / 'checkpoint.npz'}: No space" in errors
    assert "policy.npz" in errors.splitlines()[-1]
    monkeypatch.undo()
    assert command("solve", "two-state", "--budget", 1e5, "--out", tmp_path) == 0


def test_a_truncated_checkpoint_says_what_to_remove_and_what_is_lost(tmp_path):
    np.savez(path := tmp_path / "kept.npz", record=np.zeros(1000))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(cpi_jax.InputError, match=r"kept.npz is damaged.*Remove it.*are lost"):
        cpi_jax.solve(awkward_table(), checkpoint=path)


def test_control_characters_in_a_sweeps_labels_are_escaped(tmp_path, capsys):
    spec = 'model = "two-state"\n[methods."a\\u001b[2Jb"]\nmethod = "exact"'
    (tmp_path / "spec.toml").write_text(spec)
    assert command("sweep", tmp_path / "spec.toml", "--out", tmp_path / "out") == 0
    text = capsys.readouterr().out
    assert "\x1b" not in text
    assert r"a\x1b[2Jb" in text


class TestGymnax:
    @pytest.fixture(autouse=True)
    def gymnax(self):
        return pytest.importorskip("gymnax")

    def test_a_time_limit_that_is_given_ends_every_episode(self):
        problem = cpi_jax.from_gymnax("CartPole-v1", discount=1, max_steps_in_episode=3)
        assert problem.horizon == 3
        found = cpi_jax.evaluate(problem, lambda observation: 0, horizon=500, rollouts=200)
        assert found.start_return == pytest.approx(3, abs=0.01)

    def test_a_task_that_ends_only_by_its_limit_ends_there_under_a_discount(self):
        problem = cpi_jax.from_gymnax("BernoulliBandit-misc", discount=0.999, reward_range=(0, 1))
        assert cpi_jax.evaluate(problem, None, rollouts=200).evaluation_steps == 200 * 100

    def test_sizes_go_to_the_constructor_and_an_environment_is_taken_as_it_is(self, gymnax):
        made = gymnax.make("DeepSea-bsuite", size=4)
        for given, options in [("DeepSea-bsuite", {"size": 4}), (made, {}), (made[0], {})]:
            problem = cpi_jax.from_gymnax(given, discount=0.99, **options)
            assert problem.example_view().observation.shape == (4, 4)
        with pytest.raises(cpi_jax.InputError, match="sise"):
            cpi_jax.from_gymnax("DeepSea-bsuite", sise=4)

    def test_a_heavier_cart_is_slower_and_a_parameter_that_is_never_read_is_named(self, gymnax):
        def push(**options):
            problem, key = cpi_jax.from_gymnax("CartPole-v1", **options), jax.random.key(0)
            state = problem.start(key)
            return problem.step(key, state, 1)[0][1][1] - state[1][1]

        with warnings.catch_warnings(action="error"):
            assert push(masscart=50) == pytest.approx(0.02 * 10 / 50, rel=0.01)  # Newton's law.
        with pytest.warns(UserWarning, match="masscart has no effect"):
            push(masscart=50, total_mass=1.1)
