"""A block of one policy's returns. Two policies are paired by giving them the same `Draw`.

A discounted return with a range may be sampled over a random horizon. Draw T = G₁ + G₂ − 1, with
each G geometric on 1, 2, … at the rate 1 − γ, so that P(T = k) = k(1 − γ)²γᵏ⁻¹. Take the plain mean
of the rewards over T steps, over 1 − γ. Step t then has the expected weight γᵗ, so the sample is
unbiased, and it lies within the range of rewards over 1 − γ. It is a fifth as long as a cut one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.noise import MAX_TIME, Noise, hashed, split, uniform
from cpi_jax._src.base.pytree import f32, i32, lookup, select
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.world.mdp import MDP, magnitude

# Each G's distribution function is within 2⁻²³ of the true one, and the steps' weights vary with T
# by 2·Σ 1/t ≤ 32 in all. This is the bias that could follow, as a share of the range.
LENGTH_ERROR = 2.0**-17


class Source(NamedTuple):
    """Where episodes begin, and under an average which of their steps count."""

    start_share: Any
    warm_up: Any = None
    window: Any = None


class Draw(NamedTuple):
    """Which episodes to run.

    Attributes:
        key, number: together they decide every random number. Use each pair for one block only.
        count, allowance: so many, or the first of them that fit in these steps if none ends early.
        length: the steps of each, unless their horizons are random, which is `averaged`.
        replayed: an environment's are checked by replays, as any that a claim rests on must be.
    """

    source: Source
    key: jax.Array
    number: Any
    count: Any
    allowance: Any
    length: Any
    averaged: Any
    replayed: Any = np.True_


class Returns(NamedTuple):
    """The mean of `lower` is at most the true return, and that of `upper` at least.

    Attributes:
        value, lower, upper, valid: `[block]`.
        ended: how many episodes ended by themselves.
        steps, reserved: the steps that they took, and the most that any policy could have.
        faults: `Fault` flags.
    """

    value: jax.Array
    lower: jax.Array
    upper: jax.Array
    valid: jax.Array
    ended: jax.Array
    steps: jax.Array
    reserved: jax.Array
    faults: jax.Array


def sample_returns(problem: MDP, policy: Policy, draw: Draw, block: int, lanes: int) -> Returns:
    problem = problem._replace(**draw.source._asdict())
    length_key, key = split(jax.random.fold_in(hashed(draw.key), draw.number))
    place = jnp.arange(block)
    lengths = jnp.full(block, draw.length, jnp.int32)
    averaged = draw.averaged if problem.is_as_in_the_paper else False
    if problem.is_as_in_the_paper:
        lengths = jnp.where(
            averaged, random_horizons(problem, Noise.of(length_key, place)), lengths
        )
    # Lengths are capped so that this sum passes the allowance before it could wrap.
    allowance = jnp.minimum(draw.allowance, 2**30)
    paid = jnp.cumsum(lengths, dtype=jnp.int32) <= allowance
    count = jnp.minimum(draw.count, i32(jnp.argmin(jnp.append(paid, False))))

    def launch(noise: Noise, index: jax.Array) -> Launch:
        own = lookup(lengths, jnp.minimum(index, block - 1))
        return Launch(jax.vmap(problem.draw_restart)(noise), own)

    episodes, meter = roll_out(
        problem,
        policy,
        launch,
        Meter.of(key, 0),
        count,
        block,
        undiscounted=averaged,
        lanes=lanes,
        allowance=allowance,
        longest=draw.length * draw.replayed,
    )
    found = episodes.total[:, 0], episodes.lower[:, 0], episodes.upper[:, 0]
    if problem.is_as_in_the_paper:
        mean, slack = found[0] / ((1 - f32(problem.discount)) * f32(lengths)), _slack(problem)
        found = select(averaged, (mean, mean - slack, mean + slack), found)
    valid = (place < count) & episodes.whole
    ended, reserved = (i32(each.sum(where=valid)) for each in (episodes.ended[:, 0], lengths))
    return Returns(*found, valid, ended, meter.spent.clipped(), reserved, meter.faults)


def random_horizons(problem: MDP, noise: Noise) -> jax.Array:
    """T, from two of each episode's words. At the largest discount it stays below `MAX_TIME`."""
    rate = jnp.log(f32(problem.discount))
    extra = (jnp.floor(jnp.log(uniform(word)) / rate) for word in (noise.action, noise.world))
    return i32(jnp.clip(1 + sum(extra), 1, MAX_TIME))


def averaged_range(problem: MDP) -> tuple[Any, Any]:
    """Where a sample with a random horizon lies."""
    (low, high), slack = map(f32, problem.reward_limits()), 2 * _slack(problem)
    return low / (1 - f32(problem.discount)) - slack, high / (1 - f32(problem.discount)) + slack


def _slack(problem: MDP) -> Any:
    """A bound on the bias of a sample with a random horizon, from rounding and the samplers."""
    (low, high), steps = map(f32, problem.reward_limits()), 1 / (1 - f32(problem.discount))
    rounding = problem.sampling_error(2 * steps) * magnitude(low, high)
    return (rounding + LENGTH_ERROR * xp.maximum(high - low, 0)) * steps
