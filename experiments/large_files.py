"""Loads and solves large CSV files, through the command: python experiments/large_files.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ACTIONS, BRANCHING = 10, 5
HEADER = "state,action,next_state,probability,reward\n"


def write(path, states):
    """Random successors, with probabilities and rewards at full precision, in random order."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(HEADER)
        for part in np.array_split(random.permutation(states * ACTIONS), 100):
            chance = random.dirichlet(np.ones(BRANCHING), len(part)).ravel()
            pair, size = np.repeat(part, BRANCHING), len(chance)
            columns = (
                *np.divmod(pair, ACTIONS),
                random.integers(0, states, size),
                chance,
                random.random(size),
            )
            file.writelines(
                map("{},{},{},{},{}\n".format, *(column.tolist() for column in columns))
            )


def measure(name, model):
    command = [
        sys.executable,
        "-m",
        "cpi_jax",
        "solve",
        model,
        "--discount",
        "0.99",
        "--method",
        "exact",
    ]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines, (_, _, usage) = process.stdout.read().splitlines(), os.wait4(process.pid, 0)
    outcome = next(line for line in lines if line.startswith(("exact", "error")))
    print(
        f"| {name} | {time.perf_counter() - began:.1f} | {usage.ru_maxrss / 1024:.0f} | {outcome} |"
    )


if __name__ == "__main__":
    print("| Model | Seconds | Peak MB | Outcome |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.csv"
        for states in (10_000, 100_000):
            write(path, states)
            measure(f"{states * ACTIONS * BRANCHING:,} outcomes", path)
        path.write_text(f"{HEADER}0,0,{10**12},1,1\n{10**12},0,0,1,2\n")
        measure("two outcomes, with a state 10¹²", path)
    measure("garnet:states=10000000000", "garnet:states=10000000000")
