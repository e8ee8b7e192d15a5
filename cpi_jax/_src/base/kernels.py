"""What makes a CPU fast. None of it changes a result.

Left alone, XLA dispatches every operation of a loop body on its own, and fuses arithmetic into the
gathers that use it, where it runs without SIMD. A table's rollouts are three times as fast with
the whole loop as one kernel and each gather kept apart. That takes an undocumented attribute, so
it is asked only of the releases of JAX that are known to honour it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from cpi_jax._src.base.freeze import shapes_of
from cpi_jax._src.base.pytree import lookup, size_of

T = TypeVar("T")

HAS_KERNELS = jax.__version_info__ < (0, 13)
LARGEST_UNSPLIT = 2**18  # Bytes. By default, XLA splits work on larger arrays among cores.

# Both are part of the key of JAX's tracing caches.
splitting_is_off: Any = jax.make_user_context(False)
_in_kernel: Any = jax.make_user_context(False)


def devices() -> list[Any]:
    """Those to work on. `jax.default_device` may name one, or a platform."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def in_turn(function: Callable[[], T]) -> T:
    """`function()`. Under `vmap` on a CPU, each member of the batch has its turn.

    A core gains nothing from a wider batch, and in lockstep every loop waits for its slowest run.
    """
    return _called(*_closed(function), jax.jit) if on_cpu() else function()


def as_one_kernel(function: Callable[[], T]) -> T:
    """`function()`, which may hold no scatter, sort, matrix product or collective."""
    if HAS_KERNELS and on_cpu():
        with _in_kernel(True):
            traced, shapes = _closed(function)
        if splitting_is_off.value or _compiles_by_default(traced):
            return _called(traced, shapes, _as_kernel)
    return function()


def on_host(fill: Callable[..., None], like: Any, *given: jax.Array) -> Any:
    """An array shaped `like`, which `fill(array, *given)` writes in Python. It must not raise.

    On a CPU the host can use XLA's own buffers, which makes a call twenty times as cheap.
    """
    if on_cpu():
        in_place = buffer_callback(
            lambda _, *buffers: fill(*map(np.asarray, buffers)), like, has_side_effect=True
        )
        return in_place(*given)

    def filled(*given: Any) -> np.ndarray:
        fill(array := np.empty(like.shape, like.dtype), *map(np.asarray, given))
        return array

    return io_callback(filled, like, *given)


def gather(array: Any, index: jax.Array) -> jax.Array:
    """`lookup` in a vector. Within `as_one_kernel`, it is fused with nothing."""
    if not _in_kernel.value or len(array) == 1:  # From one entry, XLA would not use the index.
        return lookup(array, index)
    return _tagged(_gather(array, jnp.asarray(index).astype(jnp.uint32)))


def running_sum(values: jax.Array) -> jax.Array:
    """Within `as_one_kernel` a plain loop beats `cumsum`, which is made for parallel hardware."""
    if not _in_kernel.value:
        return jnp.cumsum(values, dtype=values.dtype)
    return jax.lax.scan(lambda total, value: (total + value,) * 2, 0 * values[0], values)[1]


def _closed(function: Callable[[], Any]) -> tuple[Any, Any]:
    return jax.make_jaxpr(function, return_shape=True)()


def _program(traced: Any) -> Callable[[Any], Any]:
    """A function of all that `traced` closes over."""
    return lambda operands: jax.core.eval_jaxpr(traced.jaxpr, operands)


def _called(traced: Any, shapes: Any, wrap: Callable[[Any], Any]) -> Any:
    results = jax.custom_batching.sequential_vmap(wrap(_program(traced)))(traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _as_kernel(program: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # XLA aborts if a kernel leaves an operand unused. So all of them are returned too, and barriers
    # hide which are constants and which results are needed.
    hidden = jax.lax.optimization_barrier

    def kernel(operands: Any) -> Any:
        return hidden((program(operands), operands))

    return lambda operands: hidden(_tagged(jax.jit(kernel)(hidden(operands))))[0]


def _compiles_by_default(traced: Any) -> bool:
    """A kernel cannot hold work that XLA splits, and a user's own `jit` must never fail on ours."""
    operands = shapes_of(traced.consts)
    if max(map(size_of, [*operands, *traced.out_avals])) > LARGEST_UNSPLIT:
        return False
    try:
        trial = jax.jit(_as_kernel(_program(traced))).lower(operands)
        trial.compile({"xla_backend_optimization_level": 0})  # type: ignore[dict-item]
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True


@jax.jit
def _gather(array: jax.Array, index: jax.Array) -> jax.Array:
    """XLA clamps every index. An unsigned one has only one end to check."""
    axes = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    return jax.lax.gather(array, index[..., None], axes, (1,), mode="promise_in_bounds")


def _tagged(results: Any) -> Any:
    """Mark the call that gave `results`."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
