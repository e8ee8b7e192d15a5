"""Notices randomness that does not come from a JAX key. Tracing would freeze it at one draw."""

import collections
import contextlib
import gc
import inspect
import os
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.SeedSequence
LIBRARIES = {"cpi_jax", "jax", "jaxlib", "numpy", *sys.stdlib_module_names} - {"__main__"}
MOST_SEARCHED = 20_000


@contextlib.contextmanager
def watching_generators(function: Any) -> Iterator[set[str]]:
    """Afterwards the set names each generator that moved: global, or within `function`'s reach."""
    generators, moved = list(generators_of(function)), set[str]()

    def states() -> dict[str, bytes]:
        torch = sys.modules.get("torch")
        return {
            "torch": bytes(torch.get_rng_state().numpy()) if torch else b"",
            "np.random": pickle.dumps(np.random.get_state(legacy=False)),  # noqa: NPY002
            "random": pickle.dumps(random.getstate()),
            "a generator of its own": pickle.dumps(generators),
        }

    before = states()
    yield moved
    moved.update(name for name, state in states().items() if state != before[name])


@contextlib.contextmanager
def watching_entropy() -> Iterator[set[str]]:
    """Afterwards the set says whether the system seeded a generator, as in `default_rng()`."""
    found = set[str]()

    def notice(frame: types.FrameType, event: str, callee: Any) -> None:
        seeding = frame.f_code is random.Random.seed.__code__ and event == "call"
        if callee is os.urandom or (seeding and frame.f_locals["a"] is None):
            found.add("an unseeded generator")

    if sys.getprofile() is not None:  # A profiler cannot be put back once it is replaced.
        yield found
        return
    sys.setprofile(notice)
    try:
        yield found
    finally:
        sys.setprofile(None)


def is_users(code: Any) -> bool:
    """Whether a function, a class or an instance is from outside this package."""
    return (getattr(code, "__module__", None) or "").partition(".")[0] != "cpi_jax"


def generators_of(function: Any) -> Iterator[Any]:
    """Through closures, defaults, attributes and the globals that code names, nearest first."""
    queue, seen = collections.deque([(function, frozenset[str]())]), set[int]()
    while queue and len(seen) < MOST_SEARCHED:
        thing, names = queue.popleft()
        if id(thing) in seen and not inspect.ismodule(thing):
            continue
        seen.add(id(thing))
        if isinstance(thing, GENERATORS):
            yield from () if isinstance(thing, random.SystemRandom) else (thing,)
            continue
        if inspect.isfunction(thing):
            names = frozenset(() if _is_library(thing.__module__) else _names(thing.__code__))
            named = map(thing.__globals__.get, names)
            parts = [
                thing.__closure__,
                thing.__defaults__,
                thing.__kwdefaults__,
                vars(thing),
                *named,
            ]
        elif inspect.ismodule(thing):
            used = frozenset() if _is_library(thing.__name__) else names & vars(thing).keys()
            parts, names = list(map(vars(thing).get, used)), names - used
        elif inspect.isframe(thing) or (inspect.isclass(thing) and _is_library(thing.__module__)):
            parts = []
        else:
            parts = gc.get_referents(thing)
        queue.extend((part, names) for part in parts if gc.is_tracked(part))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES
