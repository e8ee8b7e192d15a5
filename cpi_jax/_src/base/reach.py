"""What a piece of the user's Python can reach, and the random generators among that."""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

GENERATORS = random.Random, np.random.Generator, np.random.RandomState
LIBRARIES = {"cpi_jax", "flax", "gymnasium", "jax", "jaxlib", "numpy", "pandas", "scipy", "torch"}
LIBRARIES |= sys.stdlib_module_names - {"__main__"}
MOST_SEARCHED = 20_000
CONTAINERS = dict, list, set, collections.deque, bytearray, np.ndarray
TRANSPARENT = (
    *(*CONTAINERS, tuple, type, property, staticmethod, classmethod, functools.partial),
    *(types.CellType, types.FunctionType, types.MethodType, types.ModuleType),
    types.SimpleNamespace,
)


def within_reach(
    root: Any, is_closed: Callable[[Any], bool] = lambda thing: False, *, own_code: bool = False
) -> Iterator[tuple[Any, frozenset[str]]]:
    """Through closures, defaults, attributes and the globals that code names, nearest first.

    With each thing come the names that the nearest code uses. With `own_code`, the globals and
    classes of every installed package are left out, and otherwise only those of `LIBRARIES`.
    """
    is_foreign = is_installed if own_code else is_library
    queue, seen = collections.deque([(root, frozenset[str]())]), set[int]()
    while queue and len(seen) < MOST_SEARCHED:
        thing, names = queue.popleft()
        if (id(thing) in seen and not inspect.ismodule(thing)) or is_closed(thing):
            continue
        seen.add(id(thing))
        parts: list[Any]
        if inspect.isfunction(thing):
            names = frozenset(() if is_foreign(thing.__module__) else names_in(thing.__code__))
            own = thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
            used = names and names_in(thing.__code__, "LOAD_GLOBAL", "LOAD_NAME")
            parts = [*own, *map(thing.__globals__.get, sorted(used))]
        elif inspect.ismodule(thing):
            used = frozenset() if is_foreign(thing.__name__) else names & vars(thing).keys()
            parts = [*map(vars(thing).get, sorted(used))]
        elif inspect.isclass(thing):
            parts = [] if is_foreign(thing.__module__) else [*vars(thing).values(), *thing.__mro__]
        elif inspect.isframe(thing) or isinstance(thing, GENERATORS):
            parts = []
        else:
            parts = [attributes_of(thing), *gc.get_referents(thing)]
        yield thing, names
        names = names - used if inspect.ismodule(thing) else names
        holders = (x for x in parts if gc.is_tracked(x) or isinstance(x, (*CONTAINERS, tuple)))
        queue.extend((part, names) for part in holders)


class Generators:
    """The global random generators, and those that are within the reach of `root`."""

    def __init__(self, root: Any = None) -> None:
        found = (thing for thing, _ in within_reach(root) if isinstance(thing, GENERATORS))
        self.own = [each for each in found if not isinstance(each, random.SystemRandom)]
        torch = sys.modules.get("torch")
        self.shared: list[Any] = [np.random, random, *([torch.default_generator] if torch else [])]

    def __iter__(self) -> Iterator[Any]:
        return iter([*self.shared, *self.own])

    def seed(self, seed: int) -> None:
        """Each gets a stream of its own, which is not that of a generator made from `seed`."""
        for place, generator in enumerate(self, 1):
            seed_generator(generator, (seed * 0x9E3779B1 + place * 0x85EBCA6B) % 2**32)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards they are all as they were."""
        states = [(generator, state_of(generator)) for generator in self]
        try:
            yield
        finally:
            for generator, state in states:
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = state
                else:
                    (getattr(generator, "setstate", None) or generator.set_state)(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def is_environment(thing: Any) -> bool:
    return "gymnasium" in sys.modules and isinstance(thing, sys.modules["gymnasium"].Env)


def is_library(module: Any) -> bool:
    """Whether it is one of those that are known to keep nothing of a user's."""
    return str(module).partition(".")[0] in LIBRARIES


def is_installed(module: Any) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return is_library(module) or "site-packages" in file or "dist-packages" in file


def attributes_of(thing: Any) -> dict[str, Any] | None:
    return vars(thing) if type(thing).__dictoffset__ and not inspect.isclass(thing) else None


@functools.lru_cache(2**12)
def names_in(code: types.CodeType, *operations: str) -> frozenset[str]:
    """Of globals and attributes, in it and its inner functions: all, or these operations'."""
    own: Any = code.co_names
    if operations:
        own = (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    inner = (names_in(each, *operations) for each in code.co_consts if inspect.iscode(each))
    return frozenset(own).union(*inner)
