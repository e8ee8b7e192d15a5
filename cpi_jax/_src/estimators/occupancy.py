"""Estimates of d_{π,μ}, the discounted distribution of future states."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from cpi_jax._src.base.count import LARGEST
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import freeze
from cpi_jax._src.base.pytree import Pytree, Scalar, f32, i32, is_traced, take
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import BLOCK, States, occupancy_error, sample_states
from cpi_jax._src.estimators.estimate import Estimate, check_delta, check_samples, checked
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.world.mdp import MDP, State
from cpi_jax._src.world.problem import Problem
from cpi_jax._src.world.table import TabularMDP


class StateSample(Pytree):
    """Independent states from d_{π,μ}. An episode that has ended stays in its last state.

    Attributes:
        states: a pytree whose leaves have one row for each sample.
        ended: whether each sample's episode had ended.
        error: a bound on the total variation between the sampler and d_{π,μ}.
    """

    states: State
    ended: jax.Array
    error: jax.Array

    def expectation(
        self, features: Callable[[State], Any], bounds: tuple[Any, Any], *, delta: float = 0.05
    ) -> Estimate:
        """E features(s), for features that always lie within `bounds`, a pair (low, high)."""
        values, delta = f32(self._each("features", features)), check_delta(delta)
        low, high = f32(bounds[0]), f32(bounds[1])
        inside = ((values >= low) & (values <= high)).all()
        if not is_traced(inside) and not inside:
            raise InputError(f"A feature is NaN or outside the bounds {bounds}.")
        samples = jnp.moveaxis(values, 0, -1)
        evidence = Evidence.empty(low, high, values.shape[1:])
        lower, upper = evidence.add(samples, samples, jnp.array(True)).bounds(delta / 2)
        bias = (high - low) * self.error
        return Estimate(
            values.mean(0), jnp.maximum(lower - bias, low), jnp.minimum(upper + bias, high)
        )

    def histogram(
        self, feature: Callable[[State], Any], edges: Any, *, delta: float = 0.05
    ) -> Estimate:
        """The probability that a scalar feature falls in each bin between `edges`."""
        counts, _ = np.histogram(self._each("feature", feature), np.asarray(edges))
        return _proportions(counts, len(self.ended), check_delta(delta), self.error)

    def _each(self, name: str, function: Callable[[State], Any]) -> Any:
        return jax.vmap(freeze(name, function, take(self.states, 0)))(self.states)


def states(
    problem: MDP, policy: PolicyLike, key: jax.Array, *, samples: int = 10_000
) -> StateSample:
    """A batch of states from d_{π,μ}. A new number of samples recompiles.

    Args:
        problem: a `Problem` or a table, with a discount and no horizon.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        samples: how many states.

    Returns:
        The states, along the first axis of each array.
    """
    problem = as_problem(problem, policy)
    if problem.on_host:
        raise InputError("An environment's states cannot be copied, so they cannot be sampled.")
    policy, samples = as_policy(problem, policy), check_samples(samples)
    problem.require_discounting("The occupancy")
    problem.require_samplable()
    return checked(_states(problem, policy, key, samples))


def occupancy(
    table: TabularMDP,
    policy: PolicyLike,
    key: jax.Array,
    *,
    samples: int = 100_000,
    delta: float = 0.05,
) -> Estimate:
    """d_{π,μ}(s) for each state of a table, with Clopper-Pearson intervals. Runs on the host.

    Args:
        table: one with a discount below 1.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        samples: how many states.
        delta: the probability that each interval misses.

    Returns:
        `[states]`, with intervals.
    """
    if not isinstance(table, TabularMDP):
        raise InputError("`occupancy` needs a table. For a simulator, use `estimate.states`.")
    policy, samples, delta = as_policy(table, policy), check_samples(samples), check_delta(delta)
    table.require_discounting("The occupancy")
    table.require_samplable()
    counts = checked(_count_states(table, policy, key, samples))
    return _proportions(np.asarray(counts), samples, delta, occupancy_error(table))


def visited_restarts(
    problem: Problem, policy: PolicyLike, key: jax.Array, *, samples: int = 10_000
) -> Problem:
    """The same problem, restarting from states that `policy` visits from the start distribution.

    The states are drawn now, from d_{π,D} until `samples` are not terminal, and never change.

    Args:
        problem: a `Problem` with a discount.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        key: one JAX key.
        samples: how many states to keep.

    Returns:
        A `Problem` whose `restart` picks one of them uniformly.
    """
    if getattr(problem, "on_host", False):
        raise InputError("An environment's states cannot be copied. Give it a `restart` instead.")
    if not isinstance(problem, Problem):
        raise InputError("For a table, use `with_distributions(restart=...)` instead.")
    if problem.scenarios is not None:
        raise InputError("Visited states belong to no scenario. Write a `restart` that takes one.")
    from_start = as_problem(problem, policy).for_learning().with_restart("start")
    policy, samples = as_policy(from_start, policy), check_samples(samples)
    problem.require_samplable()
    visited = checked(_states(from_start, policy, key, samples, True)).states
    visited = from_start._own(visited)

    def restart(key: jax.Array) -> State:
        return take(visited, jax.random.randint(key, (), 0, samples))

    return problem._replace(restart=restart, start=problem.start or problem.restart)


@functools.partial(jax.jit, static_argnames=("samples", "alive_only"))
def _states(
    problem: MDP, policy: Policy, key: jax.Array, samples: int, alive_only: bool = False
) -> tuple[StateSample, Meter]:
    def draw(meter: Meter) -> tuple[States, Meter]:
        return sample_states(problem, policy, meter, i32(BLOCK))

    def add_block(carry: tuple[Any, jax.Array, Meter]) -> tuple[Any, jax.Array, Meter]:
        kept, count, meter = carry
        block, meter = draw(meter)
        wanted = block.valid & ~(block.ended & alive_only)
        place = jnp.where(wanted, count + jnp.cumsum(wanted) - 1, samples)
        kept = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), kept, block[:2])
        return kept, count + i32(wanted.sum()), meter

    meter = Meter.of(key, LARGEST)
    like = jax.eval_shape(draw, meter)[0][:2]
    empty = jax.tree.map(lambda leaf: jnp.zeros((samples, *leaf.shape[1:]), leaf.dtype), like)
    kept, _, meter = jax.lax.while_loop(
        lambda carry: (carry[1] < samples) & (carry[2].faults == 0),
        add_block,
        (empty, i32(0), meter),
    )
    error = jnp.where(meter.faults == 0, occupancy_error(problem), jnp.nan)
    return StateSample(kept[0], kept[1], error), meter


@jax.jit
def _count_states(
    table: TabularMDP, policy: Policy, key: jax.Array, samples: Any
) -> tuple[jax.Array, Meter]:
    def add_block(carry: tuple[jax.Array, jax.Array, Meter]) -> tuple[jax.Array, jax.Array, Meter]:
        counts, missing, meter = carry
        block, meter = sample_states(table, policy, meter, missing)
        return counts.at[block.state].add(i32(block.valid)), missing - i32(block.valid.sum()), meter

    start = jnp.zeros(table.num_states, jnp.int32), i32(samples), Meter.of(key, LARGEST)
    counts, _, meter = jax.lax.while_loop(
        lambda carry: (carry[1] > 0) & (carry[2].faults == 0), add_block, start
    )
    return counts, meter


def _proportions(counts: np.ndarray, total: int, delta: float, error: Scalar) -> Estimate:
    low = np.nan_to_num(scipy.stats.beta.ppf(delta / 2, counts, total - counts + 1), nan=0)
    high = np.nan_to_num(scipy.stats.beta.isf(delta / 2, counts + 1, total - counts), nan=1)
    return Estimate(counts / total, np.maximum(low - error, 0), np.minimum(high + error, 1))
