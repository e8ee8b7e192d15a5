"""Improves the clinicians' policy in ICU-Sepsis: python experiments/icu_sepsis.py FOLDER [SEEDS]

FOLDER holds the benchmark's CSV tables (github.com/icu-sepsis/icu-sepsis, MIT licence). It is a
model for testing algorithms, and no guide to treatment.
"""

import sys
from pathlib import Path

import pandas as pd

import cpi_jax

DISCOUNT, BUDGET = 0.999, 1e8


def load(folder):
    """The model at discount 1, where the return is the chance to survive, and the clinicians."""

    def numbers(name):
        return pd.read_csv(next(folder.glob(f"{name}.csv*")), header=None).to_numpy()

    moves, by_next_state = numbers("transitionFunction"), numbers("rewardFunction")
    table = cpi_jax.from_arrays(moves, (moves > 0) * by_next_state, layout="SAS", discount=1)
    start = cpi_jax.read_weights(folder / "initialStateDistribution.csv", table)
    table = table.with_distributions(start=start)
    return table, cpi_jax.read_policy(folder / "expertPolicy.csv", table)


def improve(table, clinicians, seed, budget=BUDGET, **options):
    problem = table.with_discount(DISCOUNT).with_restart("mixed")
    return cpi_jax.solve(problem, cpi_jax.CPI(**options), seed=seed, budget=budget, init=clinicians)


def main(folder, seeds):
    table, clinicians = load(folder)
    best = cpi_jax.exact.optimum(table).policy
    print(
        "| Policy | Survival | Certified gain | True gain | Updates | Steps |\n" + "|---" * 6 + "|"
    )
    for name, policy in {"uniform": "uniform", "clinicians": clinicians, "optimal": best}.items():
        print(f"| {name} | {cpi_jax.evaluate(table, policy).start_return:.6f} | | | | |")
    for seed in range(seeds):
        result = improve(table, clinicians, seed)
        print(
            f"| cpi, seed {seed} | {cpi_jax.evaluate(table, result.policy).start_return:.6f} "
            f"| {result.certificate.gain_at_least:.4f} | {result.restart_gain:.4f} "
            f"| {len(result.history)} | {result.simulator_steps:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
