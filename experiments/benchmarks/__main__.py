"""Us beside our peers: python -m experiments.benchmarks [NAME ...]

With no name, everything but `growth` and `regression`. It uses a GPU if JAX finds one. Contenders
that need an environment of their own run if PEERS and NEWEST name its Python; `make benchmarks`
sees to that.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile

import numpy as np

from experiments.benchmarks import exact
from experiments.benchmarks.race import ROOT, Contender, race, report

ROUNDS = int(os.getenv("ROUNDS", "5"))
PEERS, NEWEST = os.getenv("PEERS"), os.getenv("NEWEST")


def run(title, *contenders, tolerance=None, rounds=ROUNDS):
    report(title, race([each for each in contenders if each.python], rounds), tolerance)


def peer(name, function, *arguments):
    return Contender(name, f"peers.{function}", arguments, PEERS, cores=1)


def tables():
    for states in (1024, 100_000):
        others = [Contender("the usual JAX loop", "rollouts.usual_loop", (states,))] * (
            states == 1024
        )
        others.append(Contender("Numba", "rollouts.numba_alias", (states,)))
        ours = Contender("ours", "rollouts.ours", (states,))
        run(f"Rollouts, {states:,} states", ours, *others, tolerance=0.2)


def episodes():
    short = Contender("10 steps", "rollouts.ours_ending", (0.1,))
    run("Short episodes", short, Contender("no end", "rollouts.ours_ending", (0,)))


def certified():
    whole = Contender("solve", "rollouts.chain_run")
    bare = Contender("bare rollouts", "rollouts.chain_rollouts")
    run("chain:n=50", whole, bare, rounds=3)


def networks():
    one = Contender("one network", "networks.mixture", (1,))
    run("MountainCar", one, Contender("gymnax", "networks.gymnax_loop"), tolerance=2)
    many = Contender("8 networks", "networks.mixture", (8,))
    run("Mixtures", many, one)


def solves():
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file, *exact.arrays(*exact.garnets(100_000, 1)))
        file.flush()
        run(
            "One exact solve",
            Contender("ours", "exact.ours", (100_000,)),
            Contender("QuantEcon", "exact.quantecon", (100_000,)),
            peer("mdpsolver", "mdpsolver", file.name),
            peer("mdpax", "mdpax", file.name),
            tolerance=2e-6,
        )
    run(
        "1,000 exact solves",
        Contender("ours", "exact.ours", (100, 1000)),
        Contender("QuantEcon, modified", "exact.quantecon", (100, 1000)),
        Contender("QuantEcon, dense", "exact.quantecon", (100, 1000, "policy_iteration")),
        tolerance=2e-6,
    )


def grids():
    """QuantEcon's value iteration is slower than this, and its policy iteration may never end."""
    for rows in (1e5, 1e6):
        for grid in [(rows, 0.8, -1.0, -1), (rows, 0.8, -1.0, 0), (rows, 1 / 3, 0.0, -1)]:
            run(
                f"Slippery grid {grid}",
                Contender("ours", "exact.ours_on_grid", (exact.TOLERANCE, *grid), cores=1),
                Contender("QuantEcon", "exact.quantecon_on_grid", grid, cores=1),
                tolerance=2e-6,
            )


def ppo():
    ours = Contender("ours", "networks.ppo", (5e6,), cores=1)
    run("PPO on CartPole", ours, peer("rejax", "rejax_ppo", 5e6), tolerance=10, rounds=2)


def thresholds():
    for name in ("CartPole-v1", "Acrobot-v1"):
        pythons = {"ours": sys.executable, "rejax": PEERS, "sb3": PEERS}
        each = (Contender(x, "startup.until_solved", (x, name), pythons[x]) for x in pythons)
        run(f"Until {name} is solved", *each, rounds=3)


def gate():
    gated, plain = Contender("cpi", "learning.gated"), Contender("ppo", "learning.plain")
    run("Lost sales, 1e7 steps", gated, plain, rounds=2)


def hosted():
    ours, theirs = Contender("cpi", "learning.hosted"), peer("Stable-Baselines3", "sb3_ppo", 3e5)
    run("Gymnasium's CartPole", ours, dataclasses.replace(theirs, cores=ours.cores), rounds=3)
    run("One action, outside jit", Contender("ours", "calls.act", cores=1))


def own_jit():
    for case in [("table", 2e8), ("simulator", 1e6)]:
        own = Contender("jit(run)", "calls.loop", (*case, 1), cores=1)
        run(f"One run, {case[0]}", own, Contender("solve", "calls.solve", case, cores=1), rounds=3)


def own_vmap():
    for case in [("table", 2e6), ("simulator", 5e4)]:
        ours, loop = (
            Contender(name, f"calls.{name}", case, cores=1) for name in ("vmapped", "loop")
        )
        run(f"64 seeds, {case[0]}", ours, loop, tolerance=0.05, rounds=3)


def sweep():
    loop = Contender("a loop, one device", "calls.sweep_as_loop", cores=1)
    ours = Contender("sweep", "calls.sweep")
    run("1,024 runs", ours, loop, tolerance=0.01, rounds=2)


def discounts():
    each = (Contender(str(value), "calls.short_episodes", (value,)) for value in (0.999, 0.99))
    run("Episodes of 20 steps", *each, rounds=3)


def metrics():
    each = (Contender(str(x), "calls.reporting", (x,)) for x in (True, False))
    run("With three metrics", *each, tolerance=0.1, rounds=3)


def startup():
    for kind in ("simulator", "table"):
        with tempfile.TemporaryDirectory() as cache:
            first = Contender("an empty cache", "startup.solve", (kind,))
            again = Contender("a filled cache", "startup.solve", (kind, cache))
            newest = dataclasses.replace(first, name="the newest JAX", python=NEWEST)
            run(f"Whole command, {kind}", first, again, newest, rounds=2)


def regression():
    """A long command, beside the same in the commit that BASE names. It must gain as much."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", os.getenv("BASE", "HEAD")], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        ours = Contender("ours", "startup.long_solve")
        base = Contender("base", "startup.long_solve", (folder,))
        run("Whole command, 1e7 steps", ours, base, tolerance=0.01, rounds=2)


def growth():
    """Each size at a tenth, once and ten times the usual."""
    usual = {"states": 10_000, "actions": 10, "rollouts": 8192, "horizon": 1000}
    for name, size in usual.items():
        sizes = [usual | {name: max(round(size * factor), 1)} for factor in (1, 0.1, 10)]
        each = (Contender(f"{s[name]:,}", "rollouts.ours", tuple(s.values())) for s in sizes)
        run(name.title(), *each, rounds=3)
    each = (Contender(str(count), "networks.mixture", (count, 4096)) for count in (8, 1, 80))
    run("Components", *each, rounds=3)


BENCHMARKS = (
    *(tables, episodes, certified, networks, solves, grids, ppo, metrics),
    *(thresholds, gate, hosted, own_jit, own_vmap, sweep, discounts, startup, growth, regression),
)

if __name__ == "__main__":
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    print(
        "| Work | | A second | The first's speed over it | Run, s | Compile, s | Peak MB | Answer |"
    )
    print("|---" * 8 + "|")
    for name in sys.argv[1:] or list(by_name)[:-2]:
        by_name[name]()
