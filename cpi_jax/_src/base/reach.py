"""What a piece of the user's Python can reach: its random generators, and its memory."""

import collections
import contextlib
import functools
import gc
import inspect
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

GENERATORS = random.Random, np.random.Generator, np.random.RandomState
LIBRARIES = {"cpi_jax", "flax", "gymnasium", "jax", "jaxlib", "numpy", "pandas", "scipy", "torch"}
LIBRARIES |= sys.stdlib_module_names - {"__main__"}
MOST_SEARCHED, LARGEST_KEPT, LONGEST_COMPARED = 20_000, 10**6, 1000
CONTAINERS = dict, list, set, collections.deque, bytearray, np.ndarray
TRANSPARENT = (
    *(*CONTAINERS, tuple, type, property, staticmethod, classmethod, functools.partial),
    *(types.CellType, types.FunctionType, types.MethodType, types.ModuleType),
    types.SimpleNamespace,
)
MISSING = object()


def within_reach(
    root: Any, is_closed: Callable[[Any], bool] = lambda thing: False
) -> Iterator[tuple[Any, frozenset[str]]]:
    """Through closures, defaults, attributes and the globals that code names, nearest first.

    With each thing come the names that the nearest code uses.
    """
    queue, seen = collections.deque([(root, frozenset[str]())]), set[int]()
    while queue and len(seen) < MOST_SEARCHED:
        thing, names = queue.popleft()
        if (id(thing) in seen and not inspect.ismodule(thing)) or is_closed(thing):
            continue
        seen.add(id(thing))
        parts: list[Any]
        if inspect.isfunction(thing):
            names = frozenset(() if _is_library(thing.__module__) else _names(thing.__code__))
            own = thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
            parts = [*own, *map(thing.__globals__.get, sorted(names))]
        elif inspect.ismodule(thing):
            used = frozenset() if _is_library(thing.__name__) else names & vars(thing).keys()
            parts = [*map(vars(thing).get, sorted(used))]
        elif inspect.isclass(thing):
            parts = [] if _is_library(thing.__module__) else [*vars(thing).values(), *thing.__mro__]
        elif inspect.isframe(thing) or isinstance(thing, GENERATORS):
            parts = []
        else:
            parts = [_attributes_of(thing), *gc.get_referents(thing)]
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


class Snapshot:
    """The variables, attributes and containers that a rule can reach, as they are now."""

    def __init__(self, rule: Any) -> None:
        self._attributes: list[tuple[Any, str, Any]] = []
        self._contents: list[tuple[Any, Any]] = []
        self._namespaces: set[int] = set()
        for thing, names in within_reach(rule, _is_not_memory):
            holder, names = _variables_of(thing, names)
            self._attributes += [(holder, name, _read(holder, name)) for name in names]
            self._namespaces.add(id(_attributes_of(thing)))
            if isinstance(thing, CONTAINERS) and getattr(thing, "size", 0) <= LARGEST_KEPT:
                old = dict(thing) if isinstance(thing, dict) else thing.copy()
                self._contents.append((thing, old))

    def restore(self, keeping_logs: bool = False) -> bool:
        """Put back all that has changed, and say if anything had. A log has only been added to."""
        changed = False
        for holder, name, value in self._attributes:
            if _read(holder, name) is not value:
                changed = True
                if value is MISSING:
                    delattr(holder, name)
                else:
                    setattr(holder, name, value)
        for container, old in self._contents:
            is_log = keeping_logs and isinstance(container, dict | list | set)
            may_grow = is_log and id(container) not in self._namespaces
            grown = not isinstance(container, np.ndarray) and len(container) > len(old)
            if grown and may_grow and len(old) > LONGEST_COMPARED:
                continue
            if (grown and not may_grow) or not _still_holds(container, old):
                changed = True
                _refill(container, old)
        return changed


class _Globals:
    pass


def is_environment(thing: Any) -> bool:
    return "gymnasium" in sys.modules and isinstance(thing, sys.modules["gymnasium"].Env)


def _is_not_memory(thing: Any) -> bool:
    """The inner workings of a library's objects are not ours to put back."""
    foreign = _is_library(type(thing).__module__) and not isinstance(thing, TRANSPARENT)
    return foreign or is_environment(thing)


def _variables_of(thing: Any, names: frozenset[str]) -> tuple[Any, Any]:
    """An object with `thing`'s variables as attributes, and the names of those."""
    if inspect.isfunction(thing):
        holder = _Globals()
        holder.__dict__ = thing.__globals__
        return holder, [name for name in names if not name.startswith("__")]
    if inspect.ismodule(thing):
        return thing, () if _is_library(thing.__name__) else names & vars(thing).keys()
    if inspect.isclass(thing):
        return thing, () if _is_library(thing.__module__) else vars(thing).keys() - {"__dict__"}
    if isinstance(thing, types.CellType):
        return thing, ["cell_contents"]
    members = (each for kind in type(thing).__mro__ for each in vars(kind).values())
    slots = (each.__name__ for each in members if inspect.ismemberdescriptor(each))
    return thing, () if isinstance(thing, TRANSPARENT) else list(slots)


def _read(holder: Any, name: str) -> Any:
    if inspect.isclass(holder):
        return vars(holder).get(name, MISSING)
    try:
        return getattr(holder, name, MISSING)
    except ValueError:  # An empty cell.
        return MISSING


def _attributes_of(thing: Any) -> dict[str, Any] | None:
    return vars(thing) if type(thing).__dictoffset__ and not inspect.isclass(thing) else None


def _still_holds(container: Any, old: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == old.tobytes()
    if isinstance(container, dict):
        return all(container.get(key, MISSING) is value for key, value in old.items())
    if isinstance(container, set):
        return container >= old
    return len(container) >= len(old) and all(map(operator.is_, container, old))


def _refill(container: Any, old: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = old
    else:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(old)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in LIBRARIES
