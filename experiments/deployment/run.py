"""Requirements and scenarios, by default: python -m experiments.deployment.run [NAME [SEED ...]]

It resumes. Figures are exact, or from a plain loop. The supply chain needs or-gymnasium.
"""

import functools
import itertools
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import cpi_jax
from experiments.deployment import trading
from experiments.deployment.limited import PROBLEMS
from experiments.environments import rules
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "results.csv"
make_chain = functools.partial(gymnasium.make, "or_gymnasium:InvManagement-v1")
ECHELONS = functools.partial(rules.echelons, levels=(91, 197, 405))


def facts(result, first, returned, best=np.nan, figure=np.nan):
    """`figure` is the requirement's slack, or the fill rate."""
    bound = result.certificate.gain_at_least
    return {"first": first, "returned": returned, "best": best, "bound": bound, "figure": figure}


def limited(name, seed):
    task = PROBLEMS[name]
    terms = {"init": task.rule, "require": task.require, "budget": 1e7, "seed": seed}
    result = cpi_jax.solve(task.problem(), **terms)
    returned, slack = task.exactly(task.rows_of(result.policy))
    return facts(result, task.exactly(task.first_rows())[0], returned, task.optimum(), slack)


def service(env, info):
    day = env.unwrapped.period - 1
    return {"served": env.unwrapped.S[day, 0], "demand": env.unwrapped.D[day]}


def chain_loop(act, episodes=1000):
    """The mean return and the fill rate."""
    env, totals = make_chain(), np.zeros(3)
    for episode in range(episodes):
        observation, _ = env.reset(seed=2**31 + episode)
        for _ in itertools.count():
            observation, reward, terminated, truncated, info = env.step(act(observation))
            totals += [reward, *service(env, info).values()]
            if terminated or truncated:
                break
    return totals[0] / episodes, totals[1] / totals[2]


def chain(seed):
    problem = cpi_jax.from_gymnasium(make_chain, metrics=service)
    require = "served / demand >= 0.94"
    result = cpi_jax.solve(problem, init=ECHELONS, require=require, budget=1e6, seed=seed)
    returned, fill_rate = chain_loop(result.agent(seed=0).act)
    return facts(result, chain_loop(ECHELONS)[0], returned, figure=fill_rate)


def trade(momentum, seed):
    """Each seed has a history of its own."""
    problem = trading.problem(trading.days(600, momentum, seed))
    result = cpi_jax.solve(problem, init=trading.stay_out, budget=5e5, seed=seed)
    returned = trading.mean_profit(result.policy, trading.days(20_000, momentum, 10**6))
    return facts(result, 0, returned, trading.optimum(momentum))


WORKS = {name: (functools.partial(limited, name), 3) for name in PROBLEMS} | {
    "supply chain": (chain, 5),
    "momentum": (functools.partial(trade, 0.5), 5),
    "random walk": (functools.partial(trade, 0.0), 100),
}


def one_run(name, seed):
    began = time.process_time()
    return WORKS[name][0](seed) | {"seconds": round(time.process_time() - began)}


if __name__ == "__main__":
    for name in sys.argv[1:2] or WORKS:
        for seed in map(int, sys.argv[2:] or range(WORKS[name][1])):
            record(RESULTS, {"work": name, "seed": seed}, functools.partial(one_run, name, seed))
