"""Us beside our peers: python -m experiments.benchmarks [NAME ...]

With no name, everything but `growth`. It uses a GPU if JAX finds one. Peers that need an
environment of their own run if PEERS names its Python; `make benchmarks` sees to that.
"""

import os
import sys
import tempfile

import numpy as np

from experiments.benchmarks import exact
from experiments.benchmarks.race import Contender, race, report

ROUNDS = int(os.getenv("ROUNDS", "5"))


def run(title, *contenders, tolerance=None, rounds=ROUNDS):
    report(title, race([each for each in contenders if each.python], rounds), tolerance)


def peer(name, function, *arguments):
    return Contender(name, f"peers.{function}", arguments, os.getenv("PEERS"), cores=1)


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
    run("chain:n=50", whole, Contender("bare rollouts", "rollouts.chain_rollouts"), rounds=3)


def networks():
    one = Contender("one network", "networks.mixture", (1,))
    run("MountainCar", one, Contender("gymnax", "networks.gymnax_loop"), tolerance=2)
    run("Mixtures", Contender("64 networks", "networks.mixture", (64, 4096)), one)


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


def ppo():
    ours = Contender("ours", "networks.ppo", cores=1)
    run("PPO on CartPole", ours, peer("rejax", "rejax_ppo", 2**19), tolerance=10, rounds=3)


def startup():
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            Contender(n, "startup.solve", (c,)) for n, c in [("first", ""), ("again", cache)]
        )
        run("Start-up", Contender("import jax", "startup.import_jax"), cold, warm, rounds=3)


def growth():
    """Each size at a tenth, once and ten times the usual."""
    usual = {"states": 10_000, "actions": 10, "rollouts": 8192, "horizon": 1000}
    for name, size in usual.items():
        sizes = [usual | {name: max(round(size * factor), 1)} for factor in (1, 0.1, 10)]
        each = (Contender(f"{s[name]:,}", "rollouts.ours", tuple(s.values())) for s in sizes)
        run(name.title(), *each, rounds=3)
    each = (Contender(str(count), "networks.mixture", (count, 4096)) for count in (8, 1, 80))
    run("Components", *each, rounds=3)


BENCHMARKS = tables, episodes, certified, networks, solves, ppo, startup, growth

if __name__ == "__main__":
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    print("| Work | | A second | The first's speed over it | Run, s | Compile, s | Peak MB |")
    print("|---" * 7 + "|")
    for name in sys.argv[1:] or list(by_name)[:-1]:
        by_name[name]()
