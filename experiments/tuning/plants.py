"""Five plants of target-gym, from their PIDs: python -m experiments.tuning.plants [SEED ...]

It resumes. Each run is the default, for 5e6 steps. Returns are from a plain loop on 30 new keys,
and the gap is that from the PID to the MPC in target-gym's own records.
"""

import functools
import sys
import time
from pathlib import Path

import numpy as np

import cpi_jax
from experiments.environments.plants import PLANTS, plain_returns, plant, recorded
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "plants.csv"
KEYS = range(1000, 1030)


@functools.cache
def first_return(name):
    return plain_returns(name, KEYS).mean()


def one_run(name, seed):
    (problem, pid), began = plant(name), time.process_time()
    result = cpi_jax.solve(problem, init=pid, budget=5e6, seed=seed)
    seconds, returned = round(time.process_time() - began), first_return(name)
    if result.certificate.updates:
        returned = plain_returns(name, KEYS, result.agent(seed=0)).mean()
    gap = np.mean(recorded(name)["mpc_returns"]) - np.mean(recorded(name)["pid_returns"])
    facts = {"gap": gap, "bound": result.certificate.gain_at_least, "seconds": seconds}
    return {"first": first_return(name), "returned": returned} | facts


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or range(5)):
        for name in PLANTS:
            record(RESULTS, {"plant": name, "seed": seed}, functools.partial(one_run, name, seed))
