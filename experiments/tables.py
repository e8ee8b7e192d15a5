"""The cost and quality of certified CPI on tables: python experiments/tables.py [FILE.csv ...]

The score is 0 for the uniform policy and 1 for an optimal one, from the start distribution.
"""

import sys
from pathlib import Path

import numpy as np

import cpi_jax
from cpi_jax import catalog, exact


def score(table, policy):
    uniform = table.start @ exact.values(table, None)
    best = table.start @ exact.optimum(table).values
    return (table.start @ exact.values(table, policy) - uniform) / (best - uniform)


def report(name, table, algorithm, budget, seeds=5):
    results = [cpi_jax.solve(table, algorithm, seed=seed, budget=budget) for seed in range(seeds)]
    scores = [score(table, result.policy) for result in results]
    steps = np.median([result.simulator_steps for result in results])
    reasons = ", ".join(sorted({result.stop_reason for result in results}))
    print(
        f"| {name} | {table.discount} | {algorithm.epsilon or ''} | {budget:.0e} | {steps:.1e} "
        f"| {np.median(scores):.4f} | {min(scores):.4f} | {reasons} |",
        flush=True,
    )


def main(files):
    print("| Model | γ | ε | Budget | Median steps | Median score | Least score | Stop |")
    print("|---|---|---|---|---|---|---|---|")
    for name, table, epsilon in [
        ("chain:n=10", catalog.chain(10, discount=0.9), 0.01),
        ("garnet", catalog.garnet(discount=0.9), 0.01),
        ("garnet", catalog.garnet(discount=0.9), 0.003),
        ("chain:n=50", catalog.chain(50, discount=0.99), 0.001),
    ]:
        report(name, table, cpi_jax.CPI(epsilon=epsilon), 1e9, seeds=25)

    names = "Taxi-v4", "CliffWalking-v1", "FrozenLake8x8-v1"
    tables = {name: cpi_jax.from_gymnasium(name, discount=0.99) for name in names}
    for file in map(Path, files):
        tables[f"{file.parent.name}/{file.stem}"] = cpi_jax.read_model(file, discount=0.9)
    for name, table in tables.items():
        for budget, seeds in [(1e8, 5), (1e9, 1)]:
            report(name, table.with_restart("mixed"), cpi_jax.CPI(), budget, seeds)


if __name__ == "__main__":
    main(sys.argv[1:])
