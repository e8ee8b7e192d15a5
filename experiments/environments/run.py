"""The default recipe on each environment: python -m experiments.environments.run [NAME [SEED ...]]

It resumes. Returns come from a plain loop over new episodes, never from the run's own estimate.
LunarLander needs Box2D, and the newsvendor needs or-gymnasium.
"""

import functools
import sys
import time
import warnings
from pathlib import Path

import gymnasium
import gymnax
import jax
import numpy as np

import cpi_jax
from experiments.environments import regulator, rules
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "results.csv"
FIRST_SEED = 2**31  # Beyond those that a run uses.


def plain_returns(name, act, episodes):
    """`act(observation, step)` in Gymnasium's usual loop."""
    env, returns = gymnasium.make(name), np.zeros(episodes)
    for episode in range(episodes):
        (observation, _), step, over = env.reset(seed=FIRST_SEED + episode), 0, False
        while not over:
            observation, reward, ended, cut, _ = env.step(act(observation, step))
            returns[episode], step, over = returns[episode] + reward, step + 1, ended or cut
    return returns


def on_host(name, rule, budget, seed, episodes=200, first_episodes=None, **options):
    result, seconds = timed(cpi_jax.from_gymnasium(name, **options), rule, budget, seed)
    space, keys = gymnasium.make(name).action_space, _keys()
    space.seed(0)
    first = (lambda x, _: rule(x)) if rule else (lambda x, _: space.sample())
    before = plain_returns(name, first, first_episodes or episodes)
    after = plain_returns(name, lambda x, t: result.policy.act(next(keys), x, step=t), episodes)
    return summary(result, seconds, before, after)


def _keys():
    for block in range(2**20):
        yield from np.asarray(jax.random.split(jax.random.PRNGKey(block), 2**16))


def pendulum(seed, episodes=10_000):
    result, seconds = timed(cpi_jax.from_gymnax("Pendulum-v1"), rules.pendulum, 1e7, seed)
    env, settings = gymnax.make("Pendulum-v1")

    def episode(act, key):
        def advance(now, step):
            own, world = jax.random.split(jax.random.fold_in(key, step))
            action = act(own, now[0], step=step).reshape(1)
            observation, state, reward, *_ = env.step_env(world, now[1], action, settings)
            return (observation, state), reward

        return jax.lax.scan(advance, env.reset(key, settings), np.arange(200))[1].sum()

    keys = jax.random.split(jax.random.key(15), episodes)
    acts = (lambda key, x, step: rules.pendulum(x)), result.policy.act
    returns = (np.float64(jax.jit(jax.vmap(functools.partial(episode, a)))(keys)) for a in acts)
    return summary(result, seconds, *returns)


def linear_quadratic(seed):
    rule, best = map(regulator.controller, (regulator.DETUNED, regulator.riccati_gains()))
    result, seconds = timed(regulator.regulator(), rule, 1e7, seed)
    acts = (lambda key, x: rule(x)), result.policy.act, (lambda key, x: best(x))
    before, after, optimum = (-regulator.simulated_costs(act) for act in acts)
    return summary(result, seconds, before, after) | {"optimum": optimum.mean()}


def timed(problem, rule, budget, seed):
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # They are counted.
        result = cpi_jax.solve(problem, init=rule, budget=budget, seed=seed)
    return result, time.perf_counter() - began


def summary(result, seconds, before, after):
    return {
        "steps": result.simulator_steps,
        "first": before.mean(),
        "returned": after.mean(),
        "error": after.std() / len(after) ** 0.5,
        "optimum": np.nan,
        "bound": result.certificate.gain_at_least,
        "floored": result.certificate.evidence == "floored",
        "warnings": len(result.warnings),
        "seconds": round(seconds),
    }


TASKS = {
    "cartpole": functools.partial(on_host, "CartPole-v1", None, 1e6),
    "acrobot": functools.partial(on_host, "Acrobot-v1", None, 1e6),
    "lander": functools.partial(on_host, "LunarLander-v3", rules.lander, 3e6, first_episodes=4000),
    "newsvendor": functools.partial(
        on_host, "or_gymnasium:Newsvendor-v0", rules.newsvendor, 1e6, episodes=2000
    ),
    "pendulum": pendulum,
    "regulator": linear_quadratic,
}

if __name__ == "__main__":
    for name in sys.argv[1:2] or TASKS:
        for seed in map(int, sys.argv[2:] or range(5)):
            record(RESULTS, {"task": name, "seed": seed}, functools.partial(TASKS[name], seed))
