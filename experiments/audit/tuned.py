"""Runs that tune a rule for two noisy steps. An odd seed begins at the best values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax

BEST = np.array([0.3, 0.7], np.float32)


def chance(action, xp=np):
    return 0.8 - 0.6 * xp.abs(action - BEST).mean()


@functools.cache
def problem():
    return cpi_jax.Problem(
        step=lambda key, x, action: (
            x,
            1.0 * jax.random.bernoulli(key, chance(action, jnp)),
            False,
        ),
        restart=lambda key: 0,
        action_range=([0, 0], [1, 1]),
        horizon=2,
        reward_range=(0, 1),
    )


def poor(observation, aim=(1.0, 0.0)):
    return jnp.asarray(aim)


def best(observation, aim=BEST):
    return aim


def one_run(family, seed, delta, budget=6e3):
    """Whether it is false, and claims a gain. With 2e5 steps, a network races the tuned rule."""
    rule = (poor, best)[seed % 2]
    terms = {"tune": {"aim": (0.0, 1.0)}, "seed": seed + 1000 * sum(map(ord, family))}
    result = cpi_jax.solve(problem(), cpi_jax.CPI(delta=delta), init=rule, budget=budget, **terms)
    keys = jax.random.split(jax.random.key(0), 2**17)
    act = jax.jit(jax.vmap(lambda key, step: result.policy.act(key, 0, step=step)))
    actions = np.float64(act(keys, np.arange(len(keys)) % 2))
    gain = 2 * (chance(actions) - chance(np.asarray(rule(0))))
    return not result.certificate.gain_at_least <= gain + 1e-6, result.certificate.updates > 0
