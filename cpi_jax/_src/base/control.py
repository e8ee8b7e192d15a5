"""Control flow for code that has two drivers.

Under `run` a round is traced into one program. Under `solve` the same round runs in Python, on
NumPy arrays, and only its kernels are compiled. Code that uses `xp`, `loop`, `branch` and `each` is
written once for both.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")
C = TypeVar("C")


class Host(Protocol):
    """It compiles kernels, and returns their results as NumPy arrays."""

    def call(self, kernel: "Kernel", arguments: tuple[Any, ...]) -> Any: ...

    def prepare(self, kernel: "Kernel", arguments: tuple[Any, ...]) -> Any:
        """Begin to compile, and return zeros in the shape of the results."""


_host: contextvars.ContextVar[Host | None] = contextvars.ContextVar("host", default=None)


@contextlib.contextmanager
def driven_by(host: Host | None) -> Iterator[None]:
    token = _host.set(host)
    try:
        with np.errstate(all="ignore"):  # As in JAX, 0/0 is NaN and no cause for a warning.
            yield
    finally:
        _host.reset(token)


def is_host_driven() -> bool:
    return _host.get() is not None


class _Arrays:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp if _host.get() is None else np, name)


xp: Any = _Arrays()
"""NumPy where the host drives, and otherwise `jax.numpy`."""


class Kernel:
    """A pure function that is always compiled.

    Args:
        parallel: its rollouts use every CPU device.
        brief_from, long_from: in a run of so many steps, it takes longer than optimising it a
            little does, and longer than optimising it well does.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parallel: bool = False,
        brief_from: float = 1,
        long_from: float = 2e8,
    ) -> None:
        self.function, self.parallel = function, parallel
        self.brief_from, self.long_from = brief_from, long_from
        self._jitted = jax.jit(function)

    def __call__(self, *arguments: Any) -> Any:
        if (host := _host.get()) is None:
            return self._jitted(*arguments)
        with driven_by(None):
            return host.call(self, arguments)

    def prepare(self, *arguments: Any) -> Any:
        """Where the host drives: `Host.prepare`, so that other kernels are traced meanwhile."""
        host = _host.get()
        assert host is not None
        with driven_by(None):
            return host.prepare(self, arguments)


parallel_kernel = functools.partial(Kernel, parallel=True, long_from=5e6)


def loop(going: Callable[[C], Any], body: Callable[[C], C], carry: C) -> C:
    if not is_host_driven():
        return jax.lax.while_loop(going, body, carry)
    while going(carry):
        carry = body(carry)
    return carry


def branch(condition: Any, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Under `vmap` both are run, so one that is not wanted should have been given no steps."""
    if is_host_driven() or isinstance(condition, bool):
        return then() if condition else otherwise()
    return jax.lax.cond(condition, then, otherwise)


def each(
    body: Callable[[C, Any], tuple[C, T]], carry: C, items: Sequence[Any]
) -> tuple[C, list[T]]:
    """`body(carry, item)` for each item in turn. Items of one shape share one copy of its code."""
    if is_host_driven() or len(items) == 1 or len(set(map(_shapes, items))) > 1:
        results = []
        for item in items:
            carry, result = body(carry, item)
            results.append(result)
        return carry, results
    carry, stacked = jax.lax.scan(body, carry, jax.tree.map(lambda *x: jnp.stack(x), *items))
    return carry, [jax.tree.map(lambda x, n=n: x[n], stacked) for n in range(len(items))]


def _shapes(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(jnp.shape, leaves)
