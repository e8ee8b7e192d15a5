"""Hard exploration, from start states alone: python -m experiments.restarts.run [NAME [SEED ...]]

It resumes. Each return is from a loop over the simulator's own `step`. The archive's settings were
tried on the lock and on Acrobot only.
"""

import functools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax.methods import PPO
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "results.csv"
METHODS = {"cpi": cpi_jax.CPI(), "ppo": PPO()}


def chain(length=50):
    """The paper's: two actions go left, one goes right, and the last state pays 1 a step."""

    def step(key, state, action):
        is_last = state == length - 1
        moved = jnp.where(action == 2, state + 1, jnp.maximum(state - 1, 0))
        return jnp.where(is_last, state, moved), jnp.float32(is_last), False

    terms = {"num_actions": 3, "discount": 0.99, "reward_range": (0, 1)}
    return cpi_jax.Problem(step=step, restart=lambda key: 0, **terms)


def lock(length=20):
    """Each tumbler takes one of four actions. Any other ends the episode, and opening it pays 1."""
    code = jnp.asarray(np.random.default_rng(0).integers(4, size=length))

    def step(key, state, action):
        is_right, is_last = action == code[state], state == length - 1
        return (state + 1) % length, jnp.float32(is_right & is_last), ~is_right | is_last

    return cpi_jax.Problem(
        step=step,
        restart=lambda key: 0,
        observe=lambda state: jnp.arange(length) == state,
        num_actions=4,
        discount=0.99,
        reward_range=(0, 1),
    )


def from_starts(name, **options):
    return cpi_jax.from_gymnax(name, **options).with_restart("start")


TASKS = {
    "lock": (lock, 5e5),
    "acrobot": (functools.partial(from_starts, "Acrobot-v1"), 1e6),
    "chain": (chain, 3e6),
    "mountain car": (functools.partial(from_starts, "MountainCar-v0"), 1e6),
    "deep sea": (functools.partial(from_starts, "DeepSea-bsuite", size=30), 3e6),
}


def mean_return(problem, policy, episodes=200):
    def step(carry, key):
        (state, weight), (action_key, step_key) = carry, jax.random.split(key)
        action = policy.act(action_key, problem.observe(state) if problem.observe else state)
        state, reward, terminated = problem.step(step_key, state, action)
        return (state, weight * problem.discount * (1 - terminated)), weight * reward

    def episode(key):
        keys = jax.random.split(key, 1 + (problem.horizon or 1000))
        start = (problem.start or problem.restart)(keys[0])
        return jax.lax.scan(step, (start, 1.0), keys[1:])[1].sum()

    return float(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(7), episodes)).mean())


@functools.cache
def made(name):
    return TASKS[name][0]()


def one_run(name, method, seed):
    problem, began = made(name), time.process_time()
    result = cpi_jax.solve(problem, METHODS[method], budget=TASKS[name][1], seed=seed)
    bound = result.certificate.gain_at_least if result.certificate else np.nan
    facts = {"bound": bound, "seconds": round(time.process_time() - began)}
    return {"returned": mean_return(problem, result.policy)} | facts


if __name__ == "__main__":
    for name in sys.argv[1:2] or TASKS:
        for method in METHODS:
            for seed in map(int, sys.argv[2:] or range(5)):
                key = {"task": name, "method": method, "seed": seed}
                record(RESULTS, key, functools.partial(one_run, name, method, seed))
