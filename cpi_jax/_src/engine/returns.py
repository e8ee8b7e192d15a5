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
from cpi_jax._src.base.scenarios import Cases
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.world.faults import Fault
from cpi_jax._src.world.mdp import MDP, State, magnitude

# Each G's distribution function is within 2⁻²³ of the true one, and the steps' weights vary with T
# by 2·Σ 1/t ≤ 32 in all. This is the bias that could follow, as a share of the range.
LENGTH_ERROR = 2.0**-17


class Source(NamedTuple):
    """Where episodes begin, on which scenarios, and under an average which of their steps count."""

    start_share: Any
    warm_up: Any = None
    window: Any = None
    cases: Cases | None = None

    @property
    def repeats(self) -> Any:
        """The episodes of one sample."""
        return 1 if self.cases is None else xp.maximum(self.cases.repeats, 1)


class Draw(NamedTuple):
    """Which samples to run. One is an episode, or the mean of a scenario's repeats.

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
        metrics, parts: `[metrics, block]`, and each requirement's `[2, block]`; or None.
    """

    value: jax.Array
    lower: jax.Array
    upper: jax.Array
    valid: jax.Array
    ended: jax.Array
    steps: jax.Array
    reserved: jax.Array
    faults: jax.Array
    metrics: jax.Array | None
    parts: jax.Array | None


def sample_returns(problem: MDP, policy: Policy, draw: Draw, block: int, lanes: int) -> Returns:
    (share, warm_up, window, cases), repeats = draw.source, draw.source.repeats
    problem = problem._replace(start_share=share, warm_up=warm_up, window=window)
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
    count = jnp.minimum(draw.count, i32(jnp.argmin(jnp.append(paid, False))) // repeats) * repeats

    def start(noise: Noise, index: jax.Array) -> State:
        if cases is None:
            return problem.draw_restart(noise)
        order = problem._split.order()  # type: ignore[union-attr]
        own = Cases(
            lookup(order, cases.first + jnp.minimum(index // repeats, cases.size - 1)),
            i32(1),
            cases.repeats,
        )
        return problem._replace(_cases=select(cases.repeats > 0, own, cases)).draw_restart(noise)

    def launch(noise: Noise, index: jax.Array) -> Launch:
        own = lookup(lengths, jnp.minimum(index, block - 1))
        return Launch(jax.vmap(start)(noise, index), own)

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
    metrics = None if episodes.metrics is None else episodes.metrics[:, 0].T
    if problem.is_as_in_the_paper:
        span, slack = (1 - f32(problem.discount)) * f32(lengths), _slack(problem)
        mean = found[0] / span
        found = select(averaged, (mean, mean - slack, mean + slack), found)
        metrics = metrics if metrics is None else metrics / jnp.where(averaged, span, 1)
    valid = (place < count) & episodes.whole
    ended, reserved = (i32(each.sum(where=valid)) for each in (episodes.ended[:, 0], lengths))
    parts = parts_of(problem, metrics, found[0]) if problem._requirements else None
    if parts is not None:
        is_negative = (valid & (parts[:, 1] < 0)).any()
        meter = meter.charged(0, i32(is_negative) * Fault.DENOMINATOR.value)
    returns = Returns(
        *found, valid, ended, meter.spent.clipped(), reserved, meter.faults, metrics, parts
    )
    return returns if cases is None else _by_scenario(returns, repeats)


def parts_of(problem: MDP, metrics: jax.Array | None, total: jax.Array) -> jax.Array:
    """Each requirement's, for episodes with these sums of metrics and of rewards."""
    own = (0 - total if problem.costs else total)[None]
    totals = own if metrics is None else jnp.concatenate([metrics, own])
    return jnp.stack([each.parts(totals) for each in problem._requirements])


def _by_scenario(found: Returns, repeats: jax.Array) -> Returns:
    place = jnp.arange(len(found.valid))

    def pooled(rows: jax.Array) -> jax.Array:
        sums = jnp.zeros_like(rows).at[..., place // repeats].add(jnp.where(found.valid, rows, 0))
        return sums / repeats

    means = {name: getattr(found, name) for name in ("value", "lower", "upper", "metrics", "parts")}
    valid = place < found.valid.sum() // repeats
    return found._replace(**jax.tree.map(pooled, means), valid=valid, ended=found.ended / repeats)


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
