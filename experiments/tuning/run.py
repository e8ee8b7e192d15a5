"""`tune`, by default, beside its rivals: python -m experiments.tuning.run [NAME [SEED ...]]

It resumes. Each return is from a plain loop on new seeds. It needs or-gymnasium and MuJoCo.
"""

import functools
import itertools
import sys
import time
from pathlib import Path

import cmaes
import gymnasium
import numpy as np

import cpi_jax
from experiments.environments import rules
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "results.csv"


class Shop(gymnasium.Env):
    """The tutorial's, for 14 days. Its rewards are its negated costs."""

    observation_space, action_space = (
        gymnasium.spaces.Box(0, 20, (1,)),
        gymnasium.spaces.Discrete(11),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 0
        return np.float32([0]), {}

    def step(self, order):
        left = min(self.stock + order, 20) - min(self.np_random.poisson(3), 10)
        self.stock, cost = max(left, 0), 4 * (order > 0) + max(0.3 * left, -3 * left)
        return np.float32([self.stock]), -cost, False, False, {}


def reorder(observation, below=5, up_to=5):
    return int(min(max(up_to - observation[0], 0), 10)) if observation[0] < below else 0


def linear(observation, weights=(0.0, 1.0, 0.0, 0.0)):
    return np.clip([np.dot(weights, observation)], -3, 3)


def shop():
    return gymnasium.wrappers.TimeLimit(Shop(), 14)


# The environment, its range of rewards, the rule and its bounds.
CHAIN = (
    functools.partial(gymnasium.make, "or_gymnasium:InvManagement-v1"),
    None,
    rules.echelons,
    {"levels": ([0, 0, 0], [250, 550, 1100])},
)
SHOP = shop, (-34, 0), reorder, {"below": (0, 10), "up_to": (1, 20)}
PENDULUM = (
    functools.partial(gymnasium.make, "InvertedPendulum-v5"),
    (0, 1),
    linear,
    {"weights": (-10.0, 10.0)},
)


def episode(env, act, seed):
    """Its return and its steps."""
    observation, total = env.reset(seed=seed)[0], 0.0
    for steps in itertools.count(1):
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total += reward
        if terminated or truncated:
            return total, steps


def mean_return(make, act, episodes=300):
    env = make()
    episodes = min(episodes, 20) if make is PENDULUM[0] else episodes
    return np.mean([episode(env, act, 2**31 + n)[0] for n in range(episodes)])


def ours(task, budget, seed, tunes=True):
    make, reward_range, rule, bounds = task
    problem = cpi_jax.from_gymnasium(make, reward_range=reward_range)
    result = cpi_jax.solve(
        problem, init=rule, tune=bounds if tunes else None, budget=budget, seed=seed
    )
    kind = result.tuning.returned if tunes else "network"
    return result.agent().act, result.certificate.gain_at_least, kind


def by_cmaes(task, budget, seed):
    """With every step, one episode for each point, common random numbers, and no proof."""
    make, _, rule, bounds = task
    ((name, ends),), written = bounds.items(), np.array(rule.__defaults__[0])
    low, high = (np.broadcast_to(end, written.shape) for end in ends)
    cube = np.tile([0.0, 1.0], (len(low), 1))
    strategy, env = cmaes.CMA((written - low) / (high - low), 0.2, cube, seed=seed), make()

    def at(point):
        return functools.partial(rule, **{name: low + (high - low) * point})

    while budget > 0:
        points = [strategy.ask() for _ in range(strategy.population_size)]
        found = np.array([episode(env, at(x), 10**6 * seed + strategy.generation) for x in points])
        strategy.tell(list(zip(points, -found[:, 0], strict=True)))
        budget -= found[:, 1].sum()
    return at(strategy.mean), np.nan, "rule"


def by_grid(task, budget, seed):
    """The best (s, S), on the very episodes that judge it."""
    pairs = itertools.product(range(2, 7), range(8, 14))
    acts = (functools.partial(reorder, below=s, up_to=S) for s, S in pairs)
    return max(acts, key=functools.partial(mean_return, task[0])), np.nan, "rule"


WORKS = {
    "chain": (CHAIN, 1.5e4, ours),
    "chain, cmaes": (CHAIN, 1.5e4, by_cmaes),
    "shop": (SHOP, 1e4, ours),
    "shop, grid": (SHOP, 0, by_grid),
    "pendulum": (PENDULUM, 5e4, ours),
    "pendulum, cmaes": (PENDULUM, 5e4, by_cmaes),
    "long chain": (CHAIN, 5e5, ours),
    "long chain, cmaes": (CHAIN, 5e5, by_cmaes),
    "long chain, network": (CHAIN, 5e5, functools.partial(ours, tunes=False)),
}


def one_run(name, seed):
    (task, budget, method), began = WORKS[name], time.perf_counter()
    act, bound, kind = method(task, budget, seed)
    facts = {"bound": bound, "policy": kind, "seconds": round(time.perf_counter() - began)}
    return {"first": mean_return(task[0], task[2]), "returned": mean_return(task[0], act)} | facts


if __name__ == "__main__":
    for name in sys.argv[1:2] or WORKS:
        for seed in map(int, sys.argv[2:] or range(5 if WORKS[name][1] else 1)):
            record(RESULTS, {"work": name, "seed": seed}, functools.partial(one_run, name, seed))
