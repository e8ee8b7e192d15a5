"""Rules as people write them: with memory, with or without `reset`, and with a `step` parameter."""

import runpy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from tests.support import walk_table

STEPS, START = 20, 17.0
heating, level = False, 19.0


def warmed(heat, on):
    return heat + 0.9 * on - 0.04 * (heat - 8)


def room(**changes):
    def step(key, heat, on):
        return warmed(heat, on), -jnp.minimum(abs(heat - 20), 5) - 0.1 * on, False

    terms = {"num_actions": 2, "horizon": STEPS, "reward_range": (-5.1, 0)} | changes
    return cpi_jax.Problem(step=step, restart=lambda key: jnp.float32(START), **terms)


class Room(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 40, ()), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.heat = START
        return self.heat, {}

    def step(self, on):
        reward, self.heat = -min(abs(self.heat - 20), 5) - 0.1 * on, warmed(self.heat, on)
        return self.heat, reward, False, False, {}


def plain_return(act):
    env, total = Room(), 0.0
    heat = env.reset()[0]
    for step in range(STEPS):
        heat, reward, *_ = env.step(int(act(heat, step)))
        total += reward
    return total


def thermostat(heat):
    global heating
    if heat < 16 or heat > 21:
        heating = heat < 16
    return int(heating)


class Integrating:
    """JAX could trace it, and would then freeze its sum."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, heat):
        self.total = self.total + 20 - heat
        return (self.total > 4) * 1


class Counting:
    __slots__ = ("counts",)

    def __init__(self):
        self.counts = np.zeros(1)

    def __call__(self, heat):
        self.counts += 1
        return int(self.counts[0] < 9)


class Resetting(Integrating):
    def reset(self):
        self.total = 0.0


def by_step(heat, step):
    return (step % 3 > 0) * 1


def by_keyword(heat, *, step):
    return by_step(heat, step)


RULES = {
    "global": lambda: thermostat,
    "attribute": Integrating,
    "array": Counting,
    "reset": Resetting,
    "method": lambda: Resetting().__call__,
    "step": lambda: by_step,
    "keyword": lambda: by_keyword,
}


def truth(name):
    global heating
    rule = RULES[name]()
    found = plain_return(lambda x, n: rule(x, step=n) if name in ("step", "keyword") else rule(x))
    heating = False
    return found


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("kind", ["simulator", "environment"])
def test_a_rule_earns_what_it_does_in_a_plain_loop_and_is_left_as_it_was(kind, name):
    problem = (
        room()
        if kind == "simulator"
        else cpi_jax.from_gymnasium(Room, horizon=STEPS, reward_range=(-5.1, 0))
    )
    rule = RULES[name]()
    found = cpi_jax.evaluate(problem, rule, rollouts=20)
    assert found.start_return == pytest.approx(truth(name), rel=1e-4)
    assert (heating, getattr(rule, "total", 0)) == (False, 0)


def test_a_rule_is_told_the_step_under_a_time_limit_and_on_a_table():
    found = cpi_jax.evaluate(room().with_time_limit(STEPS), by_step, rollouts=20)
    assert found.start_return == pytest.approx(truth("step"), rel=1e-4)
    rows = np.eye(2)[np.repeat(np.arange(9)[:, None] % 3 > 0, 6, 1) * 1]
    for table in (walk_table().with_horizon(9), walk_table().with_time_limit(9)):
        assert (
            cpi_jax.evaluate(table, by_step).start_return
            == cpi_jax.evaluate(table, rows).start_return
        )
    with pytest.raises(InputError, match="needs a horizon"):
        cpi_jax.evaluate(walk_table(), by_step)


def test_a_log_that_a_rule_keeps_is_not_lost():
    log = []
    cpi_jax.evaluate(room(), lambda heat: log.append(float(heat)) or 1, rollouts=20)
    assert len(log) > 20 * STEPS


def test_a_reset_that_forgets_something_is_refused():
    class Leaky(Integrating):
        def reset(self):
            pass

    with pytest.raises(InputError, match="memory survives"):
        cpi_jax.evaluate(room(), Leaky())


def test_memory_that_shows_only_during_a_test_is_caught_there():
    class Tiring:
        calls = 0

        def reset(self):
            pass

        def __call__(self, heat):
            self.calls += 1
            return int(self.calls < 3000)

    for problem in (room(), cpi_jax.from_gymnasium(Room, horizon=STEPS, reward_range=(-5.1, 0))):
        with pytest.raises(InputError, match="memory survives"):
            cpi_jax.evaluate(problem, Tiring(), rollouts=400)


def test_what_asks_out_of_turn_refuses_a_rule_that_remembers():
    with pytest.raises(InputError, match="only in whole episodes"):
        cpi_jax.evaluate(walk_table(), Counting())


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["simulator", "environment"])
def test_a_run_starts_from_a_rule_that_remembers(kind):
    problem = (
        room()
        if kind == "simulator"
        else cpi_jax.from_gymnasium(Room, horizon=STEPS, reward_range=(-5.1, 0))
    )
    result = cpi_jax.solve(problem, init=thermostat, budget=6e4)
    agent = result.agent()
    gain = plain_return(lambda heat, _: agent.act(heat)) - truth("global")
    assert 0.5 * gain < result.certificate.gain_at_least <= gain
    assert "as you gave it" in str(result.certificate)


@pytest.mark.slow
def test_a_kept_rule_is_deployed_as_it_was_tested_and_may_not_be_edited(tmp_path, monkeypatch):
    class Rule(Integrating):
        def __call__(self, heat):
            return super().__call__(heat + 19 - level)

    result = cpi_jax.solve(
        cpi_jax.from_gymnasium(Room, horizon=STEPS), init=(rule := Rule()), budget=500
    )
    cpi_jax.save(result, tmp_path / "run")
    cpi_jax.export(tmp_path / "run", tmp_path / "policy.py")
    module = runpy.run_path(tmp_path / "policy.py")
    makers = (
        lambda: cpi_jax.load(tmp_path / "run", code={"policy": Rule()}).agent(),
        lambda: module["Agent"](rule=Rule()),
    )
    for agent in (result.agent(), *(make() for make in makers)):
        for _ in range(2):
            agent.reset()
            assert plain_return(lambda heat, _, agent=agent: agent.act(heat)) == truth("attribute")
    with pytest.raises(ValueError, match="through an Agent"):
        module["act"](START, step=0, rule=type(rule)())

    monkeypatch.setitem(globals(), "level", 21.0)
    for make in makers:
        with pytest.raises(ValueError, match="not the one that was tested"):
            make()


class Model:
    """The parts of a Stable-Baselines3 model that we read."""

    def __init__(self, answer, **attributes):
        vars(self).update(attributes, answer=answer)

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return self.answer(observation, state)


def test_a_model_needs_its_normaliser_and_may_be_recurrent_or_saturated():
    with pytest.raises(InputError, match=r"VecNormalize\.load"):
        cpi_jax.evaluate(room(), Model(None, _last_original_obs=[START], _last_obs=[0.0]))
    recurrent = Model(lambda heat, calls: (int((calls or 0) < 8), (calls or 0) + 1))
    assert cpi_jax.evaluate(room(), recurrent, rollouts=20).start_return == pytest.approx(
        truth("array"), rel=1e-4
    )

    valve = cpi_jax.Problem(
        step=lambda key, state, flow: (state, flow[0], False),
        restart=jax.random.uniform,
        action_range=(-1, 0.7),
        reward_range=(-1, 0.7),
        horizon=1,
    )
    saturated = Model(lambda *_: (np.nextafter(np.float32([0.7]), np.float32(1)), None))
    assert cpi_jax.evaluate(valve, saturated, rollouts=20).start_return == pytest.approx(0.7)


def test_an_agent_on_a_table_counts_steps_and_uses_labels():
    result = cpi_jax.solve(walk_table().with_horizon(7), cpi_jax.Exact())
    agent = result.agent()
    for _ in range(2):
        agent.reset()
        assert [agent.act(1) for _ in range(7)] == result.schedule[:, 1].tolist()
    with pytest.raises(InputError, match="from 0 to 6"):
        agent.act(1)
