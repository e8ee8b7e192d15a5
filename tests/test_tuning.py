"""`tune`: the strategy against a library's, and whole runs against known optima and plain loops."""

import dataclasses
import functools
import json
import runpy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.base.control import driven_by
from cpi_jax._src.methods.driver import inputs_of
from cpi_jax._src.runtime.parameters import with_parameters
from cpi_jax._src.tuning.cma import Strategy

TARGET = np.array([0.3, -0.6])


def test_the_strategy_converges_as_fast_as_that_of_cmaes():
    cmaes = pytest.importorskip("cmaes")
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0] * np.geomspace(1, 20, 5)

    def cost(points):
        return ((points @ axes) ** 2).sum(-1)

    def ours(seed):
        strategy, random = Strategy.around(np.ones(5), 0.5), np.random.default_rng(seed)
        while cost(strategy.mean) > 1e-6 and strategy.generations < 1000:
            points = strategy.samples(random.normal(size=(strategy.population, 5)))
            strategy = strategy.told(points[np.argsort(cost(points))])
        return strategy.generations

    def theirs(seed):
        strategy = cmaes.CMA(np.ones(5), 0.5, seed=seed)
        while cost(strategy.mean) > 1e-6:
            points = [strategy.ask() for _ in range(strategy.population_size)]
            strategy.tell([(point, cost(point)) for point in points])
        return strategy.generation

    with driven_by(object()):  # In NumPy.
        generations = np.mean([ours(seed) for seed in range(5)])
    # Theirs also learns from the worst samples.
    assert 0.8 < generations / np.mean([theirs(seed) for seed in range(5)]) < 1.4


def step(key, time, action):
    miss = jnp.abs(action - TARGET).sum() + 0.1 * jax.random.uniform(key)
    return time + 1, miss, False


@functools.cache
def aiming():
    terms = {"action_range": ([-1, -1], [1, 1]), "horizon": 4, "costs": True}
    return cpi_jax.Problem(step=step, restart=lambda key: 0, reward_range=(0, 3), **terms)


def constant(time, aim=np.zeros(2)):  # noqa: B008
    return aim


def test_a_jax_rule_is_tuned_saved_and_exported(tmp_path):
    result = cpi_jax.solve(aiming(), init=constant, tune={"aim": (-1.0, 1.0)}, budget=8e3)
    aim = result.parameters["aim"]
    saving = 4 * (abs(TARGET).sum() - abs(aim - TARGET).sum())
    assert saving > 3.2
    assert 0.5 * saving < result.certificate.gain_at_least <= saving
    assert (result.tuning.returned, result.tuning.network_gain) == ("rule", None)
    assert f"[0.0, 0.0]   {aim.tolist()}" in str(result)

    cpi_jax.save(result, tmp_path / "run")
    loaded = cpi_jax.load(tmp_path / "run", code={"policy": constant})
    assert loaded.to_dict() == result.to_dict()
    cpi_jax.export(tmp_path / "run", tmp_path / "policy.py")
    module = runpy.run_path(tmp_path / "policy.py")
    for agent in (result.agent(), loaded.agent(), module["Agent"](rule=constant)):
        np.testing.assert_allclose(agent.act(0), aim, 1e-6)
    np.testing.assert_allclose(module["act"](0, rule=constant), aim, 1e-6)
    with pytest.raises(ValueError, match="not the one that was tested"):
        module["Agent"](rule=lambda time, aim=0: aim / 2)
    with pytest.raises(InputError, match="ONNX cannot hold your tuned rule"):
        cpi_jax.export(result, tmp_path / "policy.onnx")


@dataclasses.dataclass
class Timer:
    """It is on for its first steps."""

    length: int = 1
    calls: int = 0

    def __call__(self, observation):
        self.calls += 1
        return int(self.calls <= self.length)


class Countdown(Timer):
    def reset(self):
        self.left = self.length

    def __call__(self, observation):
        self.left -= 1
        return int(self.left >= 0)


def paid(time, on):
    return on * (1.0 - 2 * (time >= 6))


class Heater(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return 0, {}

    def step(self, on):
        self.time += 1
        return 0, paid(self.time, on), self.time == 9, False, {}


def heater():
    return cpi_jax.Problem(
        step=lambda key, time, on: (time + 1, paid(time, on), False),
        restart=lambda key: 0,
        num_actions=2,
        horizon=10,
    )


@pytest.mark.parametrize(
    ("make", "kind"),
    [(heater, Timer), (lambda: cpi_jax.from_gymnasium(Heater), Countdown)],
    ids=["simulator", "environment"],
)
def test_an_attribute_of_a_rule_that_remembers_is_tuned_on_a_copy(make, kind):
    rule = kind()
    result = cpi_jax.solve(make(), init=rule, tune={"length": (0, 10)}, budget=5e3)
    assert (result.parameters, rule.length) == ({"length": 6}, 1)
    assert type(result.parameters["length"]) is int
    assert 4.5 < result.certificate.gain_at_least <= 5
    agent = result.agent()
    for _ in range(2):
        agent.reset()
        assert [agent.act(0) for _ in range(10)] == [1] * 6 + [0] * 4


def test_values_that_are_not_proved_are_not_the_parameters():
    result = cpi_jax.solve(heater(), init=Timer(), tune={"length": (0, 10)}, budget=900)
    assert (result.parameters, result.tuning.returned) == ({"length": 1}, "first")
    assert result.tuning.after["length"] > 1
    found = cpi_jax.evaluate(heater(), result.candidate, baseline=Timer(), rollouts=60)
    assert found.start_gain == 5 - abs(result.tuning.after["length"] - 6)


def test_parameters_reach_keywords_attributes_and_methods():
    @dataclasses.dataclass(frozen=True)
    class Line:
        slope: float = 1.0

        def at(self, x, offset=0.0, scale=1.0):
            return scale * (self.slope * x + offset)

    rule = functools.partial(Line().at, scale=2.0)
    assert (with_parameters(rule, {"slope": 3.0, "offset": 4.0})(10), rule(10)) == (68, 20)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"tune": {"aims": (0, 1)}}, "Did you mean 'aim'"),
        ({"tune": {"aim": (1, 0)}}, "must be finite and rise"),
        ({"tune": {"aim": (0, np.inf)}}, "must be finite and rise"),
        ({"tune": {"aim": (np.zeros(3), np.ones(3))}}, r"has the shape \(2,\)"),
        ({"tune": {"aim": 1}}, "maps names to bounds"),
        ({"tune": ["aim"]}, "maps names to bounds"),
        ({"init": None}, "needs your rule as init"),
        ({"init": lambda time: TARGET}, "nothing to tune"),
        ({"algorithm": cpi_jax.methods.PPO()}, "for the method cpi"),
        ({"problem": cpi_jax.catalog.chain()}, "for a simulator or an environment"),
    ],
)
def test_what_cannot_be_tuned_is_refused(changes, complaint):
    usual = {"problem": aiming(), "init": constant, "tune": {"aim": (0, 1)}}
    with pytest.raises(InputError, match=complaint):
        cpi_jax.solve(**usual | changes)


def turning(key, time, action):
    """The best action depends on the state, as no constant does."""
    return (
        time + 1,
        abs(action[0] - 0.3 - 0.5 * (-1) ** time) + 0.1 * jax.random.uniform(key),
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("dynamics", [step, turning])
def test_a_network_is_returned_only_if_it_is_clearly_better_than_the_tuned_rule(dynamics):
    problem = dataclasses.replace(aiming(), step=dynamics, observe=lambda time: time % 2)
    result = cpi_jax.solve(problem, init=constant, tune={"aim": (-1.0, 1.0)}, budget=2e5)
    assert result.tuning.returned == ("rule" if dynamics is step else "network")
    assert result.start_return < 0.6
    assert result.tuning.network_gain > 1.2


@pytest.mark.slow
def test_a_run_that_tunes_resumes_and_knows_its_bounds(tmp_path):
    def interrupt(row):
        if row["steps"] > 2000:
            raise KeyboardInterrupt

    options = {"init": constant, "tune": {"aim": (-1.0, 1.0)}, "budget": 8e3}
    solve = functools.partial(cpi_jax.solve, aiming(), checkpoint=tmp_path / "run.npz", **options)
    assert solve(callback=interrupt).stop_reason == "interrupted"
    with pytest.raises(InputError, match="another tune"):
        solve(tune={"aim": (-1.0, 0.5)})
    assert solve().to_dict() == cpi_jax.solve(aiming(), **options).to_dict()


@pytest.mark.slow
def test_the_command_and_a_sweep_under_vmap_tune(tmp_path, capsys):
    model, rule = f"{__file__}:aiming", f"{__file__}:constant"
    flags = "--tune", "aim=-1.0,-1.0:1.0", "--budget", "8e3", "--json"
    with pytest.raises(SystemExit, match="0"):
        main(["solve", model, "--init", rule, *flags])
    found = [json.loads(capsys.readouterr().out)["parameters"]]
    spec = {"model": model, "init": rule, "tune": "aim=-1.0:1.0", "budget": 8e3, "seeds": 2}
    rows = cpi_jax.sweep(spec | {"methods": "cpi"}, tmp_path, width=2).results
    assert (rows["gain_at_least"] > 1.6).all()
    for parameters in [*found, *map(json.loads, rows["parameters"])]:
        np.testing.assert_allclose(parameters["aim"], TARGET, atol=0.1)


def test_the_rule_as_written_keeps_pythons_own_arithmetic():
    def rule(level, share=0.6):
        return jnp.where(level < share * 50, 1, 0)

    def step(key, level, action):
        return level + action, 0.0, False

    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=40)
    first = inputs_of(problem, cpi_jax.CPI(), rule, 1e4, {"share": (0.0, 1.0)}).first
    assert cpi_jax.episode(problem, first)["observation"].max() == 30
