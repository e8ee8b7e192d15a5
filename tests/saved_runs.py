"""What `saved/v2` and later hold. For a new format: python -m tests.saved_runs tests/saved/vN"""

import sys
from pathlib import Path

import jax
import numpy as np

import cpi_jax
from experiments.environments import regulator
from tests.support import mostly_left, walk, walk_table

DETUNED = regulator.controller(regulator.DETUNED)
SPEC = {
    "model": "chain:n=4",
    "restart": "start",
    "budget": 2e5,
    "methods": {"cpi": {}},
    "group": [{"horizon": 5, "discount": 1}, {"average": True, "window": 20}],
}

# A problem, its rule, and what to ask of a policy.
RUNS = {
    "season": (
        lambda: walk(horizon=8, discount=None, reward_range=None),
        mostly_left,
        lambda policy: [policy.probabilities({"position": s}, step=s) for s in range(5)],
    ),
    "continuous": (
        regulator.regulator,
        DETUNED,
        lambda policy: [policy.act(jax.random.key(0), x) for x in np.eye(2)],
    ),
    "table": (
        lambda: walk_table().with_horizon(8),
        None,
        lambda policy: [policy.probabilities(s, step=s) for s in range(5)],
    ),
}


def checkpointed(folder, **options):
    options |= {"init": mostly_left, "budget": 3e5, "checkpoint": folder / "checkpoint.npz"}
    return cpi_jax.solve(walk(), **options)


def interrupt_halfway(steps, *_):
    if steps > 1.5e5:
        raise KeyboardInterrupt


def write(folder):
    for name, (problem, rule, ask) in RUNS.items():
        result = cpi_jax.solve(problem(), init=rule, budget=1e6)
        cpi_jax.save(result, folder / name)
        np.savetxt(folder / f"{name}.txt", ask(result.policy))
    checkpointed(folder, progress=interrupt_halfway)
    cpi_jax.sweep(SPEC, folder / "sweep")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
