"""Runs that were cut off, as `saved/vN/unfinished` holds them: python -m tests.unfinished FOLDER"""

import sys
from pathlib import Path

import cpi_jax
from cpi_jax import CPI, catalog, methods
from tests.environments import Walk
from tests.support import mostly_left, walk

SPEC = {"model": {"walk": None}, "init": {"left": mostly_left}, "budget": 2e5, "seeds": 3}


def environment():
    return cpi_jax.from_gymnasium(Walk, discount=0.9, reward_range=(-0.05, 1))


def one_step():
    return CPI(chooser=cpi_jax.choosers.Pooled(plan=False))


# The problem, the algorithm, the first policy and the budget.
RUNS = {
    "simulator": (walk, CPI, mostly_left, 6e5),
    "no-range": (lambda: walk(reward_range=None, horizon=12), CPI, mostly_left, 6e5),
    "environment": (environment, CPI, mostly_left, 6e4),
    "table": (lambda: catalog.garnet(12, discount=0.9).with_restart("mixed"), one_step, None, 2e6),
    "ppo": (walk, lambda: methods.PPO(max_updates=4), mostly_left, 1e5),
}


def solve(name, folder, **options):
    problem, algorithm, init, budget = RUNS[name]
    options |= {"init": init, "budget": budget, "checkpoint": folder / f"{name}.npz"}
    return cpi_jax.solve(problem(), algorithm(), **options)


def sweep(folder, **options):
    spec = SPEC | {"model": {"walk": walk()}, "methods": {"cpi": {}}}
    return cpi_jax.sweep(spec, folder / "sweep", **options)


def write(folder):
    def part_way(steps, budget, updates):
        if updates > 1 or steps > budget / 3:
            raise KeyboardInterrupt

    def after_one_run(done, total):
        raise KeyboardInterrupt

    for name in RUNS:
        assert solve(name, folder, progress=part_way).stop_reason == "interrupted"
    try:
        sweep(folder, progress=after_one_run)
    except KeyboardInterrupt:
        (folder / "sweep" / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
