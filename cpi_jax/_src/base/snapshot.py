"""A rule's memory: the variables, attributes and containers that it can change."""

import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.reach import (
    CONTAINERS,
    TRANSPARENT,
    attributes_of,
    is_environment,
    is_installed,
    is_library,
    names_in,
    within_reach,
)

LARGEST_KEPT, LONGEST_COMPARED = 10**6, 1000
MISSING = object()


class Snapshot:
    """All of that as it is now, apart from what can be reached only through `sparing`."""

    def __init__(self, rule: Any, sparing: Sequence[Any] = ()) -> None:
        self._attributes: list[tuple[Any, str, Any]] = []
        self._contents: list[tuple[Any, Any]] = []
        self._namespaces: set[int] = set()
        spared = set(map(id, sparing))
        reach = within_reach(rule, lambda x: id(x) in spared or is_not_memory(x), own_code=True)
        for thing, names in reach:
            holder, names = _variables_of(thing, names)
            self._attributes += [(holder, name, _read(holder, name)) for name in names]
            self._namespaces.add(id(attributes_of(thing)))
            if isinstance(thing, CONTAINERS) and getattr(thing, "size", 0) <= LARGEST_KEPT:
                old = dict(thing) if isinstance(thing, dict) else thing.copy()
                self._contents.append((thing, old))

    def restore(self, keeping_logs: bool = False) -> bool:
        """Put back all that has changed, and say if anything had. A log has only been added to."""
        changes = list(self._changes(keeping_logs))
        for undo in changes:
            undo()
        return bool(changes)

    def differs(self, keeping_logs: bool = False) -> bool:
        return any(self._changes(keeping_logs))

    @functools.cached_property
    def keys(self) -> list[tuple[Any, Any, Any]]:
        """JAX's keys, each with the dict or the object that holds it, and its name there."""
        dicts = ((x, old) for x, old in self._contents if isinstance(x, dict))
        entries = [(x, *item) for x, old in dicts for item in old.items()]
        return [entry for entry in (*self._attributes, *entries) if _is_key(entry[2])]

    def present_keys(self) -> list[Any]:
        return [x.get(n) if isinstance(x, dict) else _read(x, n) for x, n, _ in self.keys]

    def set_keys(self, keys: Sequence[Any]) -> None:
        for (holder, name, _), key in zip(self.keys, keys, strict=True):
            (operator.setitem if isinstance(holder, dict) else setattr)(holder, name, key)

    def _changes(self, keeping_logs: bool) -> Iterator[Callable[[], None]]:
        """For each, a function that undoes it."""
        for holder, name, value in self._attributes:
            if _read(holder, name) is not value:
                yield functools.partial(_write, holder, name, value)
        for container, old in self._contents:
            is_log = keeping_logs and isinstance(container, dict | list | set)
            may_grow = is_log and id(container) not in self._namespaces
            grown = not isinstance(container, np.ndarray) and len(container) > len(old)
            if grown and may_grow and len(old) > LONGEST_COMPARED:
                continue
            if (grown and not may_grow) or not _still_holds(container, old):
                yield functools.partial(_refill, container, old)


class _Globals:
    pass


def is_not_memory(thing: Any) -> bool:
    """The inner workings of a library's objects are not ours to put back."""
    foreign = is_library(type(thing).__module__) and not isinstance(thing, TRANSPARENT)
    return foreign or is_environment(thing)


def _is_key(value: Any) -> bool:
    if "jax" not in sys.modules or not isinstance(value, sys.modules["jax"].Array):
        return False
    is_raw = (value.shape, str(value.dtype)) == ((2,), "uint32")
    return is_raw or (value.shape == () and str(value.dtype).startswith("key"))


def _variables_of(thing: Any, names: frozenset[str]) -> tuple[Any, Any]:
    """An object with `thing`'s variables as attributes, and the names of those."""
    if inspect.isfunction(thing):
        holder = _Globals()
        holder.__dict__ = thing.__globals__
        return holder, names & names_in(thing.__code__, "STORE_GLOBAL")
    if inspect.ismodule(thing):
        return thing, () if is_installed(thing.__name__) else names & vars(thing).keys()
    if inspect.isclass(thing):
        return thing, () if is_installed(thing.__module__) else vars(thing).keys() - {"__dict__"}
    if isinstance(thing, types.CellType):
        return thing, ["cell_contents"]
    members = (each for kind in type(thing).__mro__ for each in vars(kind).values())
    slots = (each.__name__ for each in members if inspect.ismemberdescriptor(each))
    return thing, () if isinstance(thing, TRANSPARENT) else list(slots)


def _read(holder: Any, name: str) -> Any:
    if inspect.isclass(holder):
        return vars(holder).get(name, MISSING)
    with contextlib.suppress(ValueError):  # A cell may be empty.
        return getattr(holder, name, MISSING)
    return MISSING


def _write(holder: Any, name: str, value: Any) -> None:
    if value is not MISSING:
        setattr(holder, name, value)
    elif _read(holder, name) is not MISSING:  # Two functions may name one global.
        delattr(holder, name)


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
