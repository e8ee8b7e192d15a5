"""How the host compiles the pure core."""

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cpi_jax._src.base.control import Kernel
from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.base.kernels import devices, on_cpu, splitting_is_off
from cpi_jax._src.base.machine import PATIENCE
from cpi_jax._src.base.memory import require_memory
from cpi_jax._src.base.noise import key_of
from cpi_jax._src.base.pytree import is_key, parts_of
from cpi_jax._src.base.staging import Piece, staged
from cpi_jax._src.engine.lanes import lane_mesh, on_devices
from cpi_jax._src.world.host.environment import Environment

# In the whole process. A CPU executable holds up to 1,500 memory mappings, and XLA crashes at
# Linux's limit of 65,530.
MOST_KEPT = 32
LARGE = 1024  # Entries of an array.
BRIEF = 3e6  # A run of fewer steps takes less time than compiling it well does.
PASSES, NEW_EMITTERS = "xla_disable_hlo_passes", "xla_cpu_use_fusion_emitters"
CPU_OPTIONS: dict[str, Any] = {
    # The first pass takes long in nested loops, and finds nothing that matters. The second would
    # split kernels among cores, each of which already has a device's work to do.
    PASSES: "while-loop-invariant-code-motion,cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,  # The same, for matrix products.
    # YNNPACK sums over a short last axis, such as that of the actions, several times as slowly.
    # Only its matrix products are faster.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT",
    # Where the older code generator is still there, it takes half the time, but slows networks.
    NEW_EMITTERS: False,
}
BRIEF_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 4}

_compilers = ThreadPoolExecutor(thread_name_prefix="cpi-jax compiler")


class Prepared(NamedTuple):
    executable: Future[Any]
    results: Any  # Their shapes.


class Program:
    """A function under `jit`, with our options for the compiler.

    If `in_pieces`, its calls to the host are made from Python, between compiled pieces.
    """

    def __init__(
        self, function: Callable[..., Any], *, brief: bool = False, in_pieces: bool = False
    ) -> None:
        self._function, self._brief, self._in_pieces = function, brief, in_pieces

    def __call__(self, *arguments: Any) -> Any:
        try:
            executable = self.prepare(*arguments).executable.result()
        except jax.errors.JaxRuntimeError:  # Our options are for speed, and XLA may not keep them.
            return jax.jit(self._function)(*arguments)
        return executable(*arguments)

    def prepare(self, *arguments: Any) -> Prepared:
        """Trace now, and compile in the background. The arguments may be shapes."""
        leaves, structure = jax.tree.flatten(arguments)
        settings = jax.enable_x64.value, jax.default_device.value
        kept = _kept(self, structure, tuple(map(_type_of, leaves)), *settings)
        if not kept:
            kept.append((self._staged if self._in_pieces else self._compile)(arguments))
        return kept[0]

    def _staged(self, arguments: tuple[Any, ...]) -> Prepared:
        def compiling(piece: Piece, shapes: list[Any]) -> Piece:
            executable = Program(piece, brief=self._brief)._compile(tuple(shapes)).executable
            return lambda *given: executable.result()(*given)

        traced, results = jax.make_jaxpr(lambda *x: self._function(*x), return_shape=True)(
            *arguments
        )
        run = staged(traced, compiling)
        structure = jax.tree.structure(results)
        ready = Future[Any]()
        ready.set_result(lambda *given: jax.tree.unflatten(structure, run(*jax.tree.leaves(given))))
        return Prepared(ready, results)

    def _compile(self, arguments: tuple[Any, ...]) -> Prepared:
        @functools.wraps(self._function)
        def once(*arguments: Any) -> Any:  # JAX keeps an executable for as long as its function.
            return self._function(*arguments)

        options = _known_options(self._brief) if on_cpu() else {}
        with splitting_is_off(PASSES in options):
            lowered = jax.jit(once).lower(*arguments)
        if NEW_EMITTERS in options and not self._brief and "dot_general" in lowered.as_text():
            options = options | {NEW_EMITTERS: True}
        return Prepared(_compilers.submit(_fitting, lowered, options), lowered.out_info)


@functools.lru_cache(MOST_KEPT)
def _kept(program: Program, *signature: Any) -> list[Prepared]:
    """The place for one executable, empty at first."""
    return []


class Compiler:
    """The `Host` of `solve`, `certify` and `evaluate`: use it under `driven_by`.

    One accelerator is used alone: its sums have no fixed order, so that copies of a run on
    several could drift apart. So is one device if the host is called, which each would do anew.

    Args:
        constants: a tree whose large arrays many kernels take. They are copied only once.
        steps: about how many the work will take.
    """

    def __init__(self, constants: Any, steps: float) -> None:
        self._brief = steps < BRIEF
        self._alone = self._brief or calls_host(constants) or not on_cpu()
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

        return _program(kernel, self._brief, shared, self._in_pieces), jax.tree.map(put, arguments)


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
def _program(kernel: Kernel, brief: bool, shared: bool, in_pieces: bool) -> Program:
    @functools.wraps(kernel.function)
    def function(*arguments: Any) -> Any:
        used = devices()[: None if shared and not calls_host(arguments) else 1]
        return on_devices(kernel.function, used)(*arguments)

    return Program(function, brief=brief, in_pieces=in_pieces)


def _fitting(lowered: Any, options: dict[str, Any]) -> Any:
    executable = lowered.compile(options)
    if sizes := executable.memory_analysis():
        size = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        require_memory(size, "This", "Make states, observations or networks smaller.")
    return executable


def _type_of(leaf: Any) -> tuple[Any, ...]:
    found = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return found.shape, found.dtype


def _known_options(brief: bool) -> dict[str, Any]:
    optimising = not jax.config.values.get("jax_disable_most_optimizations")
    options = CPU_OPTIONS | (BRIEF_OPTIONS if brief and optimising else {})
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
