"""Checks every run of a spec, and sorts the runs into groups that share a compiled program."""

import contextlib
import dataclasses
import hashlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cpi_jax._src.app.runs.exact import Exact
from cpi_jax._src.app.runs.identity import Digest, options_of
from cpi_jax._src.app.sweeps import program
from cpi_jax._src.app.sweeps.sources import Sources
from cpi_jax._src.app.sweeps.spec import RunSpec, Spec, SpecLike, read_spec
from cpi_jax._src.base.errors import InputError, check_count, warn_of_no_effect
from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.base.kernels import devices, on_cpu
from cpi_jax._src.base.memory import memory_of_a_device
from cpi_jax._src.base.noise import key_of
from cpi_jax._src.base.purity import is_users
from cpi_jax._src.base.pytree import size_of
from cpi_jax._src.methods.driver import Inputs
from cpi_jax._src.policies.coerce import is_plain_table
from cpi_jax._src.world.table import require_table

MEMORY_SHARE = 0.5
WIDEST = 2048
COPIES = 8  # Of a run's inputs and state, which its loops hold at once.
TABLE_BYTES = 8 * 2**20  # Rollouts, where the policy is a table.
TRAINING_BYTES = 64 * 2**20  # Activations and trajectories, where networks are trained.


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a group's runs have in common, on any hardware. An exact method has no shape.

    Attributes:
        working_bytes: the estimated memory of a run at work.
        width: the user's choice, if any.
    """

    runs: int
    working_bytes: int
    width: int | None

    def places(self) -> int:
        """The runs at work on each device here. A core is fastest on one, and a GPU on many."""
        share = -(-self.runs // len(devices()))
        fitting = max(_spare_memory() // self.working_bytes, 1)
        return self.width or (1 if on_cpu() else min(WIDEST, share, fitting))

    def memory(self) -> int:
        return len(devices()) * self.places() * self.working_bytes


class Group(NamedTuple):
    runs: list[RunSpec]
    shape: Shape | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """What a sweep would take on this machine. `str(plan)` lists it by compilation.

    Attributes:
        compilations: the programs that train. Reports on simulators compile a small one each.
        memory_bytes: an estimate for the largest program's arrays, over all devices.
    """

    runs: int
    compilations: int
    memory_bytes: int
    _lines: tuple[str, ...] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        total = f"{self.runs:,} runs, {self.compilations:,} compilations"
        return "\n".join([*self._lines, f"In all: {total}, {_size(self.memory_bytes)} of memory."])


def plan_sweep(spec: SpecLike, *, width: int | None = None) -> SweepPlan:
    """A dry run of `sweep`: check everything, and train and write nothing.

    Args:
        spec, width: as for `sweep`.

    Returns:
        The runs, compilations and memory that it would take here.
    """
    checked = read_spec(spec)
    groups, _ = plan(checked, Sources(checked.folder, checked.objects), width)
    shapes = [group.shape for group in groups if group.shape]
    return SweepPlan(
        runs=len(checked.runs),
        compilations=len(shapes),
        memory_bytes=max((shape.memory() for shape in shapes), default=0),
        _lines=tuple(map(_describe, groups)),
    )


def plan(spec: Spec, sources: Sources, width: int | None) -> tuple[list[Group], dict[str, Digest]]:
    """The groups, and a digest of each task and of each method that holds a user's code."""
    width = width if width is None else check_count("width", width, 1, 2**20)
    members: dict[Any, list[RunSpec]] = {}
    sizes: dict[Any, tuple[int, int | None]] = {}
    digests: dict[str, Digest] = {}
    for _, seeds in itertools.groupby(spec.runs, lambda run: (run.task, run.budget, run.method)):
        runs = list(seeds)
        try:
            if str(runs[0].task) not in digests:
                digests[str(runs[0].task)] = sources.digest(runs[0].task)
            if code := "".join(_code_in(runs[0].method.algorithm)).encode():
                digests[str(runs[0].method.identity)] = {"hash": hashlib.sha256(code).hexdigest()}
            signature, inputs = _checked(runs[0], sources)
            if inputs is not None and signature not in sizes:
                sizes[signature] = _working_bytes(inputs), _width(inputs, width)
        except InputError as error:
            raise InputError(f"{runs[0].method.label} on {runs[0].task.model}: {error}") from error
        members.setdefault(signature, []).extend(runs)
    if width is not None and not sizes:
        warn_of_no_effect("width", "exact solves are not run under vmap")
    groups = [
        Group(runs, Shape(len(runs), *sizes[signature]) if signature in sizes else None)
        for signature, runs in members.items()
    ]
    return groups, digests


def _code_in(option: Any) -> Iterator[str]:
    """The source of a user's functions among the options, and the numbers that they name."""
    if inspect.isfunction(option) and is_users(option):
        with contextlib.suppress(OSError):  # It was typed at a prompt.
            yield inspect.getsource(option)
        outer = inspect.getclosurevars(option)
        named = {**outer.globals, **outer.nonlocals}
        yield from (f"{k}={named[k]}" for k in sorted(named) if isinstance(named[k], int | float))
    elif dataclasses.is_dataclass(option):
        for field in options_of(option):
            yield from _code_in(getattr(option, field.name))


def _checked(run: RunSpec, sources: Sources) -> tuple[Any, Inputs | None]:
    """What decides the run's compiled program, and its inputs."""
    if isinstance(run.method.algorithm, Exact):
        require_table(sources.problem(run.task)[0], "The exact method")
        return None, None
    inputs = sources.inputs(run)
    leaves, structure = jax.tree.flatten(inputs)
    return (structure, tuple((np.shape(x), np.asarray(x).dtype.kind) for x in leaves)), inputs


def _width(inputs: Inputs, asked: int | None) -> int | None:
    if not calls_host(inputs):
        return asked
    if asked not in (None, 1):
        raise InputError("width is for runs under vmap, and code on the host takes one at a time.")
    return 1


def _working_bytes(inputs: Inputs) -> int:
    """A rough figure: a batch that turns out too large is halved."""
    held = jax.eval_shape(lambda inputs: (inputs, program.begin(inputs, key_of(0))), inputs)
    scratch = TABLE_BYTES if is_plain_table(inputs.problem) else TRAINING_BYTES
    return COPIES * size_of(held) + scratch


def _spare_memory() -> int:
    sharing = len(devices()) if on_cpu() else 1
    return int(MEMORY_SHARE * memory_of_a_device() / sharing)


def _describe(group: Group) -> str:
    labels = dict.fromkeys(run.method.label for run in group.runs)
    first, *others = dict.fromkeys(run.task.model for run in group.runs)
    line = f"{', '.join(labels)} on {first}" + f" and {len(others):,} more" * bool(others)
    line += f": {len(group.runs):,} runs"
    if group.shape is None:
        return f"{line}, on the host"
    together = group.shape.places() * len(devices())
    return f"{line}, {together:,} at a time, in about {_size(group.shape.memory())}"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
