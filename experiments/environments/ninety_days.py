"""A policy run past its time limit: python -m experiments.environments.ninety_days

or-gymnasium's InvManagement-v1 truncates after 30 days. The exported policy is run for 90.
"""

import functools
import runpy
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import cpi_jax
from experiments.environments import rules
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "ninety_days.csv"
NAME = "or_gymnasium:InvManagement-v1"
RULE = functools.partial(rules.echelons, levels=(91, 197, 405))


def profits(act, reset, days, episodes=300):
    """The mean of the rewards, which the environment discounts, and of the plain profits."""
    env, found = gymnasium.make(NAME), np.zeros((episodes, days))
    env.unwrapped.num_periods = days
    for episode in range(episodes):
        observation = env.reset(seed=2**31 + episode)[0]
        reset()
        for day in range(days):
            observation, found[episode, day], *_ = env.step(act(observation))
    return found.sum(1).mean(), (found / 0.97 ** np.arange(days)).sum(1).mean()


def one_run(seed, budget=1e6):
    result = cpi_jax.solve(cpi_jax.from_gymnasium(NAME), init=RULE, budget=budget, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        cpi_jax.export(result, file := Path(folder, "policy.py"))
        agent = runpy.run_path(file)["Agent"](rule=RULE)
    row = {"bound": result.certificate.gain_at_least}
    for name, acting in {"rule": (RULE, list), "policy": (agent.act, agent.reset)}.items():
        row[f"{name}_30"] = profits(*acting, 30)[0]
        row[f"{name}_90"], row[f"{name}_90_undiscounted"] = profits(*acting, 90)
    return row


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or range(3)):
        record(RESULTS, {"seed": seed}, functools.partial(one_run, seed))
