"""Vectors, items and memory, by default: python -m experiments.decisions.run [NAME [SEED ...]]

It resumes. Each figure is from a loop in NumPy that shares no code with the problem, or is exact.
The knapsack needs jumanji, and the memory chain gymnax.
"""

import functools
import sys
import time
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax import catalog
from experiments.decisions import loops, replenishment
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "results.csv"


def without_velocities():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: x[::2], space
    )


def most_valuable(observation):
    return jnp.argmax(observation.values * observation.action_mask)


def with_usual_rule(problem):
    return problem, catalog.usual_rule(problem)


# The problem and its rule, the budget, and what measures a result.
TASKS = {
    "serial chain": (lambda: with_usual_rule(catalog.serial_chain()), 3e7, loops.serial_chain),
    "warehouse": (lambda: with_usual_rule(catalog.warehouse()), 3e7, loops.warehouse),
    "replenishment": (functools.partial(replenishment.task, flat=False), 1e7, replenishment.costs),
    "replenishment, flat": (
        functools.partial(replenishment.task, flat=True),
        1e7,
        replenishment.costs,
    ),
    "knapsack": (lambda: (cpi_jax.from_jumanji("Knapsack-v1"), most_valuable), 5e6, loops.knapsack),
    "memory chain": (
        lambda: (cpi_jax.from_gymnax("MemoryChain-bsuite").with_memory(8), None),
        1e6,
        loops.memory_chain,
    ),
    "cartpole": (
        lambda: (
            cpi_jax.from_gymnasium(without_velocities, reward_range=(0, 1)).with_memory(8),
            None,
        ),
        1e6,
        lambda result, _: loops.environment(without_velocities(), result),
    ),
}


def one_run(name, seed):
    make, budget, measure = TASKS[name]
    (problem, rule), began = make(), time.process_time()
    result = cpi_jax.solve(problem, init=rule, budget=budget, seed=seed)
    facts = {
        "bound": result.certificate.gain_at_least,
        "seconds": round(time.process_time() - began),
    }
    return dict(zip(("first", "returned", "reference"), measure(result, rule), strict=True)) | facts


if __name__ == "__main__":
    for name in sys.argv[1:2] or TASKS:
        for seed in map(int, sys.argv[2:] or range(3)):
            record(RESULTS, {"task": name, "seed": seed}, functools.partial(one_run, name, seed))
