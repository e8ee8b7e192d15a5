"""Metrics and requirements, against exact values and plain loops."""

import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.world.requirements import parsed
from cpi_jax.choosers import Learner, Regression
from cpi_jax.methods import NPG, PPO
from experiments.audit.deployed import careful, desk, hasty
from experiments.deployment.limited import PROBLEMS


class Desk(gymnasium.Env):
    """Each of 4 steps pays its action. With the chance action/4 it is late, and says so."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(3)
    ever = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps, self.ever = self.steps + 1, self.ever + 1
        late = {"late": np.ones(1)} if self.np_random.random() < action / 4 else {}
        return 0, float(action), self.steps == 4, False, late | {"ever": self.ever, "who": "me"}


def counting(**terms):
    def step(key, time, action):
        return time + 1, 1.0, False, {"time": time, "one": 1}

    return cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=1, **terms)


@pytest.mark.parametrize(
    ("terms", "time", "one"),
    [
        ({"horizon": 5}, 10, 5),
        ({"horizon": 3, "discount": 0.5}, 1, 1.75),
        ({"average": True, "warm_up": 4, "window": 3}, 5, 1),
        ({"discount": 0.5, "reward_range": (0, 1), "costs": True}, 2, 2),
    ],
)
def test_metrics_are_summed_like_the_reward(terms, time, one):
    metrics = cpi_jax.evaluate(counting(**terms), "uniform", rollouts=200).metrics
    assert [metrics["time"].after, metrics["one"].after] == pytest.approx([time, one], rel=0.02)


def test_an_interval_holds_the_true_mean_before_and_after():
    found = cpi_jax.evaluate(desk(), hasty, baseline=careful, rollouts=4000)
    late = found.metrics["late"]
    assert 0.1 < late.before_interval[0] < 0.2 < late.before_interval[1] < 0.3
    assert 0.5 < late.after_interval[0] < 0.6 < late.after_interval[1] < 0.7
    assert json.loads(json.dumps(found.to_dict()))["metrics"]["late"]["after"] == late.after


@pytest.mark.parametrize(
    "metrics",
    [
        ["late"],
        lambda info: {"late": info.get("late", 0)},
        lambda env, info: {"late": "late" in info},
    ],
)
def test_an_environments_metrics_come_from_info(metrics):
    found = cpi_jax.evaluate(cpi_jax.from_gymnasium(Desk, metrics=metrics), lambda _: 2)
    low, high = found.metrics["late"].after_interval
    assert 1.7 < low < 2 < high < 2.3


@pytest.mark.parametrize(
    ("metrics", "message"),
    [(["lat"], "No step had 'lat'"), (["who"], "one finite number"), (["ever"], "other metrics")],
)
def test_a_metric_that_cannot_be_right_is_refused(metrics, message):
    with pytest.raises(InputError, match=message):
        cpi_jax.from_gymnasium(Desk, metrics=metrics)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [(False, "dict of metrics"), ({"a": jnp.ones(2)}, "one real"), ({"a": jnp.nan}, "'a' was NaN")],
)
def test_a_steps_bad_metrics_are_refused(metrics, message):
    with pytest.raises(InputError, match=message):
        cpi_jax.Problem(
            step=lambda key, x, action: (x, 0.0, False, metrics),
            restart=lambda key: 0,
            num_actions=2,
            horizon=2,
        )


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("a / b >= 0.95", (0, 1, None, 1, 0.95, False)),
        ("a/b≥95%", (0, 1, None, 1, 0.95, False)),
        ("b < 1e3", (1, None, None, -1, 1000, False)),
        ("a <= baseline", (0, None, None, -1, 0, True)),
        ("a >= baseline - 1.5", (0, None, None, 1, -1.5, True)),
        ("c/d e <= -2", (2, None, None, -1, -2, False)),
        ("P(cost > 500) <= 0.01", (-1, None, (1, 500, False), -1, 0.01, False)),
        ("P( a <= -1 ) >= baseline + .1", (0, None, (-1, -1, True), 1, 0.1, True)),
    ],
)
def test_requirements_are_read_as_people_write_them(text, terms):
    assert parsed(text, ["a", "b", "c/d e"], costs=True)[0][1:] == terms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lait <= 4", "Did you mean 'late'"),
        ("__import__('os').getpid() > 0", "the names are"),
        ("late == 4", "Cannot read"),
        ("late <= baseline + 5%", "own units"),
        ("P(late > 0) <= 0", "No number of episodes"),
        ("late <= 0", "No number of episodes"),
        ("on_time / jobs >= 1", "No number of episodes"),
        ("P(late > 1) <= 1e-6", "this budget pays for"),
        ([3], "list of texts"),
    ],
)
def test_a_bad_requirement_is_refused_before_any_learning(text, message):
    with pytest.raises(InputError, match=message):
        cpi_jax.solve(
            desk(), require=text, budget=1e5, progress=lambda *_: pytest.fail("It began.")
        )


@pytest.mark.parametrize(
    "method", [PPO(), cpi_jax.CPI(gain_from="restart"), cpi_jax.CPI(chooser=Regression())]
)
def test_a_method_that_would_not_prove_a_requirement_refuses_it(method):
    with pytest.raises(InputError, match=r"require is for|do not go with"):
        cpi_jax.solve(desk(), method, require="late <= 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "before", "after", "verdicts"),
    [
        ("late <= 0.4", 0.2, 0.6, ("met", "broken")),
        ("on_time / jobs >= baseline - 0.1", 0.9, 0.85, ("met", "met")),
        ("P(late >= 2) <= baseline + 0.04", 0.01, 0.09, ("met", "broken")),
        ("P(return > 1) >= 0.9", 0, 1, ("broken", "met")),
    ],
)
def test_certify_gives_each_figure_and_its_verdict(text, before, after, verdicts):
    found = cpi_jax.certify(desk(), hasty, baseline=careful, require=text, budget=4e4)
    (limit,) = found.certificate.requirements
    assert [limit.before.value, limit.after.value] == pytest.approx([before, after], abs=0.02)
    assert (limit.before.verdict, limit.after.verdict) == verdicts
    assert found.verdict == {"met": "better", "broken": "worse"}[verdicts[1]]
    assert repr(text) in " ".join(str(found.certificate).split())


def test_a_gain_is_not_enough_if_a_requirement_is_not_shown():
    found = cpi_jax.certify(desk(), hasty, baseline=careful, require="late <= 0.6", budget=2e4)
    assert found.certificate.gain_at_least > 1
    assert found.verdict == "undecided"


@pytest.mark.slow
def test_a_ratio_is_of_means_and_not_a_mean_of_ratios():
    def step(key, state, action):
        is_busy = jax.random.bernoulli(key, 0.1)
        return state, action, True, {"served": 1 + 49 * is_busy, "demand": 1 + 99 * is_busy}

    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=1)
    terms = {"baseline": careful, "require": "served / demand >= 0.8", "budget": 2e4}
    (limit,) = cpi_jax.certify(problem, hasty, **terms).certificate.requirements
    assert (limit.after.value, limit.after.verdict) == (
        pytest.approx(5.9 / 10.9, abs=0.01),
        "broken",
    )


def test_a_negative_denominator_is_refused():
    def step(key, state, action):
        return state, action, True, {"above": 1.0, "below": -1.0}

    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=1)
    with pytest.raises(InputError, match="negative"):
        cpi_jax.certify(problem, hasty, baseline=careful, require="above / below >= 2", budget=2e3)


@pytest.mark.slow
def test_a_limit_that_is_kept_only_in_the_window_is_not_enough():
    def step(key, time, action):
        return time + 1, action, False, {"backlog": time * action}

    terms = {"num_actions": 2, "average": True, "warm_up": 5, "window": 5}
    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, **terms)
    found = cpi_jax.certify(problem, hasty, baseline=careful, require="backlog <= 12", budget=1e5)
    assert found.verdict != "better"


def hurry(observation, share=0.0):
    return jnp.array([1 - share, share])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "verdict"), [(hurry, "met"), (lambda x, share=1.0: hurry(x, share), "broken")]
)
def test_tuning_goes_up_to_the_limit_from_either_side(first, verdict, tmp_path):
    terms = {"tune": {"share": (0.0, 1.0)}, "require": "late <= 0.4", "budget": 6e4}
    results = [cpi_jax.solve(desk(), init=first, seed=seed, **terms) for seed in range(3)]
    result, shares = results[0], [each.parameters["share"] for each in results]
    assert 0.25 < np.median(shares) <= max(shares) < 0.5  # At a half, the mean is 0.4.
    assert result.certificate.requirements[0].before.verdict == verdict
    assert ("that costs about 1." in " ".join(str(result).split())) == (verdict == "broken")
    cpi_jax.save(result, tmp_path)
    loaded = cpi_jax.load(tmp_path, code={"policy": first})
    assert (loaded.certificate, loaded.metrics) == (result.certificate, result.metrics)


@pytest.mark.slow
def test_if_no_policy_can_meet_a_limit_none_is_returned():
    terms = {"tune": {"share": (0.0, 1.0)}, "require": "late <= 0.1", "budget": 6e4}
    result = cpi_jax.solve(desk(), init=hurry, **terms)
    assert result.certificate.updates == 0
    assert "You keep the first policy, but it breaks 'late <= 0.1'" in " ".join(str(result).split())
    assert "Loosen the limit" in result.advice


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("chooser", [None, Learner(NPG())], ids=["default", "npg"])
def test_a_learner_is_steered_near_the_linear_programs_optimum(chooser):
    task = PROBLEMS["desk"]
    terms = {"init": task.rule, "require": task.require, "budget": 1e6}
    result = cpi_jax.solve(task.problem(), cpi_jax.CPI(chooser=chooser), **terms)
    (first, _), (returned, slack) = map(
        task.exactly, (task.first_rows(), task.rows_of(result.policy))
    )
    assert slack > 0
    assert returned - first >= 0.7 * (task.optimum() - first)


@pytest.mark.slow
def test_a_learner_is_steered_on_an_environment():
    problem = cpi_jax.from_gymnasium(Desk, metrics=["late"])
    result = cpi_jax.solve(problem, init=careful, require="late <= 1.3", budget=1.5e5)
    assert 1 < 4 * result.policy.probabilities(0) @ np.arange(3) < 4 * 1.3


@pytest.mark.slow
def test_a_sweep_has_metrics_requirements_and_parameters(tmp_path):
    spec = {"model": {"desk": desk()}, "init": {"hurry": hurry}, "methods": ["cpi"], "seeds": 2}
    spec |= {"tune": "share=0.0:1.0", "require": ["late <= 0.4"], "budget": 6e4}
    table = cpi_jax.sweep(spec, tmp_path).results
    shares = np.array([json.loads(each)["share"] for each in table["parameters"]])
    assert table["requirements_met"].all()
    assert (table["metric.late.after_low"] < 0.2 + 0.4 * shares).all()
    assert (0.2 + 0.4 * shares < table["metric.late.after_high"].clip(upper=0.4)).all()


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("spend <= 10", "undecided"),
        ("cost <= 10", "undecided"),
        ("P(spend > 10) <= 0.1", "met"),
        ("P(cost >= 10) <= 0.1", "broken"),
        ("accidents <= 0.0001", "undecided"),
    ],
)
def test_neither_rounding_nor_an_event_that_was_never_seen_decides(text, verdict):
    def step(key, state, action):
        return state, 0.1, False, {"spend": 0.1, "accidents": jax.random.bernoulli(key, 1e-6)}

    problem = cpi_jax.Problem(
        step=step, restart=lambda key: 0, num_actions=2, horizon=100, costs=True
    )
    found = cpi_jax.certify(problem, hasty, baseline=careful, require=text, budget=6e4)
    assert found.certificate.requirements[0].after.verdict == verdict
