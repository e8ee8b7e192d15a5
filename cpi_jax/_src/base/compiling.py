"""`jax.jit`, with the options that suit our programs on a CPU, and a bound on what is kept."""

import contextlib
import enum
import functools
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from cpi_jax._src.base.kernels import on_cpu, splitting_is_off
from cpi_jax._src.base.memory import require_memory
from cpi_jax._src.base.staging import Piece, staged

# In the whole process. A CPU executable holds up to 1,500 memory mappings, and XLA crashes at
# Linux's limit of 65,530.
MOST_KEPT = 32
PASSES, NEW_EMITTERS = "xla_disable_hlo_passes", "xla_cpu_use_fusion_emitters"
CPU_OPTIONS: dict[str, Any] = {
    # The first pass takes long in nested loops, and finds nothing that matters. The second would
    # split kernels among cores, each of which already has a device's work to do.
    PASSES: "while-loop-invariant-code-motion,cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,  # The same, for matrix products.
    # Our operations take microseconds, which is less than handing one to another core does.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK's matrix products are fast. Its sums, and what it fuses with a product, are slow.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Where the older code generator is still there, it takes half the time, but slows networks.
    NEW_EMITTERS: False,
    "xla_cpu_parallel_codegen_split_count": 4,
    "xla_cpu_prefer_vector_width": 512,  # Where the processor has such vectors.
}

_compilers = ThreadPoolExecutor(thread_name_prefix="cpi-jax compiler")


class Use(enum.IntEnum):
    """How long a program will run, as the level of optimisation that pays for itself."""

    ONCE = 0
    BRIEF = 1
    LONG = 3


class Prepared(NamedTuple):
    executable: Future[Any]
    results: Any  # Their shapes.


class Program:
    """A function under `jit`, with our options for the compiler.

    If `in_pieces`, its calls to the host are made from Python, between compiled pieces.
    """

    def __init__(
        self, function: Callable[..., Any], use: Use = Use.LONG, in_pieces: bool = False
    ) -> None:
        self._function, self._use, self._in_pieces = function, use, in_pieces

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return self._function(*arguments)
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
            executable = Program(piece, self._use)._compile(tuple(shapes)).executable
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

        options = _known_options(self._use) if on_cpu() else {}
        with splitting_is_off(PASSES in options), _garbage_kept():
            lowered = jax.jit(once).lower(*arguments)
        if NEW_EMITTERS in options and self._use == Use.LONG and "dot_general" in lowered.as_text():
            options = options | {NEW_EMITTERS: True}
        return Prepared(_compilers.submit(_fitting, lowered, options), lowered.out_info)


@contextlib.contextmanager
def _garbage_kept() -> Iterator[None]:
    """Tracing makes many objects and little garbage, so the collector would search in vain."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@functools.lru_cache(MOST_KEPT)
def _kept(program: Program, *signature: Any) -> list[Prepared]:
    """The place for one executable, empty at first."""
    return []


def _fitting(lowered: Any, options: dict[str, Any]) -> Any:
    executable = lowered.compile(options)
    if sizes := executable.memory_analysis():
        size = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        require_memory(size, "This", "Make states, observations or networks smaller.")
    return executable


def _type_of(leaf: Any) -> tuple[Any, ...]:
    found = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return found.shape, found.dtype


def _known_options(use: Use) -> dict[str, Any]:
    optimising = not jax.config.values.get("jax_disable_most_optimizations")
    options = CPU_OPTIONS | ({"xla_backend_optimization_level": use.value} if optimising else {})
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
