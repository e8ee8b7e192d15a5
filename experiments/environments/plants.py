"""target-gym's PID controllers, as they ship: python -m experiments.environments.plants [NAME ...]

Each is evaluated on its plant, beside the ten returns that target-gym 0.6.1 records for it, and a
plain loop over its own steps, with those ten keys and with 100 others.
"""

import functools
import json
import sys
from importlib import resources
from pathlib import Path

import jax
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


def plain_returns(name, seeds, agent=None):
    spec = REGISTRY[name]
    env, settings, pid = spec.make_env(), spec.make_test_params(), agent or spec.make_pid()
    reset, step, totals = jax.jit(env.reset_env), jax.jit(env.step_env), np.zeros(len(seeds))
    settings = jax.device_put(settings)
    for place, key in enumerate(map(jax.random.PRNGKey, seeds)):
        observation, state = reset(key, settings)
        pid.reset()
        for _ in range(int(settings.max_steps_in_episode)):
            action = np.atleast_1d(np.float32(pid(np.asarray(observation))))
            observation, state, reward, over, _ = step(key, state, action, settings)
            totals[place] += float(reward)
            if over:
                break
    return totals


def compared(name):
    found, others = (
        cpi_jax.evaluate(*plant(name), rollouts=100),
        plain_returns(name, range(10, 110)),
    )
    return {
        "ours": found.start_return,
        "plain": others.mean(),
        "error": others.std(ddof=1) * (2 / 100) ** 0.5,
        "recorded": np.mean(recorded(name)["pid_returns"]),
        "plain_on_its_keys": plain_returns(name, range(10)).mean(),
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or PLANTS:
        record(RESULTS, {"plant": name}, functools.partial(compared, name))
