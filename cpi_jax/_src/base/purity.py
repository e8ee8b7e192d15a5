"""Notices randomness that does not come from a JAX key. Tracing would freeze it at one draw."""

import contextlib
import os
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from cpi_jax._src.base.reach import GENERATORS, within_reach


@contextlib.contextmanager
def watching_generators(function: Any) -> Iterator[set[str]]:
    """Afterwards the set names each generator that moved: global, or within `function`'s reach."""
    found = (thing for thing, _ in within_reach(function))
    kinds = (*GENERATORS, np.random.SeedSequence)
    generators = [g for g in found if isinstance(g, kinds) and type(g) is not random.SystemRandom]
    moved = set[str]()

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
