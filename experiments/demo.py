"""Solves a built-in problem and plots the run: python experiments/demo.py FILE.png"""

import sys
from pathlib import Path

import cpi_jax


def main(path):
    garnet = cpi_jax.catalog.garnet(states=50, discount=0.9)
    # One step of policy improvement a round, as in the paper. The default needs only one update.
    algorithm = cpi_jax.CPI(epsilon=0.003, chooser=cpi_jax.choosers.Pooled(plan=False))
    result = cpi_jax.solve(garnet, algorithm)
    print(f"{result.stop_reason} after {result.simulator_steps:,} steps\n{result.certificate}")
    path.parent.mkdir(parents=True, exist_ok=True)
    cpi_jax.plot(result)["returns"].savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
