"""Rules that reach beyond their observation: into the environment, a log, an iterator or a key."""

import collections
import itertools
import runpy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.base.snapshot import Snapshot

SAFE = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]  # On FrozenLake.


class Clock:
    def __init__(self):
        self.time, self.days = 0, 10


class Pay(gymnasium.Env):
    """It shows the time, and pays the action."""

    observation_space = gymnasium.spaces.Box(0, 1000, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, clock=None, days=10):
        self.clock = clock or Clock()
        self.clock.days = days

    def reset(self, *, seed=None, options=None):
        self.clock.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.clock.time += 1
        over = self.clock.time >= self.clock.days
        return np.float32([self.clock.time]), float(action), over, False, {}


def paying(**changes):
    terms = {"num_actions": 2, "horizon": 10, "reward_range": (0, 1)} | changes
    return cpi_jax.Problem(
        step=lambda key, time, action: (time + 1, 1.0 * action, False),
        restart=lambda key: jnp.zeros(1, jnp.int32),
        **terms,
    )


def earned(problem, rule, rollouts=60):
    if not isinstance(problem, cpi_jax.Problem | cpi_jax.TabularMDP):
        problem = cpi_jax.from_gymnasium(problem)
    return cpi_jax.evaluate(problem, rule, rollouts=rollouts).start_return


def test_what_the_environment_changes_is_not_the_rules_memory():
    clock = Clock()
    assert earned(Pay(clock), lambda _: int(clock.time < 7)) == 7
    assert earned(lambda: Pay(clock), lambda _: int(clock.time < 7)) == 7
    calls = collections.Counter()

    def counting(_):
        calls[0] += 1
        return int(calls[0] + clock.time < 17)

    with pytest.raises(InputError, match="cannot tell which to put back"):
        earned(Pay(clock), counting)


def test_a_rule_may_read_only_the_environment_that_is_stepped():
    env = Pay()

    def reading(_):
        return int(env.unwrapped.clock.time < 7)

    def planning(observation):
        env.clock.time = int(observation[0])
        return int(env.step(0)[0][0] < 7)

    assert earned(env, reading) == 7
    assert earned(Pay, planning) == 6
    assert earned(Pay, lambda _: env.action_space.n - 1) == 10
    with pytest.raises(InputError, match="do not step, and may read its clock"):
        earned(Pay, reading)
    lake = gymnasium.make("FrozenLake-v1")
    lake.reset(seed=0)
    with pytest.raises(InputError, match="do not step, and may read its s"):
        cpi_jax.evaluate(cpi_jax.from_gymnasium(lake), lambda _: SAFE[lake.unwrapped.s])


def test_a_rule_that_hides_its_failure_to_be_traced_runs_in_python():
    def careful(time):
        try:
            return [1, 1, 1][int(time[0])]
        except Exception:
            return 0

    assert earned(paying(), careful) == 3
    lake = cpi_jax.from_gymnasium("FrozenLake-v1")
    by_text = dict(zip(map(str, range(16)), SAFE, strict=True))
    found = cpi_jax.evaluate(lake, lambda state: by_text.get(str(state), 0))
    assert found.start_return == cpi_jax.evaluate(lake, np.eye(4)[SAFE]).start_return > 0.7


def test_the_state_of_an_installed_package_is_not_a_rules_memory(monkeypatch):
    monkeypatch.setattr(pytest, "calls", [], raising=False)
    snapshot = Snapshot(lambda observation: pytest.calls)
    pytest.calls.append(1)
    assert not snapshot.restore()


def test_a_rule_that_takes_from_an_iterator_is_refused():
    plan = itertools.cycle([0] * 500 + [1] * 500)
    with pytest.raises(InputError, match="from an iterator"):
        earned(paying(), lambda _: next(plan))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_key_that_a_rule_splits_gives_each_episode_other_numbers(make):
    class Coin:
        key = None

        def __call__(self, _):
            self.key, key = jax.random.split(self.key)
            return int(jax.random.bernoulli(key))

    coin, firsts = Coin(), []
    for seed in range(20):
        coin.key = make(seed)
        firsts.append(sum(map(coin, range(10))))
    coin.key = given = make(int(np.argmin(firsts)))
    assert min(firsts) < 4 < earned(Pay, coin) < 6
    assert coin.key is given


def test_one_rules_log_is_not_anothers_memory():
    history = []

    def logging(time):
        history.append(time)
        return int(time[0] < 4)

    def counting(time):
        history.append(time)
        return int(len(history) <= 8)

    found = cpi_jax.certify(cpi_jax.from_gymnasium(Pay), counting, baseline=logging, budget=4e3)
    assert (found.verdict, found.gain) == ("better", 4)


def test_a_log_that_matters_late_in_an_episode_is_refused():
    done = set()

    def once(time):
        is_new = time[0] >= 40 and time[0] not in done
        done.add(time[0])
        return int(is_new)

    with pytest.raises(InputError, match="memory survives"):
        earned(lambda: Pay(days=60), once)


Seen = collections.namedtuple("Seen", ["time", "days"])
total = 0.0  # The user's own, beside the rule's attribute.


class Tiring:
    def __init__(self):
        self.total = 0

    def __call__(self, seen):
        _, days = seen
        self.total += 1
        return int(self.total <= days)


@pytest.mark.slow
def test_every_agent_begins_as_the_tested_rule_did_and_leaves_other_globals(tmp_path):
    global total
    problem, rule = paying(observe=lambda time: Seen(time[0], 7)), Tiring()
    result = cpi_jax.solve(problem, init=rule, budget=100)
    cpi_jax.export(result, tmp_path / "policy.py")
    exported = runpy.run_path(tmp_path / "policy.py")["Agent"]
    other, total = Tiring(), 0.0
    for make in [result.agent] * 3 + [lambda: exported(rule=other)] * 3:
        agent = make()
        for _ in range(2):
            agent.reset()
            total += sum(agent.act(Seen(time, 7)) for time in range(10))
    assert total == 12 * 7


def test_a_model_is_told_where_episodes_start_and_a_filter_is_no_model():
    class Model:
        def predict(self, observation, state=None, episode_start=None, deterministic=True):
            self.calls = 1 if episode_start[0] else self.calls + 1
            return int(self.calls < 5), None

    class Filter:
        def predict(self):
            return 1

        def __call__(self, observation):
            return self.predict()

    assert (earned(Pay, Model()), earned(Pay, Filter())) == (4, 10)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [(lambda x, info: 0, "also needs 'info'"), (lambda x, step=2: 0, "default is 2")],
)
def test_a_signature_that_we_would_misread_is_refused(rule, complaint):
    with pytest.raises(InputError, match=complaint):
        earned(Pay, rule)


def test_episodes_of_a_fixed_length_have_no_average():
    problem = cpi_jax.from_gymnasium(lambda: Pay(days=100), average=True)
    with pytest.raises(InputError, match="after 100 steps, so it has no long run"):
        cpi_jax.evaluate(problem, "uniform")


def test_toy_text_keeps_its_time_limit_unless_it_is_an_id():
    def value(env, **terms):
        return cpi_jax.evaluate(cpi_jax.from_gymnasium(env, **terms), np.eye(4)[SAFE]).start_return

    short = gymnasium.make("FrozenLake-v1", max_episode_steps=20)
    right = value("FrozenLake-v1", discount=0.99, horizon=20)
    assert value(short, discount=0.99) == value(short, discount=0.99, horizon=300) == right
    assert value("FrozenLake-v1", discount=0.99, max_episode_steps=20) == right < 0.2
    lifted = cpi_jax.from_gymnasium("FrozenLake-v1", discount=0.99)
    found = cpi_jax.certify(lifted, np.eye(4)[SAFE], baseline="uniform", budget=1e4)
    assert "past the environment's time limit of 100 steps" in str(found.certificate)


def test_an_integer_box_has_masks():
    class Masked(Pay):
        action_space = gymnasium.spaces.Box(0, 2, (1,), int)

        def action_masks(self):
            return np.array([False, False, True])

        def step(self, action):
            return super().step(action[0])

    assert earned(Masked, "uniform") == 20
