"""Monte Carlo estimates with confidence intervals.

Each interval holds with probability 1 − δ, with no assumption beyond the return range, and allows
for cut rollouts. On a problem without a range, it is floored. Memory does not grow
with the number of samples, and on a CPU a new number does not recompile. All of these work under
`jit` and `vmap`; there a fault gives NaN, not an error. Costs count as negative rewards.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.count import LARGEST
from cpi_jax._src.base.errors import InputError, check_choice, check_count, check_number
from cpi_jax._src.base.pytree import Pytree, Scalar, f32, i32, is_traced, select
from cpi_jax._src.engine.horizons import horizon_for
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.returns import Source
from cpi_jax._src.engine.samples import (
    BLOCK,
    States,
    block_for,
    occupancy_error,
    probabilities_at,
    sample_action_values,
    sample_states,
)
from cpi_jax._src.gate.tally import Tally, gather, until
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.stats.floored import FEWEST_SAMPLES, PILOT
from cpi_jax._src.world.faults import Fault, raise_for_faults
from cpi_jax._src.world.mdp import MDP, State
from cpi_jax._src.world.table import TabularMDP

Block = tuple[Any, jax.Array, Meter]  # The evidence with a block more, and its valid places.


class Estimate(Pytree):
    """A value, and an interval that holds the truth. Arrays have one interval for each entry."""

    value: Any
    low: Any
    high: Any

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.value[index], self.low[index], self.high[index])


def returns(
    problem: MDP,
    policy: PolicyLike,
    key: jax.Array,
    *,
    rollouts: int = 10_000,
    distribution: str = "start",
    horizon: int | None = None,
    delta: float = 0.05,
) -> Estimate:
    """J from the `"start"` or `"restart"` distribution. `horizon` replaces the problem's own.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        rollouts: how many episodes.
        distribution: "start" or "restart".
        horizon: in place of the problem's own.
        delta: the probability that each interval misses.

    Returns:
        A scalar, with its interval.
    """
    return _of_returns(problem, [policy], key, rollouts, distribution, horizon, delta)[0]


def gain(
    problem: MDP,
    policy: PolicyLike,
    key: jax.Array,
    *,
    baseline: PolicyLike,
    rollouts: int = 10_000,
    distribution: str = "start",
    horizon: int | None = None,
    delta: float = 0.05,
) -> Estimate:
    """J(policy) − J(baseline), from pairs of rollouts on the same random numbers.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        policy, baseline: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        rollouts: how many pairs.
        distribution: "start" or "restart".
        horizon: in place of the problem's own.
        delta: the probability that each interval misses.

    Returns:
        A scalar, with its interval.
    """
    return _of_returns(problem, [baseline, policy], key, rollouts, distribution, horizon, delta)[2]


def action_values(
    problem: MDP,
    policy: PolicyLike,
    state: State,
    key: jax.Array,
    *,
    rollouts: int = 10_000,
    delta: float = 0.05,
) -> Estimate:
    """Q(state, a) for each action; −∞ for one that is not allowed.

    Args:
        problem: a `Problem` or a table, with a discount and a range.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        state: one state. On a table, its position.
        key: one JAX key.
        rollouts: how many for each action.
        delta: the probability that each interval misses.

    Returns:
        `[actions]`, with intervals.
    """
    return _of_state(problem, policy, state, key, rollouts, delta, centred=False)


def advantages(
    problem: MDP,
    policy: PolicyLike,
    state: State,
    key: jax.Array,
    *,
    rollouts: int = 10_000,
    delta: float = 0.05,
) -> Estimate:
    """A(state, a) = Q(state, a) − V(state) for each action; −∞ for one that is not allowed.

    Args:
        problem: a `Problem` or a table, with a discount and a range.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        state: one state. On a table, its position.
        key: one JAX key.
        rollouts: how many for each action.
        delta: the probability that each interval misses.

    Returns:
        `[actions]`, with intervals.
    """
    return _of_state(problem, policy, state, key, rollouts, delta, centred=True)


def policy_advantage(
    problem: MDP,
    policy: PolicyLike,
    other: PolicyLike,
    key: jax.Array,
    *,
    samples: int = 10_000,
    delta: float = 0.05,
) -> Estimate:
    """𝔸 = E A_π(s, a), for s from d_{π,μ} and a from `other`, in units of the return.

    Args:
        problem: a `Problem` or a table, with a discount and a range.
        policy, other: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        samples: how many states.
        delta: the probability that each interval misses.

    Returns:
        A scalar, with its interval.
    """
    problem = as_problem(problem)
    policy, other = as_policy(problem, policy), as_policy(problem, other)
    _require_action_values(problem)
    sizes = check_samples(samples), check_delta(delta)
    return checked(_policy_advantage(problem, policy, other, key, *sizes))


def check_samples(samples: Any) -> Any:
    return samples if is_traced(samples) else check_count("The number of samples", samples)


def check_delta(delta: Any) -> Any:
    return delta if is_traced(delta) else check_number("delta", delta, 0, 1, "()")


def checked(outcome: tuple[Any, Meter]) -> Any:
    """The result, unless sampling met a fault."""
    result, meter = outcome
    if not is_traced(meter.faults):
        raise_for_faults(meter.faults)
    return result


def gather_fixed(
    world: World, policies: list[Policy], source: Source, meter: Meter, count: Any, delta: Scalar
) -> tuple[Tally, Meter]:
    """Each policy's return and a pair's gain, from `count` episodes or all that can be paid for."""
    levels = xp.full((2, 2 * len(policies) - 1), delta / 2, xp.float32)
    planned = 0 if world.thrifty else xp.maximum(2.5 * f32(count), 2500)
    empty = Tally.empty(world, len(policies), levels)
    tally, meter = gather(world, policies, source, empty, meter, until(world, count), planned)
    return tally, meter.charged(0, i32(tally.broken) * Fault.ACTION.value)


def world_for(problem: MDP, rollouts: Any) -> World:
    """For a fixed number of rollouts."""
    return World(problem, block_for(rollouts), lanes=1024, thrifty=False)


def check_rollouts(problem: MDP, rollouts: Any) -> Any:
    rollouts, fewest = check_samples(rollouts), PILOT + FEWEST_SAMPLES
    if not (problem.bounded or is_traced(rollouts) or rollouts >= fewest):
        raise InputError(f"Without a range, an interval needs {fewest} rollouts, not {rollouts}.")
    return rollouts


def _require_action_values(problem: MDP) -> None:
    purpose = "An estimate of advantages or action values"
    problem.require_each_action(purpose)
    problem.require_range(purpose)
    problem.require_samplable()


def _estimate_mean(
    draw: Callable[[Evidence, Meter, jax.Array], Block],
    evidence: Evidence,
    key: jax.Array,
    samples: Any,
    delta: Scalar,
    bias: Scalar = 0.0,
) -> tuple[Estimate, Meter]:
    """Call `draw(evidence, meter, count)`, which adds a block, until there are `samples`."""

    def add_block(carry: tuple[Any, jax.Array, Meter]) -> tuple[Any, jax.Array, Meter]:
        evidence, missing, meter = carry
        evidence, valid, meter = draw(evidence, meter, missing)
        return evidence, jnp.where(valid.any(), missing - i32(valid.sum()), 0), meter

    start = evidence, i32(samples), Meter.of(key, LARGEST)
    evidence, _, meter = jax.lax.while_loop(lambda carry: carry[1] > 0, add_block, start)
    low, high = evidence.bounds(delta / 2)
    low, high = jnp.maximum(low - bias, evidence.low), jnp.minimum(high + bias, evidence.high)
    return _unless_faulty(Estimate(evidence.means.mean(0), low, high), meter)


def _unless_faulty(estimate: Estimate, meter: Meter) -> tuple[Estimate, Meter]:
    return jax.tree.map(lambda part: jnp.where(meter.faults == 0, part, jnp.nan), estimate), meter


@jax.jit
def _estimate_returns(
    world: World, policies: list[Policy], key: jax.Array, samples: Any, delta: Scalar
) -> tuple[Estimate, Meter]:
    source, meter = world.by_scenario(world.source(start=False), samples), Meter.of(key, LARGEST)
    tally, meter = gather_fixed(world, policies, source, meter, samples, delta)
    return _unless_faulty(Estimate(tally.seen.mean, tally.lower, tally.upper), meter)


def _of_returns(
    problem: MDP,
    policies: list[PolicyLike],
    key: jax.Array,
    rollouts: int,
    distribution: str,
    horizon: int | None,
    delta: float,
) -> Estimate:
    problem = as_problem(problem, *policies)
    problem.close()
    problem = problem if horizon is None else problem.with_horizon(horizon)
    problem.require_samplable()
    policies = [as_policy(problem, policy) for policy in policies]
    if check_choice("distribution", distribution, ["start", "restart"]) == "start":
        problem = problem.with_restart("start")
    rollouts, delta = check_rollouts(problem, rollouts), check_delta(delta)
    return checked(_estimate_returns(world_for(problem, rollouts), policies, key, rollouts, delta))


def _of_state(
    problem: MDP,
    policy: PolicyLike,
    state: State,
    key: jax.Array,
    rollouts: int,
    delta: float,
    centred: bool,
) -> Estimate:
    problem = as_problem(problem)
    policy = as_policy(problem, policy)
    _require_action_values(problem)
    if isinstance(problem, TabularMDP) and not is_traced(state):
        state = check_count("The state's position", state, 0, problem.num_states - 1)
    like = problem.example_state()
    try:
        state = jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype).reshape(a.shape), like, state)
    except (TypeError, ValueError) as error:
        raise InputError(f"That is not a state of this problem: {error}") from None
    sizes = check_samples(rollouts), check_delta(delta)
    return checked(_action_values(problem, policy, state, key, *sizes, centred))


@functools.partial(jax.jit, static_argnames="centred")
def _action_values(
    problem: MDP,
    policy: Policy,
    state: State,
    key: jax.Array,
    samples: Any,
    delta: Scalar,
    centred: bool,
) -> tuple[Estimate, Meter]:
    view, width = problem.view(state), problem.return_width()
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (BLOCK, *leaf.shape)), state)

    def draw(evidence: Evidence, meter: Meter, count: jax.Array) -> Block:
        states = States(copies, jnp.zeros(BLOCK, bool), jnp.arange(BLOCK) < count)
        values, meter = sample_action_values(
            problem, policy, states, meter, i32(1), _horizon(problem, samples), merge=centred
        )
        ends = values.advantages(policy.distribution(view)) if centred else values[:2]
        return evidence.add(ends[0].T, ends[1].T, values.valid), values.valid, meter

    low, high = (-width, width) if centred else problem.return_bounds()
    evidence = Evidence.empty(low, high, view.mask.shape)
    estimate, meter = _estimate_mean(draw, evidence, key, samples, delta)
    return select(view.mask, estimate, Estimate(*[f32(-jnp.inf)] * 3)), meter


@jax.jit
def _policy_advantage(
    problem: MDP, policy: Policy, other: Policy, key: jax.Array, samples: Any, delta: Scalar
) -> tuple[Estimate, Meter]:
    def draw(evidence: Evidence, meter: Meter, count: jax.Array) -> Block:
        states, meter = sample_states(problem, policy, meter, count)
        horizon = _horizon(problem, samples)
        values, meter = sample_action_values(problem, policy, states, meter, i32(1), horizon)
        (old, new), meter = probabilities_at(problem, [policy, other], states, meter)
        return evidence.add(*values.contrast(new - old), values.valid), values.valid, meter

    width = problem.return_width()
    bias = 2 * width * occupancy_error(problem)
    return _estimate_mean(draw, Evidence.empty(-width, width), key, samples, delta, bias)


def _horizon(problem: MDP, samples: Any) -> jax.Array:
    """Long enough that the tail is a small part of even the narrowest possible interval."""
    return horizon_for(problem, jnp.clip(0.1 / f32(samples), 1e-7, 1e-4))
