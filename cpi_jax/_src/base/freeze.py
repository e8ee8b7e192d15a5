"""A user's function, fixed as the program that it traces to now.

JAX knows a function by its identity, and runs its Python once. So a global that has changed, or a
draw from `np.random`, would make a certificate about some other simulator. Every public entry
point therefore freezes what it is given: JAX then knows the function by its program.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.faithful import faithful
from cpi_jax._src.base.purity import watching_entropy, watching_generators
from cpi_jax._src.base.pytree import Pytree, is_key, is_traced, parts_of, without_key_type

# Part of the key of JAX's tracing caches, so that a new value reaches under a user's own `jit`.
_edition: Any = jax.make_user_context(0)
_editions = itertools.count(1)
NO_MESH = jax.sharding.AbstractMesh((), ())


class Impure(InputError):
    """A function depends on something other than its arguments."""


class Untraceable(InputError):
    """A function is plain Python that JAX cannot follow."""


class Code:
    """A user's function, with a digest by which to know it."""

    source: Any
    digest: bytes
    tracers: Sequence[Any] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return source_of, (self.source,)  # A program cannot be pickled.


class Frozen(Code):
    """A function that equals another if both come from one source and trace to one program.

    Attributes:
        source: the user's function. It still serves arguments of other shapes.
        takes, gives: the shapes and dtypes of the arguments and of the result.
        digest: a hash of the program, and of the arrays that it closes over.
        tracers: what else it closes over, if it was frozen under a user's `jit` or `vmap`.
    """

    def __init__(self, source: Callable[..., Any], takes: tuple[Any, ...]) -> None:
        self.source, self.takes = source, takes
        with (
            _edition(next(_editions)),
            jax.default_matmul_precision("highest"),  # Or on a GPU, testing and use could differ.
            jax.sharding.use_abstract_mesh(NO_MESH),  # The program may outlive a `shard_map`.
        ):
            tracing = jax.make_jaxpr(lambda *arguments: source(*arguments), return_shape=True)
            program, self.gives = tracing(*takes)
            self._program = faithful(program)
        constants = list(_constants_of(program))
        self.tracers = list(filter(is_traced, constants))
        text = re.sub(r" at 0x\w+| at \S+:\d+", "", str(program))
        # What a host callback does is not in the program, so such a function equals no other.
        self._opaque = object() if re.search(r"\b(pure|io|buffer)_callback\[", text) else None
        digest = hashlib.sha256(text.encode())
        digest.update(str(jax.tree.structure((takes, self.gives))).encode())
        for constant in itertools.filterfalse(is_traced, constants):
            digest.update(np.asarray(without_key_type(constant)).tobytes())
        self.digest = digest.digest()

    def __call__(self, *arguments: Any) -> Any:
        return self.apply(*arguments)

    def apply(self, *arguments: Any) -> Any:
        if not _same_shapes(shapes_of(arguments), self.takes):
            return self.source(*arguments)
        results = jaxpr_as_fun(self._program)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.gives), results)

    @property
    def constants(self) -> list[Any]:
        return list(_constants_of(self._program))

    def needs(self, wanted: Callable[[Any], bool]) -> tuple[bool, list[Any]]:
        """Whether its `wanted` results rest on random draws, and the arguments that they use."""
        outputs = list(map(wanted, jax.tree.leaves(self.gives)))
        needed, used = dce_jaxpr(self._program.jaxpr, outputs)
        draws = re.search("random_(bits|gamma)", str(needed)) is not None
        return draws, list(itertools.compress(jax.tree.leaves(self.takes), used))

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        code = getattr(self.source, "__code__", self.source)
        return self.digest, code, self._opaque, [*map(id, self.tracers)]


def freeze(name: str, function: Any, *arguments: Any) -> Frozen:
    """`function`, for arguments shaped like these. It is an error if it is seen to be impure."""
    takes = shapes_of(arguments)
    if isinstance(function, Frozen) and _same_shapes(function.takes, takes):
        return function
    function = source_of(function)
    # The first trace also gets lazy imports and caches out of the way of the watched one.
    first = _explaining(name, function, lambda: Frozen(function, takes))
    with watching_generators(function) as moved, watching_entropy() as seeded:
        second = _explaining(name, function, lambda: Frozen(function, takes))
    if moved or seeded or first.digest != second.digest:
        cause = f"draws from {min(moved | seeded)}" if moved or seeded else "changes between calls"
        raise Impure(
            f"`{name}` {cause}. JAX runs its Python only once, so that one value would be used "
            "for ever, and no result would hold. Take all randomness from jax.random and the key "
            "that `step`, `restart` and `start` are given; a random policy returns probabilities."
        )
    return second


def trace(name: str, function: Any, *arguments: Any) -> Any:
    """The shapes that a user's function returns."""
    return _explaining(name, function, lambda: jax.eval_shape(lambda *x: function(*x), *arguments))


def source_of(function: Any) -> Any:
    return function.source if isinstance(function, Code) else function


def thawed(node: Any) -> Any:
    """A policy or a problem with the user's own functions in it again."""
    if isinstance(node, Pytree):
        return node._replace(**{name: thawed(part) for name, part in vars(node).items()})
    return node.source if isinstance(node, Frozen) else node


def frozen_in(tree: Any) -> list[Code]:
    return [part for part in parts_of(tree) if isinstance(part, Code)]


def constants_in(tree: Any) -> list[Any]:
    """The arrays that its traced functions close over, but for keys and tracers."""
    found = (x for code in frozen_in(tree) if isinstance(code, Frozen) for x in code.constants)
    return [each for each in found if not (is_traced(each) or is_key(each))]


def calls_host(tree: Any) -> bool:
    """Whether a problem or a policy in it runs in Python, step by step."""
    return any(getattr(type(part), "on_host", False) for part in parts_of(tree))


def shapes_of(tree: Any) -> Any:
    """The same values may come as Python numbers, NumPy arrays or tracers, and must trace alike."""

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        known = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(known.shape, known.dtype)

    return jax.tree.map(shape_of, tree)


def _same_shapes(one: Any, other: Any) -> bool:
    return jax.tree.flatten(one) == jax.tree.flatten(other)


def _explaining(name: str, function: Any, attempt: Callable[[], Any]) -> Any:
    if not callable(function):
        raise InputError(f"`{name}` must be a function, not {function!r}.")
    try:
        return attempt()
    except InputError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise Untraceable(
            f"JAX cannot trace `{name}`. Use jax.numpy for NumPy and math, `jnp.where` for `if`, "
            f"and JAX arrays for lists that are indexed. ({str(error).splitlines()[0]})"
        ) from error
    except Exception as error:
        raise InputError(f"`{name}` raised {type(error).__name__}: {error}") from error


def _constants_of(program: Any) -> Iterator[Any]:
    """The constants and literals of a traced program and of those that it calls."""
    if isinstance(program, tuple | list):
        for item in program:
            yield from _constants_of(item)
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        yield from (value.val for value in equation.invars if hasattr(value, "val"))
        yield from _constants_of(list(equation.params.values()))
    outputs = getattr(getattr(program, "jaxpr", program), "outvars", ())
    yield from (value.val for value in outputs if hasattr(value, "val"))
