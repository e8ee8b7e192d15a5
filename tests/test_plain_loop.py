"""An environment and a rule are tested as the user's own loop would run them, or are refused."""

import functools
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import cpi_jax
from cpi_jax import InputError, from_gymnasium

EPISODES = 60


def plain_return(env, rule, seed):
    observation, total, over, step = env.reset(seed=seed)[0], 0.0, False, 0
    getattr(rule, "reset", lambda: None)()
    while not over:
        told = {"step": step} if getattr(rule, "__name__", "") == "by_step" else {}
        observation, reward, terminated, truncated, _ = env.step(rule(observation, **told))
        total, over, step = total + float(np.sum(reward)), terminated or truncated, step + 1
    return total


class Logged(gymnasium.Wrapper):
    """It notes the seeds of our episodes. Our checks have small ones."""

    seeds = set()  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        Logged.seeds |= {seed} if seed > 10**4 else set()
        return self.env.reset(seed=seed, options=options)


def assert_agrees(make, make_rule, **options):
    problem, Logged.seeds = from_gymnasium(lambda: Logged(make()), **options), set()
    found = cpi_jax.evaluate(problem, make_rule(), rollouts=EPISODES)
    assert len(Logged.seeds) == EPISODES
    returns = [plain_return(make(), make_rule(), seed) for seed in Logged.seeds]
    assert found.start_return == pytest.approx(np.mean(returns), rel=1e-5, abs=1e-5)


OBSERVATIONS = [
    spaces.Box(-9, 9, (2,), np.float32),
    spaces.Box(1.7e9, 1.7e9 + 9, (2,), np.float64),
    spaces.Box(0, 200, (2, 2), np.uint8),
    spaces.Box(2**40, 2**40 + 9, (1,), np.int64),
    spaces.Discrete(5, start=-2),
    spaces.MultiBinary(3),
    spaces.Dict(a=spaces.MultiDiscrete([3, 4]), b=spaces.Box(0, 1, (), np.float16)),
    spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (2,)))),
]
ACTIONS = [
    spaces.Discrete(3, start=4),
    spaces.Box(0, 0.1, (2,), np.float64),
    spaces.Box(-1, 1, (1, 2), np.float32),
    spaces.Box(0, 7, (2,), np.int16),
    spaces.MultiDiscrete([2, 5], start=[1, -2]),
    spaces.MultiBinary(2),
    spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (1,))),
    spaces.Tuple((spaces.Discrete(2), spaces.MultiBinary(2))),
]


class PaysForTime(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - 10 * truncated, terminated, truncated, info


WRAPPERS = [
    lambda env: wrappers.TimeLimit(env, 7),
    lambda env: PaysForTime(wrappers.TimeLimit(env, 5)),
    lambda env: wrappers.RepeatAction(wrappers.TimeLimit(env, 12), 3),
    lambda env: wrappers.ClipReward(env, -0.5, 0.5),
    lambda env: wrappers.TransformReward(env, lambda reward: np.array([2 * reward]).sum()),
    lambda env: wrappers.StickyAction(env, 0.3),
    lambda env: wrappers.FrameStackObservation(env, 2),
    lambda env: wrappers.DelayObservation(env, 1),
    wrappers.FlattenObservation,
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeReward,
]


def numbers(thing):
    if isinstance(thing, dict | tuple):
        return np.concatenate(
            [numbers(x) for x in (thing.values() if isinstance(thing, dict) else thing)]
        )
    return np.ravel(np.float64(thing))


class Anything(gymnasium.Env):
    """Its reward hangs on every bit of the action. It ends, or truncates, when it likes."""

    def __init__(self, observations, actions, truncates):
        self.observation_space, self.action_space, self.truncates = observations, actions, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = np.sin(1e8 * numbers(action).sum()) + self.np_random.random()
        over = self.np_random.random() < 0.12
        flags = over and not self.truncates, over and self.truncates
        return self.observation_space.sample(), reward, *flags, {}


def rule_maker(kind, space):
    space.seed(0)
    choices = [space.sample() for _ in range(7)]

    def pick(observation, extra=0):
        return choices[int(97 * (numbers(observation) % 3).sum() + extra) % 7]

    def by_step(observation, step):
        return pick(observation, step)

    class Remembering:
        total = 0

        def __call__(self, observation):
            self.total += numbers(observation)[0] % 2
            return pick(observation, self.total)

    class Resetting(Remembering):
        def reset(self):
            self.total = 1

    def with_history():
        seen = []
        return lambda observation: seen.append(1) or pick(observation, len(seen))

    return [lambda: pick, lambda: by_step, Remembering, Resetting, with_history][kind]


@pytest.mark.parametrize("seed", range(32))
def test_returns_are_those_of_a_plain_loop_on_the_same_seeds(seed):
    chooser = random.Random(seed)
    observations, actions = chooser.choice(OBSERVATIONS), ACTIONS[seed % len(ACTIONS)]
    layers, truncates = chooser.sample(WRAPPERS, chooser.randrange(4)), chooser.random() < 0.5

    def make():
        core = Anything(observations, actions, truncates)
        return functools.reduce(lambda env, wrap: wrap(env), layers, core)

    if wrappers.NormalizeReward in layers:
        with pytest.raises(InputError, match=r"State survives `reset`.*NormalizeReward\."):
            from_gymnasium(make)
    else:
        assert_agrees(make, rule_maker(seed % 5, actions))


class Toy(gymnasium.Env):
    """Ten steps. Each pays the action, and a little noise."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), self.pay(action), False, self.time == 10, {}

    def pay(self, action):
        return action + 0.01 * self.np_random.random()


def always(action):
    return lambda observation: action


def mean_return(env, rule="uniform", rollouts=EPISODES, **options):
    return cpi_jax.evaluate(from_gymnasium(env, **options), rule, rollouts=rollouts).start_return


def test_a_wrapper_that_pays_at_the_time_limit_decides_the_verdict():
    class Waiting(Toy):
        def step(self, finish):
            return (
                np.float32([0]),
                1.0 if finish else self.np_random.random(),
                bool(finish),
                False,
                {},
            )

    problem = from_gymnasium(
        lambda: PaysForTime(wrappers.TimeLimit(Waiting(), 10)), reward_range=(-10, 1)
    )
    assert cpi_jax.certify(problem, always(0), baseline=always(1)).verdict == "worse"


def test_episodes_that_random_actions_truncate_early_set_no_horizon():
    class Track(Toy):
        def step(self, slip):
            observation, _, _, _, info = super().step(slip)
            return observation, 1.0, False, bool(slip) or self.time == 400, info

    assert mean_return(Track, always(0)) == 400
    assert (
        mean_return(lambda: wrappers.TimeLimit(Track(), 100), always(0), reward_range=(0, 1)) == 100
    )
    found = cpi_jax.certify(
        from_gymnasium(Track, reward_range=(0, 1)), always(0), baseline=always(1), budget=5e4
    )
    assert (found.verdict, found.gain, found.certificate.evidence) == ("better", 399, "floored")
    assert found.simulator_steps <= 5e4
    assert "whole episodes" in str(found)


def test_an_episode_that_never_ends_is_refused():
    class Stuck(Toy):
        def step(self, leave):
            return np.float32([0]), 1.0, bool(leave), False, {}

    with pytest.raises(InputError, match="Give the horizon that counts"):
        mean_return(Stuck, always(0))


def test_only_an_id_has_its_time_limit_lifted_and_only_if_more_steps_are_asked_for():
    assert mean_return("MountainCar-v0", always(1), 2) == -200
    assert mean_return("MountainCar-v0", always(1), 2, horizon=300) == -300
    assert mean_return(lambda: gymnasium.make("MountainCar-v0"), always(1), 2, horizon=300) == -200
    with pytest.raises(InputError, match="no long run"):
        mean_return(lambda: gymnasium.make("MountainCar-v0"), always(1), 2, average=True)


class Sharing(Toy):
    def __init__(self, shelf={}):  # noqa: B006
        self.shelf = shelf

    def reset(self, *, seed=None, options=None):
        self.shelf["stock"] = 0
        return super().reset(seed=seed)

    def pay(self, action):
        self.shelf["stock"] += action
        return float(self.shelf["stock"] == 1)


class Holding(Toy):
    def __init__(self):
        self.pay = lambda action: float(action == (self.time > 5))
        self.arrivals = (x for x in range(9))  # It cannot be copied.


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("make", [lambda: Sharing, Holding], ids=["shared", "instance"])
def test_where_copies_would_not_do_one_environment_learns_and_is_tested(make):
    problem = from_gymnasium(make(), reward_range=(0, 1))
    result = cpi_jax.solve(problem, init=always(1), budget=4e4)
    env, agent = Sharing() if make is not Holding else Holding(), result.agent()
    true = np.mean([plain_return(env, agent, seed) for seed in range(50)])
    assert true > 9.5
    assert 0 < result.certificate.gain_at_least <= true - plain_return(env, always(1), 0)


def test_an_object_is_run_itself_and_may_not_change_unnoticed():
    env = Holding()
    problem = from_gymnasium(env)
    assert (
        cpi_jax.evaluate(problem, lambda _: int(env.time >= 5), rollouts=EPISODES).start_return
        == 10
    )
    env.pay = lambda action: 2.0
    with pytest.raises(InputError, match="has changed since"):
        cpi_jax.evaluate(problem, always(1))


class Costly(FrozenLakeEnv):
    def step(self, action):
        state, reward, terminated, *rest = super().step(action)
        return state, reward - 5 * terminated, terminated, *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.TimeLimit(Costly(), 100),
        lambda: PaysForTime(gymnasium.make("FrozenLake-v1", max_episode_steps=3)),
    ],
)
def test_a_table_is_read_only_if_the_steps_only_read_it(make):
    assert from_gymnasium(make()).on_host
    assert_agrees(make, lambda: always(1))


def test_taxi_has_the_same_actions_as_a_table_and_as_it_runs():
    for rule in ("uniform", always(0)):
        exact = cpi_jax.evaluate(from_gymnasium("Taxi-v4", horizon=5), rule).start_return
        run = mean_return("Taxi-v4", rule, 400, horizon=5, reward_range=(-10, 20))
        assert run == pytest.approx(exact, abs=1.5)


class ByFile(Toy):
    day = 0

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return action * (self.day % 7) + np.random.random()  # noqa: NPY002


class Curriculum(ByFile):
    level = 100

    def pay(self, action):
        return action * (self.day < self.level)


class Unseeded(Toy):
    def pay(self, action):
        return action + np.random.default_rng().random()


class FixedSeed(Toy):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=3)


class FixedGlobalSeed(Toy):
    def reset(self, *, seed=None, options=None):
        random.seed(3)
        self.price = random.random()
        return super().reset()

    def pay(self, action):
        return action * self.price


class FixedLocalSeed(FixedGlobalSeed):
    def reset(self, *, seed=None, options=None):
        self.price = np.random.default_rng(3).random()
        return Toy.reset(self, seed=seed)


class DrawnOnce(FixedGlobalSeed):
    reset = Toy.reset

    def __init__(self):
        self.price = random.random()


class NoSeed(Toy):
    def reset(self):
        return super().reset()


class Outside(Toy):
    observation_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed) and (0, {})

    def step(self, action):
        return self.time + 1, *super().step(action)[1:]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (ByFile, r"State survives `reset`.* ByFile\.day"),
        (Curriculum, r"State survives `reset`.* Curriculum\.day"),
        (lambda: wrappers.NormalizeObservation(Toy()), r"NormalizeObservation\.obs_rms"),
        (Unseeded, "independent=True"),
        (FixedSeed, "whatever the seed"),
        (FixedGlobalSeed, "whatever the seed"),
        (FixedLocalSeed, "whatever the seed"),
        (DrawnOnce, "Two environments"),
        (NoSeed, r"def reset\(self, \*, seed=None"),
        (Outside, "outside its space"),
    ],
)
def test_what_would_void_a_bound_is_refused_with_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        from_gymnasium(make)


def test_state_that_shows_only_during_a_test_is_caught_there():
    class Late(Curriculum):
        level = 3000

    problem = from_gymnasium(Late)
    with pytest.raises(InputError, match="State survives"):
        cpi_jax.certify(problem, always(1), baseline=always(0), budget=1e5)


def test_the_user_may_vouch_for_randomness_that_we_cannot_seed():
    problem = from_gymnasium(Unseeded, independent=True, reward_range=(0, 2))
    found = cpi_jax.certify(problem, always(1), baseline=always(0))
    assert found.certificate.gain_at_least <= 10 <= found.gain_at_most
    assert "independent=True" in str(found)


def test_every_generator_in_reach_is_seeded_and_then_given_back():
    own = np.random.default_rng(0)

    class Everywhere(Toy):
        def __init__(self):
            self.once = random.Random(0)

        def pay(self, action):
            return own.random() + self.once.random() + random.random() + np.random.random()  # noqa: NPY002

    def states():
        return own.bit_generator.state, random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002

    before, problem = states(), from_gymnasium(Everywhere)
    one, again, other = (cpi_jax.evaluate(problem, "uniform", seed=seed) for seed in (0, 0, 1))
    assert one.start_return == again.start_return != other.start_return
    assert one.start_return == pytest.approx(20, abs=0.2)
    assert states() == before


def test_a_layout_from_a_constant_seed_is_fine_beside_true_randomness():
    class Maze(FixedLocalSeed):
        pay = Toy.pay

    assert mean_return(Maze, always(1)) == pytest.approx(10.05, abs=0.01)


def test_a_mask_that_only_step_gives_is_kept_and_an_empty_one_is_named():
    class Pick(Toy):
        action_space = spaces.Discrete(10)

        def step(self, item):
            self.left = self.left if self.time else np.ones(10, np.int8)
            reward, self.left[item] = 1.0 if self.left[item] else -100.0, 0
            return (
                *super().step(0)[:1],
                reward,
                self.time == self.last,
                False,
                {"action_mask": self.left},
            )

    Pick.last = 10
    assert mean_return(Pick) == 10
    Pick.last = 11
    with pytest.raises(InputError, match="mask allows no action"):
        mean_return(Pick)


class Paid(Toy):
    def __init__(self, actions, pay):
        self.action_space, self.pay = actions, pay


@pytest.mark.parametrize(
    ("actions", "pay", "rule", "right"),
    [
        (box := spaces.Box(0, 0.1, (1,), np.float64), box.contains, always(np.array([0.1])), 10),
        (spaces.Box(0, 2, (1,), np.int32), lambda units: units[0] == 2, "uniform", 10 / 3),
        (spaces.Box(0, 600, (1,), np.int32), lambda units: units[0] / 300, "uniform", 10),
        (spaces.Box(0, 1, (1,)), lambda power: -power, always([0.25]), -2.5),
        (spaces.Box(np.float32([0, 2]), np.float32([5, 2])), np.sum, "uniform", 45),
        (spaces.Box(-1, 1, (1,)), lambda u: np.clip(u, -1, 1), always(np.array([3.0])), 10),
    ],
    ids=["float64", "integers", "many integers", "array reward", "fixed entry", "unclipped rule"],
)
def test_actions_and_rewards_are_not_rounded_or_refused(actions, pay, rule, right):
    assert mean_return(lambda: Paid(actions, pay), rule, 400) == pytest.approx(right, rel=0.06)


def test_a_rule_gets_what_the_environment_gives_whatever_it_declares():
    class Loyal(Toy):
        observation_space = spaces.Box(0, 9, (1,), np.int64)

        def step(self, action):
            self.run = (self.run if self.time else 0) + action
            return np.array([0.9 if self.run > 7 else 1]), *super().step(action)[1:]

    assert_agrees(Loyal, lambda: lambda price: int(price[0] != 0.9))


@pytest.mark.parametrize(
    ("name", "options", "known"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True}, (-1, 0)),
        ("CartPole-v1", {"max_episode_steps": 50}, (0, 1)),
        ("Pendulum-v1", {"g": 3.0}, (-16.28, 0)),
        ("MountainCar-v0", {"goal_velocity": 0.01}, (-1, 0)),
    ],
)
def test_classic_control_keeps_a_true_range_with_options(name, options, known):
    assert from_gymnasium(name, **options).reward_range == known
    assert from_gymnasium(lambda: PaysForTime(gymnasium.make(name))).reward_range is None


def test_every_environment_that_we_make_is_closed():
    counts = {"open": 0}

    class Counted(Toy):
        def __init__(self):
            counts["open"] += 1

        def close(self):
            counts["open"] -= 1

    problem = from_gymnasium(Counted)
    cpi_jax.certify(problem, always(1), baseline=always(0), budget=2e3)
    assert counts["open"] == 0


@pytest.mark.slow
@pytest.mark.optimised
def test_under_a_time_limit_a_policy_does_not_see_the_step_and_replays_are_counted():
    counts = {"steps": 0, "open": 0}

    class Counted(Toy):
        def __init__(self):
            counts["open"] += 1

        def pay(self, action):
            counts["steps"] += 1
            return super().pay(action)

        def close(self):
            counts["open"] -= 1

    problem = from_gymnasium(Counted, reward_range=(0, 1.01))
    counts["steps"] = 0
    result = cpi_jax.solve(problem, budget=4e4)
    agent = result.agent()
    assert [agent.act([step % 10]) for step in range(30)] == [1] * 30
    assert counts["open"] == 0
    assert 0 <= counts["steps"] - result.simulator_steps - result.evaluation_steps < 300
    assert from_gymnasium(Toy, horizon=10).season == 10
