"""How the host compiles the pure core."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cpi_jax._src.base.errors import check_count
from cpi_jax._src.sampling.lanes import lane_mesh, on_devices

CPU_OPTIONS: dict[str, Any] = {
    # A round nests loops five deep. This pass then takes long, and finds nothing that matters.
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
    # YNNPACK sums over a short last axis, such as that of the actions, several times as slowly.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Where the older code generator is still there, it takes half the time.
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Those of our options that this version of XLA knows. Each affects only speed."""

    def known(name: str) -> bool:
        try:
            jax.jit(lambda: ()).lower().compile({name: CPU_OPTIONS[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    names = filter(known, CPU_OPTIONS) if jax.default_backend() == "cpu" else ()
    return {name: CPU_OPTIONS[name] for name in names}


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `jit`, with its rollouts shared among all CPU devices.

    One accelerator is used alone: its sums have no fixed order, so that copies of a run on
    several could drift apart.
    """
    if jax.default_backend() != "cpu":
        return jax.jit(function)
    return jax.jit(on_devices(function, jax.local_devices()), compiler_options=compiler_options())


def placed(tree: Any) -> Any:
    """`tree` where `compiled` functions want it, so that no call copies it or compiles anew."""
    devices = jax.local_devices()
    if jax.default_backend() != "cpu" or len(devices) == 1:
        return jax.device_put(tree)
    return jax.device_put(tree, NamedSharding(lane_mesh(devices), PartitionSpec()))


def key_of(seed: Any) -> jax.Array:
    """The key for a seed, with all of its 64 bits whatever JAX's mode."""
    return jax.random.wrap_key_data(words_of(seed), impl="threefry2x32")


def words_of(seed: Any) -> Any:
    return np.array(divmod(check_count("seed", seed, 0, 2**64 - 1), 2**32), np.uint32)
