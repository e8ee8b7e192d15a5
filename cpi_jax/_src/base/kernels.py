"""Control over how XLA's CPU back end cuts a program into kernels.

Left alone, it dispatches every operation of a loop body on its own, and fuses arithmetic into the
gathers that use it, where it runs without SIMD. A table's rollouts are three times as fast with
the whole loop as one kernel and each gather kept apart.

XLA can emit only some operations this way, and only under the options in `runs/compiled.py`. So
these hints do nothing unless that module turns them on. They never change a result.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun

from cpi_jax._src.base.pytree import lookup

T = TypeVar("T")

hinting: Any = jax.make_user_context(False)  # Part of the key of JAX's tracing caches.


def as_one_kernel(function: Callable[[], T]) -> T:
    """`function()`, which may hold no scatter, sort, matrix product or collective."""
    if not hinting.value:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    # XLA aborts if it simplifies away a kernel's last use of an operand. So all are returned too,
    # through barriers that keep JAX from pruning them.
    def kernel(operands: list[Any]) -> Any:
        results = jaxpr_as_fun(traced.replace(consts=operands))()
        return jax.lax.optimization_barrier((results, operands))

    results, _ = jax.lax.optimization_barrier(_tagged(jax.jit(kernel)(traced.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def gather(array: Any, index: jax.Array) -> jax.Array:
    """`lookup` in a vector, fused with nothing."""
    if not hinting.value or len(array) == 1:  # From one entry, XLA would not use the index.
        return lookup(array, index)
    return _tagged(_gather(array, jnp.asarray(index).astype(jnp.uint32)))


@jax.jit
def _gather(array: jax.Array, index: jax.Array) -> jax.Array:
    """XLA clamps every index. An unsigned one has only one end to check."""
    axes = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    return jax.lax.gather(array, index[..., None], axes, (1,), mode="promise_in_bounds")


def _tagged(results: Any) -> Any:
    """Mark the call that gave `results`."""
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
