"""Candidates for the default learner, on tasks that are not reported. It resumes.

python -m experiments.recipe.tuning [TASK ...] runs them; with no task, it prints the table.
"""

import sys

import jax
import pandas as pd

from cpi_jax._src.policies.scored import Actor, Greedy
from cpi_jax.choosers import PolicySearch
from cpi_jax.methods import API, NPG, PPO
from experiments.recipe.halving import Halving
from experiments.recipe.tasks import RESULTS, first_returns, record, runner, task

FULL = {
    "ppo λ=0.7 rate=0.002": PPO(trace_decay=0.7, learning_rate=0.002),
    "ppo λ=0.8 rate=0.003": PPO(trace_decay=0.8, learning_rate=0.003),
    "ppo λ=0.95 rate=0.002": PPO(trace_decay=0.95, learning_rate=0.002),
    **{
        f"ppo λ=0.8 rate=0.003 early={early}": PPO(
            trace_decay=0.8, learning_rate=0.003, early_entropy=early
        )
        for early in (0.1, 0.3)
    },
    "ppo λ=0.8 rate=0.003 early=0.2 length=32": PPO(
        trace_decay=0.8, learning_rate=0.003, early_entropy=0.2, length=32
    ),
    "npg λ=0.7 kl=0.002": NPG(trace_decay=0.7, step_kl=0.002),
    "npg λ=0.95 kl=0.01": NPG(trace_decay=0.95, step_kl=0.01),
    "halving 8 rollouts": API(chooser=Halving(8), max_updates=3),
    "halving 32 rollouts": API(chooser=Halving(32), max_updates=3),
    "policy search": API(chooser=PolicySearch(lookahead=6), max_updates=8),
}
SMALL = {
    "ppo λ=0.8 rate=0.003": FULL["ppo λ=0.8 rate=0.003"],
    "ppo λ=0.8 rate=0.01": PPO(trace_decay=0.8, learning_rate=0.01),
    **{
        f"ppo λ=0.8 rate={rate} early={early} length={length}": PPO(
            trace_decay=0.8, learning_rate=rate, early_entropy=early, length=length
        )
        for length in (64, 32)
        for rate in (0.003, 0.01)
        for early in (0.1, 0.3)
    },
    "npg λ=0.7 kl=0.03": NPG(trace_decay=0.7, step_kl=0.03),
}
SEED = 100


def gains(name, algorithm, budget):
    """In J_μ, of the result as it is and of its likeliest actions."""
    policy = runner(name)(algorithm, SEED, budget).policy
    gain = greedy = (task(name).returns(policy) - first_returns(name))[0]
    if isinstance(policy, Actor):
        mode = Greedy(policy.network, policy.params, policy.space)
        greedy = (task(name).returns(mode) - first_returns(name))[0]
    return {"gain": gain, "greedy_gain": greedy}


def table():
    """Each candidate's better gain, as a share of the best that any reached on the task."""
    rows = pd.read_csv(RESULTS / "tuning.csv")
    better = rows[["gain", "greedy_gain"]].max(axis=1)
    rows["share"] = better / better.groupby(rows["task"]).transform("max")
    return rows.pivot_table("share", ["budget", "candidate"], "task").round(3)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for budget, candidates in {8.5e6: FULL, 4e5: SMALL}.items():
            for label, algorithm in candidates.items():
                key = {"task": name, "candidate": label, "budget": budget}
                record("tuning.csv", key, lambda: gains(name, algorithm, budget))  # noqa: B023
        jax.clear_caches()
    print(table().to_string())
