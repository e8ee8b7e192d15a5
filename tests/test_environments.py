import json

import gymnasium
import jax
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError, from_gymnasium
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.app.names.models import named_model
from cpi_jax._src.app.names.policies import named_policy
from cpi_jax._src.world.host import pool
from cpi_jax._src.world.host.copies import Order
from tests.environments import Quiz, Walk
from tests.support import walk_table

KEY = jax.random.key(0)
RIGHT, LEFT = np.eye(2)[[1] * 6], np.eye(2)[[0] * 6]
TERMS = {"discount": 0.9, "reward_range": (-0.05, 1)}


def right(position):
    return 1


def exact(rows, table=None):
    return cpi_jax.evaluate(table or walk_table(), rows).start_return


def within(interval, value):
    return interval[0] <= value <= interval[1]


class Fragile(Walk):
    steps_left = np.inf

    def step(self, action):
        Fragile.steps_left -= 1
        if Fragile.steps_left < 0:
            raise ZeroDivisionError("the user's own message")
        return super().step(action)


@pytest.fixture(scope="module")
def walk():
    return from_gymnasium(Fragile, **TERMS)


def test_returns_are_those_of_the_same_process_as_a_table(walk):
    found = cpi_jax.evaluate(walk, right, baseline="uniform")
    assert within(found.start_return_interval, exact(RIGHT))
    assert within(found.start_gain_interval, exact(RIGHT) - exact("uniform"))
    assert np.ptp(found.start_gain_interval) < 0.5 * found.start_gain


def test_a_time_limit_is_the_horizon_unless_the_user_says_otherwise():
    def limited():
        return gymnasium.wrappers.TimeLimit(Walk(), 6)

    for options, table in [
        ({}, walk_table().with_discount(1).with_horizon(6)),
        ({"discount": 0.9, "horizon": None}, walk_table()),
    ]:
        found = cpi_jax.evaluate(from_gymnasium(limited, **options), right)
        assert found.start_return == pytest.approx(exact(RIGHT, table), abs=0.03)


def test_truncation_is_never_taken_for_termination():
    class Cut(Walk):
        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            return *super().step(action)[:3], self.steps == 4, {}

    assert from_gymnasium(Cut).horizon == 4
    with pytest.raises(InputError, match="truncates an episode by itself after 4 steps"):
        cpi_jax.evaluate(from_gymnasium(Cut, discount=0.9, horizon=None), right)


def test_wrappers_count_even_on_an_environment_that_has_a_table():
    def doubled():
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CliffWalking-v1"), lambda r: 2 * r
        )

    problem = from_gymnasium(doubled, horizon=5, reward_range=(-200, 0))
    assert cpi_jax.evaluate(problem, lambda state: 0).start_return == pytest.approx(-10, abs=1e-4)


def test_a_restart_of_the_users_is_mu_and_reset_stays_the_start():
    def near_the_goal(env, seed):
        env.reset(seed=seed)
        env.position = 4
        return 4, {}

    found = cpi_jax.evaluate(from_gymnasium(Walk, restart=near_the_goal, **TERMS), right)
    start, near = cpi_jax.exact.values(walk_table(), RIGHT)[[0, 4]]
    expected = start, 0.25 * start + 0.75 * near  # A quarter of restarts are starts.
    assert (found.start_return, found.restart_return) == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_run_survives_an_exception_and_its_gain_is_true(walk, tmp_path, monkeypatch):
    options = {"budget": 1e5, "checkpoint": tmp_path / "checkpoint.npz"}
    monkeypatch.setattr(Fragile, "steps_left", 50_000)
    with pytest.raises(ZeroDivisionError, match="the user's own message") as caught:
        cpi_jax.solve(walk, **options)
    assert caught.traceback[-1].name == "step"

    Fragile.steps_left, spent = np.inf, []
    result = cpi_jax.solve(walk, progress=lambda steps, *_: spent.append(steps), **options)
    assert spent[0] > 30_000
    rows = np.array([result.policy.probabilities(position) for position in range(6)])
    gain = exact(rows) - exact("uniform")
    assert 0 < result.certificate.gain_at_least <= gain
    assert gain > 0.95 * (exact(RIGHT) - exact("uniform"))
    assert "The first policy acts at random" in str(result)
    assert "restart" not in str(result)


@pytest.mark.slow
@pytest.mark.optimised
def test_nested_observations_masks_and_actions_that_start_at_three(tmp_path):
    problem = from_gymnasium(Quiz, horizon=4, reward_range=(0, 1))
    cpi_jax.save(cpi_jax.solve(problem, budget=5e4), tmp_path / "run")
    result, env = cpi_jax.load(tmp_path / "run"), Quiz()
    assert 1 < result.certificate.gain_at_least <= 2
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        assert result.policy.act(KEY, observation, step=0) == env.answer
    with pytest.raises(InputError, match=r"observation\.question\.0 is outside its space"):
        result.policy.act(KEY, observation | {"question": (0, [0, 1])}, step=0)
    with pytest.raises(InputError, match="has 3 actions"):
        cpi_jax.evaluate(from_gymnasium(Walk, horizon=4), result.policy)


@pytest.mark.parametrize("convention", ["info", "method"])
def test_masks_by_the_other_conventions(convention):
    class ByInfo(Walk):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": [0, 1]}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [0, 1]}

    class ByMethod(Walk):
        def action_masks(self):
            return [False, True]

    problem = from_gymnasium(ByInfo if convention == "info" else ByMethod, **TERMS)
    found = cpi_jax.evaluate(problem, "uniform")
    assert found.start_return == pytest.approx(exact(RIGHT), abs=0.03)


def test_an_environment_that_repeats_one_episode_is_remarked_in_the_result():
    class Stuck(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=3)

    with pytest.warns(UserWarning, match="whatever the seed"):
        problem = from_gymnasium(Stuck, **TERMS)
    with pytest.warns(UserWarning, match="whatever the seed"):
        found = cpi_jax.certify(problem, right, baseline="uniform", budget=2e4)
    assert "whatever the seed" in found.warnings[0]


class SeededOnce(Walk):
    def __init__(self):
        self.random = np.random.default_rng(0).random


class PartlySeededOnce(SeededOnce):
    def step(self, action):
        position, reward, *rest = super().step(action)
        return position, reward + np.random.default_rng().random(), *rest


class OldStyle(Walk):
    def step(self, action):
        return super().step(action)[:4]


class Wordy(Walk):
    observation_space = gymnasium.spaces.Text(4)


class ManyActions(Walk):
    action_space = gymnasium.spaces.MultiDiscrete([2, 2])


SHARED = Walk()


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (SeededOnce, "would not be independent"),
        (PartlySeededOnce, "would not be independent"),
        (OldStyle, "must return"),
        (Wordy, "Observations may be"),
        (ManyActions, "Actions may be"),
        (lambda: SHARED, "a new environment at every call"),
        (lambda: 3, "Expected a gymnasium.Env"),
        ("Nothing-v0", "cannot make"),
    ],
)
def test_an_unusable_environment_is_refused(env, complaint):
    with pytest.raises(InputError, match=complaint):
        from_gymnasium(env, discount=0.9)


def test_a_restart_is_examined_as_reset_is():
    with pytest.raises(InputError, match="must pass its seed"):
        from_gymnasium(Walk, restart=lambda env, seed: env.reset(), **TERMS)

    random = np.random.default_rng(0)  # Worker processes would each get a copy of this.

    def anywhere(env, seed):
        env.reset(seed=seed)
        env.position = int(random.integers(5))
        return env.position, {}

    assert from_gymnasium(Walk, **TERMS).findings.self_contained
    assert not from_gymnasium(Walk, restart=anywhere, **TERMS).findings.self_contained


def test_worker_processes_give_the_same_steps(monkeypatch):
    recipe, slots = from_gymnasium("CartPole-v1").pool.recipe, np.arange(16)
    for name, value in {"PATIENCE": 1e-9, "SLOW_BATCH": 0, "cores": lambda: 2}.items():
        monkeypatch.setattr(pool, name, value)
    monkeypatch.setattr("cpi_jax._src.world.host.workers.cores", lambda: 2)

    def steps(copies):
        for _ in range(2):
            *_, ticket = copies.carry_out(Order("", slots, None, slots, slots), slots)
        return copies.carry_out(Order("", slots, slots % 2), np.full(16, ticket))[0].records

    shared = pool.Pool(recipe, self_contained=True)
    np.testing.assert_array_equal(steps(shared), steps(pool.Pool(recipe, self_contained=False)))
    assert shared._owners[""].any()


@pytest.mark.parametrize(("costs", "paid"), [(False, "1"), (True, "-0.05")])
def test_a_reward_outside_the_range_is_named(costs, paid):
    wrong = (0, 1) if costs else (-0.05, 0.5)
    problem = from_gymnasium(Walk, horizon=12, costs=costs, reward_range=wrong)
    with pytest.raises(InputError, match=f"paid {paid}\\. .* outside `reward_range`"):
        cpi_jax.evaluate(problem, right)
    assert len(repr(problem)) < 500


def test_the_command_reads_an_environment_in_costs_if_told(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "from tests.environments import Walk\n\n\ndef plain():\n    return Walk()\n\n\n"
        "def lenient(**options):\n    return Walk()\n\n\n"
        "def own(costs):\n    return Walk()\n"
    )
    for name, costs in {"plain": True, "lenient": True, "own": False}.items():
        problem = named_model(f"{file}:{name},costs=true,reward_min=-1,reward_max=1").problem
        assert (problem.costs, problem.reward_range) == (costs, (-1, 1))


def test_a_run_that_was_made_for_rewards_is_not_quietly_judged_by_costs(tmp_path):
    cpi_jax.save(cpi_jax.solve(walk_table(), cpi_jax.Exact()), tmp_path)
    with pytest.warns(UserWarning, match="reverses better and worse. Write ,costs=false"):
        named_policy(str(tmp_path), from_gymnasium(Walk, costs=True, **TERMS))


@pytest.mark.slow
@pytest.mark.optimised
def test_the_command_and_a_sweep_take_a_file_that_makes_an_environment(tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "from tests.environments import Walk\n\n\ndef make():\n    return Walk()\n\n\n"
        "def rule(position):\n    return 1 if position > 2 else 0\n"
    )
    model, rule = f"{tmp_path}/own.py:make,reward_min=-0.05,reward_max=1", f"{tmp_path}/own.py:rule"
    with pytest.raises(SystemExit, match="0"):
        main(["solve", model, "--discount", "0.9", "--init", rule, "--budget", "5e4", "--json"])
    assert json.loads(capsys.readouterr().out)["certificate"]["gain_at_least"] > 0

    spec = {"model": model, "methods": {"ppo": {}}, "seeds": 2, "budget": 2e4, "discount": 0.9}
    rows = cpi_jax.sweep(spec, tmp_path / "sweep").results
    assert len(rows) == 2
    assert min(rows["start_return"]) > exact("uniform")
