"""How the host compiles and calls the kernels of the pure core."""

import functools
import os
import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cpi_jax._src.base.compiling import Program, Use
from cpi_jax._src.base.control import Kernel
from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.base.kernels import devices, on_cpu
from cpi_jax._src.base.machine import PATIENCE
from cpi_jax._src.base.noise import key_of
from cpi_jax._src.base.pytree import is_key, parts_of
from cpi_jax._src.engine.lanes import lane_mesh, on_devices
from cpi_jax._src.world.host.environment import Environment

LARGE = 1024  # Entries of an array.
WORTH_SHARING = 3e6  # Steps. Fewer take less time than tracing them for several devices does.


class Compiler:
    """The `Host` of `solve`, `certify` and `evaluate`: use it under `driven_by`.

    One accelerator is used alone: its sums have no fixed order, so that copies of a run on
    several could drift apart. So is one device if the host is called, which each would do anew.

    Args:
        constants: a tree whose large arrays many kernels take. They are copied only once.
        steps: about how many the work will take, or 0 for a few episodes.
    """

    def __init__(self, constants: Any, steps: float) -> None:
        self._steps = steps
        self._alone = steps < WORTH_SHARING or calls_host(constants) or not on_cpu()
        self._in_pieces = any(isinstance(part, Environment) for part in parts_of(constants))
        self._large = {id(x): x for x in jax.tree.leaves(constants) if np.size(x) > LARGE}
        self._copies: dict[tuple[int, bool], Any] = {}

    def call(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        program, placed = self._placing(kernel, arguments)
        return jax.device_get(program(*placed))

    def prepare(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        program, placed = self._placing(kernel, arguments)
        shapes, key = program.prepare(*placed).results, key_of(0)
        return jax.tree.map(lambda x: key if is_key(x) else np.zeros(x.shape, x.dtype), shapes)

    def _placing(self, kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[Program, Any]:
        shared = kernel.parallel and not self._alone and _can_share()

        def put(leaf: Any) -> Any:
            if isinstance(leaf, jax.Array):
                return jax.device_get(leaf)
            if id(leaf) in self._large:
                if (id(leaf), shared) not in self._copies:
                    everywhere = NamedSharding(lane_mesh(devices()), PartitionSpec())
                    self._copies[id(leaf), shared] = jax.device_put(
                        leaf, everywhere if shared else None
                    )
                return self._copies[id(leaf), shared]
            # A weak type would be converted anew at each use.
            return np.float32(leaf) if type(leaf) is float and not jax.enable_x64.value else leaf

        use = Use.BRIEF if self._steps >= kernel.brief_from else Use.ONCE
        use = Use.LONG if self._steps >= kernel.long_from else use
        return _program(kernel, use, shared, self._in_pieces), jax.tree.map(put, arguments)


def _can_share() -> bool:
    patient = PATIENCE.partition("=")[0] in os.getenv("XLA_FLAGS", "")
    if len(devices()) > 1 and not patient:
        warnings.warn(
            "Only one CPU device is used, since XLA aborts the process if one waits a minute for "
            f"another. To use all, set XLA_FLAGS={PATIENCE} before JAX starts.",
            stacklevel=1,
        )
    return len(devices()) > 1 and patient


@functools.cache
def _program(kernel: Kernel, use: Use, shared: bool, in_pieces: bool) -> Program:
    @functools.wraps(kernel.function)
    def function(*arguments: Any) -> Any:
        used = devices()[: None if shared and not calls_host(arguments) else 1]
        return on_devices(kernel.function, used)(*arguments)

    return Program(function, use, in_pieces)
