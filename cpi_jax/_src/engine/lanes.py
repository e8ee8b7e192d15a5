"""Runs many independent jobs of unequal length, a cache-sized chunk at a time, on every device.

Jobs at work sit in lanes: a pytree in which axis 1 of every leaf is the lane, with a boolean leaf
`running` of shape [1, lanes]. A job depends on its index alone, so results do not depend on the
chunk size or on the number of devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from cpi_jax._src.base.kernels import as_one_kernel, running_sum
from cpi_jax._src.base.pytree import flatten, i32, lookup, select

Lanes = Any
F = TypeVar("F", bound=Callable[..., Any])

AXIS = "cpi_jax_lanes"


class Jobs(NamedTuple):
    """How to run jobs.

    Attributes:
        begin: `indices -> lanes`.
        work: `(lanes, n) -> lanes`, going on until at most n are running. It must leave a lane
            that is not running as it is.
        finish: `lanes -> results`, a pytree with the lane on axis 0.
        simple: all three can be part of `as_one_kernel`.
    """

    begin: Callable[[jax.Array], Lanes]
    work: Callable[[Lanes, jax.Array], Lanes]
    finish: Callable[[Lanes], Any]
    simple: bool = False


def lane_mesh(devices: list[Any]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def on_devices(function: F, devices: list[Any]) -> F:
    """`function`, with its rollouts shared among `devices`.

    Every device runs the whole function, and holds all of its arguments and results. They part
    only inside `run_jobs` and `sum_in_shares`, which find the mesh axis while tracing.
    """
    if len(devices) == 1:
        return function
    mesh, whole = lane_mesh(devices), PartitionSpec()
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def sum_in_shares(part: Callable[[Any, Any], jax.Array]) -> jax.Array:
    """The sum of `part(device, devices)` over the devices that share this run."""
    if not _is_shared():
        return part(0, 1)
    return jax.lax.psum(part(jax.lax.axis_index(AXIS), jax.lax.axis_size(AXIS)), AXIS)


def run_jobs(jobs: Jobs, count: jax.Array, size: int, chunk: int) -> Any:
    """The results of jobs 0 to `count` − 1, padded with zeros to `size` rows."""
    if not _is_shared():
        return _run_in_chunks(jobs, count, size, chunk)

    own, devices = jax.lax.axis_index(AXIS), jax.lax.axis_size(AXIS)
    dealt = jobs._replace(begin=lambda turn: jobs.begin(own + devices * turn))
    share = (count - own + devices - 1) // devices
    results = _run_in_chunks(dealt, share, -(-size // devices), chunk)
    return jax.tree.map(
        lambda leaf: jax.lax.all_gather(leaf, AXIS, axis=1).reshape(-1, *leaf.shape[1:])[:size],
        results,
    )


def _is_shared() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def _run_in_chunks(jobs: Jobs, count: jax.Array, size: int, chunk: int) -> Any:
    """Whenever half of the lanes have finished, give them the next jobs.

    Each time, all lanes are appended to a log: a copy is far cheaper than a scatter.
    """
    if chunk >= size and not jobs.simple:  # As on a GPU. There is nothing to refill.
        index = jnp.arange(size, dtype=jnp.int32)
        lanes = jobs.begin(index)
        lanes = jobs.work(lanes._replace(running=lanes.running & (index < count)), i32(0))
        results = jobs.finish(lanes)
        return select(index < count, results, jax.tree.map(jnp.zeros_like, results))

    chunk = min(chunk, size)
    most_refills = 1 + -(-(size - chunk) // (chunk - chunk // 2))

    def refill_and_work(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        log, lanes, index, refills, taken = carry
        free = ~lanes.running[0]
        turn = taken + running_sum(i32(free)) - 1
        index = jnp.where(free, jnp.where(turn < count, turn, size), index)
        fresh = jobs.begin(index)
        lanes = select(free[None], fresh._replace(running=fresh.running & (index < size)), lanes)
        taken = turn[-1] + 1
        lanes = jobs.work(lanes, jnp.where(taken < count, chunk // 2, 0))
        entry = jnp.where(lanes.running[0], size, index), jobs.finish(lanes)
        log = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, refills, 0), log, entry
        )
        return log, lanes, index, refills + 1, taken

    def work_through() -> Any:
        index = jnp.zeros(chunk, jnp.int32)
        idle = jax.tree.map(jnp.zeros_like, jax.eval_shape(jobs.begin, index))
        blank = jax.tree.map(
            lambda leaf: jnp.zeros((most_refills + 1, *leaf.shape), leaf.dtype),
            jax.eval_shape(jobs.finish, idle),
        )
        log = jnp.full((most_refills + 1, chunk), size, jnp.int32), blank
        start = log, idle, index, i32(0), i32(0)
        return jax.lax.while_loop(lambda carry: carry[-1] < count, refill_and_work, start)[0]

    finished, rows = flatten(as_one_kernel(work_through) if jobs.simple else work_through())
    places = jnp.arange(len(finished), dtype=jnp.int32)  # The last is still blank.
    place = jnp.full(size, places[-1]).at[finished].set(places, mode="drop")
    return jax.tree.map(lambda leaf: lookup(leaf, place), rows)
