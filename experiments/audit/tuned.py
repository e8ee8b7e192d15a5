"""Runs that tune a rule for two noisy steps. An odd seed begins at the best values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax._src.policies.plans import members_of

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


def one_run(family, seed, delta):
    """Whether it is false, and claims a gain."""
    rule = (poor, best)[seed % 2]
    options = {
        "tune": {"aim": (0.0, 1.0)},
        "budget": 6e3,
        "seed": seed + 1000 * sum(map(ord, family)),
    }
    result = cpi_jax.solve(problem(), cpi_jax.CPI(delta=delta), init=rule, **options)
    ((_, member),) = members_of(result.policy)
    gain = 2 * (chance(np.asarray(rule(0, **member.values or {}))) - chance(np.asarray(rule(0))))
    return not result.certificate.gain_at_least <= gain + 1e-6, result.certificate.updates > 0
