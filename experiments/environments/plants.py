"""target-gym's PID controllers, as they ship: python -m experiments.environments.plants [NAME ...]

Each is evaluated on its plant, beside the ten returns that target-gym 0.6.1 records for it.
"""

import functools
import json
import sys
from importlib import resources
from pathlib import Path

import numpy as np
from target_gym.registry import REGISTRY

import cpi_jax
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "plants.csv"
PLANTS = "cstr", "four_tank", "distillation", "boiler_drum", "battery"


def plant(name):
    """The problem and its controller."""
    spec = REGISTRY[name]
    return cpi_jax.from_gymnax((spec.make_env(), spec.make_test_params())), spec.make_pid()


def recorded(name):
    return json.loads((resources.files("target_gym") / "data/baseline_returns.json").read_text())[
        name
    ]


def compared(name):
    found = cpi_jax.evaluate(*plant(name), rollouts=100)
    returns = np.array(recorded(name)["pid_returns"])
    return {
        "ours": found.start_return,
        "recorded": returns.mean(),
        "error": returns.std(ddof=1) / 10**0.5,
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or PLANTS:
        record(RESULTS, {"plant": name}, functools.partial(compared, name))
