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


class OldStyle(Walk):
    def step(self, action):
        return super().step(action)[:4]


class Wordy(Walk):
    observation_space = gymnasium.spaces.Text(4)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (OldStyle, "must return"),
        (Wordy, "Observations may be"),
        (lambda: 3, "Expected a gymnasium.Env"),
        ("Nothing-v0", "cannot make"),
    ],
)
def test_an_unusable_environment_is_refused(env, complaint):
    with pytest.raises(InputError, match=complaint):
        from_gymnasium(env, discount=0.9)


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
