import itertools

import jax
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from tests.environments import Quiz
from tests.support import on_walk_table, walk, walk_table

ROWS = np.eye(2)[[0, 0, 1, 1, 1, 1]]


def with_an_if(state):
    if state["position"] < 2:
        return 0
    return 1


class Model:
    """Stable-Baselines3's interface."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic
        return np.int64(observation["position"] >= 2), None


def restart_return(rows):
    return cpi_jax.exact.values(walk_table(), rows)[:5].mean()


@pytest.mark.slow
@pytest.mark.parametrize("rule", [with_an_if, Model()])
def test_a_python_policy_has_the_return_of_its_table(rule):
    low, high = cpi_jax.evaluate(walk(), rule).restart_return_interval
    assert low <= restart_return(ROWS) <= high < low + 0.2


@pytest.mark.slow
def test_a_rule_with_its_own_randomness_draws_afresh_at_every_step():
    random = np.random.default_rng(0)
    found = cpi_jax.evaluate(walk(), lambda state: int(random.random() < 0.7))
    assert found.restart_return == pytest.approx(restart_return([[0.3, 0.7]] * 6), abs=0.02)


def test_a_python_rule_on_a_table_is_exact_unless_it_is_random():
    found = cpi_jax.exact.values(walk_table(), lambda state: 1 if state >= 2 else 0)
    np.testing.assert_allclose(found, cpi_jax.exact.values(walk_table(), ROWS))
    random = np.random.default_rng(0)
    with pytest.raises(InputError, match="draws random numbers of its own"):
        cpi_jax.exact.values(walk_table(), lambda state: random.integers(2))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_run_improves_on_a_python_rule_and_needs_it_to_load(tmp_path):
    result = cpi_jax.solve(walk(), init=with_an_if, budget=3e5)
    gain = cpi_jax.evaluate(walk_table(), on_walk_table(result.policy), baseline=ROWS).start_gain
    assert 0 < result.certificate.gain_at_least <= gain
    cpi_jax.save(result, tmp_path / "run")
    loaded = cpi_jax.load(tmp_path / "run", code={"policy": with_an_if})
    np.testing.assert_array_equal(on_walk_table(loaded.policy), on_walk_table(result.policy))


def test_on_an_environment_a_rule_gets_its_observations_and_gives_its_actions():
    def knows(observation):
        assert observation["noise"].dtype == np.float64
        assert observation in Quiz.observation_space
        return observation["question"][0]

    problem = cpi_jax.from_gymnasium(Quiz, horizon=4, reward_range=(0, 1))
    found = cpi_jax.certify(problem, knows, baseline="uniform", budget=1e4)
    assert found.verdict == "better"
    assert found.certificate.gain_at_least <= 2 <= found.gain_at_most


def test_a_rule_whose_memory_is_out_of_reach_or_that_returns_nonsense_is_refused():
    calls = itertools.count()
    with pytest.raises(InputError, match="memory survives"):
        cpi_jax.evaluate(walk(), lambda state: int(next(calls) % 3 > state["position"]))
    with pytest.raises(InputError, match=r"must return numbers as its action.*'left'"):
        cpi_jax.evaluate(walk(), lambda state: "left" if state["position"] < 9 else 0)


def test_an_exception_in_a_rule_keeps_its_type_and_traceback():
    def partial(state):
        return {0: 1, 1: 1, 2: 1, 3: 1}[int(state["position"])]

    with pytest.raises(KeyError) as caught:
        cpi_jax.evaluate(walk(restart=lambda key: {"position": 0}), partial)
    assert caught.traceback[-1].name == "partial"


@pytest.mark.parametrize(
    ("observation", "mask", "complaint"),
    [({"position": np.nan}, None, "NaN"), ({"position": 1}, [False, False], "allows no action")],
)
def test_act_refuses_what_has_no_answer(observation, mask, complaint):
    with pytest.raises(InputError, match=complaint):
        cpi_jax.FunctionPolicy(with_an_if, 2).act(jax.random.key(0), observation, mask)
