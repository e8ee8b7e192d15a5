"""A sweep's own measurements of each accepted policy. No run or claim rests on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32, i32, select
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.horizons import horizon_for
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.exact.analysis import DENSE_SIZE, analyse
from cpi_jax._src.exact.gains import ROUNDING, values_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import tabulate
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

EPISODES, HOST_EPISODES, TAIL = 128, 8, 1e-3  # From each distribution.


class Point(NamedTuple):
    """A policy's returns, and its gain in J_μ over the one before, give or take `gain_error`."""

    start_return: jax.Array
    restart_return: jax.Array
    gain: jax.Array
    gain_error: jax.Array
    steps: Any = 0


def measure(problem: MDP, policy: Policy, key: jax.Array, before: Any) -> tuple[Point, Any]:
    """The point for `policy`, and what to pass as `before` for the next. The first gets None."""
    if isinstance(problem, TabularMDP) and problem.num_states <= DENSE_SIZE:
        exactly = _discounted if problem.criterion.end is None else _backwards
        found = exactly(problem, policy, before)
    else:
        found = _by_rollouts(problem, policy, key, before)
    return jax.tree.map(f32, found)


def _discounted(table: TabularMDP, policy: Policy, before: Any) -> tuple[Point, Any]:
    rows = tabulate(table, policy)
    found = analyse(table, rows)
    now = rows, jnp.where(table.mask, found.advantages, 0)
    old_rows, old_advantages = now if before is None else before
    # Lemma 6.1 resolves a small gain far better than the difference of two returns does.
    shift = found.live_occupancy[:, None] / (1 - table.discount) * (rows - old_rows)
    gain = (shift * old_advantages).sum()
    error = ROUNDING * abs(found.values).max() * (1 + abs(shift).sum())
    return Point(found.start_return, found.restart_return, gain, error), now


def _backwards(table: TabularMDP, policy: Policy, before: Any) -> tuple[Point, Any]:
    """Over a horizon, or over the window of an average."""
    values = values_of(table, policy)
    start, restart = ((each * values).sum() for each in (table.start, table.restart_distribution()))
    error = ROUNDING * abs(values).max() * table.criterion.end**0.5
    return Point(start, restart, restart - (restart if before is None else before), error), restart


def _by_rollouts(problem: MDP, policy: Policy, key: jax.Array, before: Any) -> tuple[Point, Any]:
    """Every policy of a run meets the same random numbers, so that gains are paired."""
    each = HOST_EPISODES if problem.on_host else EPISODES

    def launch(noise: Noise, index: jax.Array) -> Launch:
        draws = jax.vmap(problem.draw_start)(noise), jax.vmap(problem.draw_restart)(noise)
        steps = problem.criterion.end or horizon_for(problem, TAIL)
        return Launch(select(index < each, *draws), i32(steps))

    count, meter = 2 * each, Meter.of(key, 0)
    episodes, meter = roll_out(problem, policy, launch, meter, i32(count), count)
    starts, restarts = episodes.total.reshape(2, each)
    gains = restarts - (restarts if before is None else before)
    error = 2 * gains.std(ddof=1) / each**0.5
    return Point(
        starts.mean(), restarts.mean(), gains.mean(), error, meter.spent.rounded()
    ), restarts
