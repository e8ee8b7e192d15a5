"""Runs that learn from an archive, whose states are luckier than real episodes are."""

import functools

import jax
import numpy as np

import cpi_jax

LENGTH, HOLDS, SURE = 8, 0.9, 0.44  # The lock is worth 0.9⁸ = 0.43, a little less than leaving.


@functools.cache
def lock():
    """Action 1 turns a tumbler, which may slip. At the first, action 0 leaves with a sure prize."""

    def step(key, state, action):
        turns = (action == 1) & jax.random.bernoulli(key, HOLDS)
        opens, leaves = turns & (state == LENGTH - 1), (action == 0) & (state == 0)
        return (state + 1) % LENGTH, opens + SURE * leaves, ~turns | opens

    terms = {"num_actions": 4, "horizon": LENGTH, "reward_range": (0, 1), "return_range": (0, 1)}
    return cpi_jax.Problem(step=step, restart=lambda key: 0, **terms)


def value(rows):
    return SURE * rows[0, 0] + np.prod(HOLDS * rows[:, 1])


def one_run(family, seed, delta):
    """Whether it is false, and claims a gain. An odd seed begins at the optimum."""
    first = np.tile([[0.25] * 4, [1.0, 0, 0, 0]][seed % 2], (LENGTH, 1))
    terms = {"init": first, "budget": 2e5, "seed": seed + 1000 * sum(map(ord, family))}
    result = cpi_jax.solve(lock(), cpi_jax.CPI(delta=delta), **terms)
    rows = np.array([result.policy.probabilities(n, step=n) for n in range(LENGTH)], float)
    gain = value(rows) - value(first)
    return not result.certificate.gain_at_least <= gain + 1e-6, result.certificate.updates > 0
