"""Whole processes."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WORKSHOP = (
    "experiments/own_simulator.py:workshop --init experiments/own_simulator.py:service_when_worn"
)
COMMANDS = {
    "table": "chain:n=10 --epsilon 0.01 --discount 0.9",
    "simulator": f"{WORKSHOP} --budget 3e5",
}


def process(arguments, kept=None, checkout=None):
    """What it prints, with an empty cache or with the one in the folder `kept`."""
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "PYTHON"))}
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as cache:
        return subprocess.check_output(
            [sys.executable, *arguments],
            cwd=checkout,
            env=settings | {"XDG_CACHE_HOME": cache},
            stderr=subprocess.DEVNULL,
        )


def solve(kind, kept=None, checkout=None):
    command = ["-m", "cpi_jax", "solve", *COMMANDS[kind].split(), "--json"]
    return lambda: (1, json.loads(process(command, kept, checkout))["start_gain"])


def long_solve(checkout=None):
    """Each call has the next seed. A run's own estimate of its gain is too rough to compare."""
    import cpi_jax
    from experiments.own_simulator import service_when_worn, workshop

    seeds, folder, gains = iter(range(10**6)), tempfile.TemporaryDirectory(), []

    def value(policy):
        return cpi_jax.evaluate(workshop(), policy, rollouts=100_000).start_return

    def mean_gain(out):
        policy = cpi_jax.load(out, code={"policy": service_when_worn}).policy
        gains.append(value(policy) - value(service_when_worn))
        return statistics.mean(gains)

    def run():
        seed = next(seeds)
        out = f"{folder.name}/{seed}"
        options = f"{WORKSHOP} --budget 1e7 --seed {seed}".split()
        process(["-m", "cpi_jax", "solve", *options, "--out", out], None, checkout)
        return 1, lambda: mean_gain(out)

    return run


def until_solved(who, name):
    """Each call has the next seed."""
    seeds = iter(range(10**6))

    def run():
        began, module = time.time(), "experiments.benchmarks.thresholds"
        ended, steps = json.loads(process(["-m", module, who, name, str(next(seeds))]))
        return 1, steps, ended - began

    return run
