"""The default recipe beside tuned policy gradients and exact optima, at 1e7 steps. It resumes.

python -m experiments.recipe.headline [references | default] [TASK ...] makes the runs, and then
prints the table. A reference is the best of `GRID` on one seed, run again on five others.
"""

import functools
import sys

import jax
import pandas as pd

import cpi_jax
from cpi_jax.methods import NPG, PPO
from experiments.recipe.problems import HELD_OUT
from experiments.recipe.tasks import RESULTS, first_returns, record, rows_of, runner, task

BUDGET, SEEDS, TUNING_SEED = 1e7, range(5), 100
REFERENCED = "lost_sales", "lost_sales_uniform", "garnet", "mountain_car"
GRID = {
    **{f"npg kl={kl}": NPG(step_kl=kl) for kl in (0.001, 0.003, 0.01)},
    "npg kl=0.003 λ=0.8": NPG(step_kl=0.003, trace_decay=0.8),
    **{f"ppo rate={rate}": PPO(learning_rate=rate) for rate in (0.001, 0.003, 0.01)},
    "ppo rate=0.003 λ=0.8": PPO(learning_rate=0.003, trace_decay=0.8),
}


def measured(name, algorithm, seed):
    run = runner(name)(algorithm, seed, BUDGET)
    gain, start_gain = task(name).returns(run.policy) - first_returns(name)
    found = {"gain": gain, "start_gain": start_gain, "steps": int(run.simulator_steps)}
    if run.certificate is not None:
        found["start_proved"] = float(run.certificate.start_gain_at_least)
        found["learning_steps"] = int(run.state.memory.meter.spent)
    return found


def references(name):
    def make(label, seed):
        key = {"task": name, "method": label, "seed": seed}
        record("references.csv", key, functools.partial(measured, name, GRID[label], seed))

    for label in GRID:
        make(label, TUNING_SEED)
    tried = [
        r for r in rows_of("references.csv") if (r["task"], int(r["seed"])) == (name, TUNING_SEED)
    ]
    for seed in SEEDS:
        make(max(tried, key=lambda row: float(row["gain"]))["method"], seed)


def default(name):
    for seed in SEEDS[:3]:
        key = {"task": name, "seed": seed}
        record("default.csv", key, functools.partial(measured, name, cpi_jax.CPI(), seed))


def table():
    """Means over the seeds, and the least of any seed."""
    ours, theirs = (pd.read_csv(RESULTS / f"{name}.csv") for name in ("default", "references"))
    best = theirs[theirs["seed"] != TUNING_SEED].groupby("task")["gain"].mean().to_dict()
    for name in HELD_OUT.keys() & set(ours["task"]):
        best[name] = (task(name).optimum - first_returns(name))[0]
    ours["reference"] = ours["task"].map(best)
    ours["share"] = ours["gain"] / ours["reference"]
    ours["start_proved"] = (ours["start_proved"] / ours["start_gain"]).fillna(0)
    ours["learning"] = ours["learning_steps"] / BUDGET
    spread = {name: ["mean", "min"] for name in ("share", "start_proved")}
    means = dict.fromkeys(["gain", "start_gain", "reference", "learning"], "mean")
    return ours.groupby("task", sort=False).agg(means | spread).round(3)


if __name__ == "__main__":
    stage, *names = sys.argv[1:] or [None]
    stages = {
        "references": (references, REFERENCED),
        "default": (default, (*REFERENCED, *HELD_OUT)),
    }
    for make, usual in [stages[stage]] if stage else stages.values():
        for name in names or usual:
            make(name)
            jax.clear_caches()
    print(table().to_string())
