"""Frozen dataclasses that are pytrees, and helpers for whole trees."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import is_host_driven
from cpi_jax._src.base.errors import check_count, check_number

T = TypeVar("T")
Scalar = float | jax.Array


def static(**options: Any) -> Any:
    """Mark an option as part of the compiled program, as a size or text must be, and not traced.

    It takes the arguments of `dataclasses.field`.
    """
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Subclasses are frozen dataclasses, registered with JAX.

    Unlike with `jax.tree_util.register_dataclass`, `__post_init__` runs only when a person
    builds the object, never when JAX rebuilds it from tracers, so it may check values.
    """

    def __init_subclass__(cls, *, kw_only: bool = False) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, kw_only=kw_only, init=not own_init)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        marked = {  # A field stays static when a subclass gives it another default.
            name
            for kind in cls.__mro__
            for name, field in getattr(kind, "__dataclass_fields__", {}).items()
            if field.metadata.get("static")
        }
        fixed = [field.name for field in fields if field.name in marked]
        traced = [field.name for field in fields if field.name not in marked]

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in traced]
            return children, tuple(getattr(node, name) for name in fixed)

        def unflatten(constants: tuple[Any, ...], children: Any) -> Pytree:
            node = object.__new__(cls)
            vars(node).update(zip([*fixed, *traced], [*constants, *children], strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked."""
        node = copy.copy(self)
        vars(node).update(changes)
        return node

    def _check_number(
        self, name: str, low: float = -math.inf, high: float = math.inf, ends: str = "[]"
    ) -> None:
        """Make a traced field a float in range, unless it is None or already a tracer."""
        value = getattr(self, name)
        if value is not None and not is_traced(value):
            vars(self)[name] = check_number(name, value, low, high, ends)

    def _check_count(self, name: str, low: int = 1, high: int = 2**31 - 1) -> None:
        value = getattr(self, name)
        if value is not None and not is_traced(value):
            vars(self)[name] = check_count(name, value, low, high)


def parts_of(node: Any) -> Iterator[Any]:
    """`node` and everything in it, static fields included."""
    yield node
    inner = vars(node).values() if isinstance(node, Pytree) else ()
    for part in node if isinstance(node, tuple | list) else inner:
        yield from parts_of(part)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numpy_for(*values: Any) -> Any:
    """NumPy, or `jax.numpy` if a value is traced. NumPy works in float64 and compiles nothing."""
    return jnp if is_traced(values) else np


def f32(value: Any) -> Any:
    """In NumPy where the host drives, like `i32` and `select`."""
    return np.asarray(value, np.float32) if is_host_driven() else jnp.asarray(value, jnp.float32)


def i32(value: Any) -> Any:
    return (np if is_host_driven() else jnp).asarray(value).astype(np.int32)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def without_key_type(array: Any) -> Any:
    """A random key's words, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def select(condition: Any, chosen: T, other: T) -> T:
    """`jnp.where` on trees, with `condition` matched to the leading axes of each leaf."""
    if is_host_driven() or isinstance(condition, bool):
        return chosen if condition else other

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        if a is b:
            return a
        one, other = jax.typeof(a), jax.typeof(b)
        alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        if alike and jnp.shape(condition) in ((), one.shape):  # Far cheaper to trace.
            return jax.lax.select_n(condition, b, a)
        extra = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + extra), a, b)

    return jax.tree.map(pick, chosen, other)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf. A traced index must be in range."""
    if isinstance(index, jax.core.Tracer):
        return jax.tree.map(lambda leaf: lookup(leaf, index), tree)
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: T, index: Any, row: T) -> T:
    """With `row` at that place of every leaf's leading axis, unless it is beyond the end."""

    def one(column: Any, value: Any) -> Any:
        if not is_host_driven():
            return column.at[index].set(value, mode="drop")
        changed = np.array(column)
        changed[index : index + 1] = value
        return changed

    return jax.tree.map(one, tree, row)


def flatten(tree: T) -> T:
    """Merge the two leading axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]), tree)


def size_of(tree: Any) -> int:
    """In bytes. The leaves may be shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def lookup(array: Any, index: jax.Array) -> jax.Array:
    """`array[index]` for an index known to be in range, without the cost of clamping it."""
    if jnp.ndim(index) == 0:
        return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def repeat_while(going: Callable[[T], jax.Array], body: Callable[[T, jax.Array], T], carry: T) -> T:
    """`lax.while_loop`, whose body also learns whether its result will be kept.

    Under `vmap` the body keeps running for runs that have finished. It uses the flag to ask
    for no samples then, so that those runs do not prolong the loops inside it.
    """
    return jax.lax.while_loop(going, lambda state: body(state, going(state)), carry)
