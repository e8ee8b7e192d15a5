"""Each hour, hold −1, 0 or 1 of an asset, seeing its last three moves. A day is a scenario."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

import cpi_jax

HOURS, SEEN = 24, 3


def days(count, momentum, seed):
    """`[count, SEEN + HOURS]` moves, each of which keeps that share of the one before."""
    noise = np.random.default_rng(seed).normal(size=count * (SEEN + HOURS))
    return scipy.signal.lfilter([1], [1, -momentum], noise).reshape(count, -1)


def optimum(momentum):
    """Follow the last move."""
    return HOURS * momentum * (2 / np.pi / (1 - momentum**2)) ** 0.5


def step(key, moves, action):
    return jnp.roll(moves, -1), (action - 1) * moves[SEEN], False


def problem(history):
    return cpi_jax.Problem(
        step=step,
        restart=lambda key, day: day,
        observe=lambda moves: moves[:SEEN],
        scenarios=history,
        num_actions=3,
        horizon=HOURS,
    )


def stay_out(seen):
    return 1


def mean_profit(policy, history):
    windows = np.lib.stride_tricks.sliding_window_view(np.float32(history), SEEN + 1, axis=1)

    def hour(window, step):
        return policy.probabilities(window[:SEEN], step=step) @ jnp.arange(-1, 2) * window[SEEN]

    profits = jax.jit(jax.vmap(jax.vmap(hour), (0, None)))(windows, jnp.arange(HOURS))
    return float(profits.sum(1).mean())
