"""A JAX simulator's scenarios, as checked arrays."""

from typing import Any

import jax
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import is_traced

FEWEST_SHARED, COMPARED = 2, 8  # Entries that two windows share, and windows that are compared.


def as_scenarios(given: Any) -> Any:
    """Arrays with one first axis. A list has an item for each scenario, and a table a row."""
    try:
        if isinstance(given, list):
            given = jax.tree.map(lambda *items: np.stack(items), *given, is_leaf=_is_list)
        arrays = jax.tree.map(_as_array, given, is_leaf=_is_list)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"scenarios must be arrays of numbers, all of one shape: {error}"
        ) from None
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(arrays)}
    if len(lengths) != 1 or lengths == {()}:
        raise InputError(f"The arrays of scenarios must share their first axis, not {lengths}.")
    for leaf in jax.tree.leaves(arrays):
        if not is_traced(leaf):
            _check_values(leaf)
    return arrays


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _as_array(leaf: Any) -> Any:
    if is_traced(leaf):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"one has the dtype {array.dtype}")
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind != "f" and (narrow != array).any():
        raise ValueError(f"{array[narrow != array][0]} does not fit in 32 bits")
    return narrow


def _check_values(leaf: np.ndarray) -> None:
    if not (finite := np.isfinite(leaf).reshape(len(leaf), -1).all(1)).all():
        raise InputError(f"Scenario {finite.argmin()} holds NaN or ∞. Fill it in, or leave it out.")
    if leaf.ndim < 2:
        return
    some, following = leaf[:-1][:COMPARED], leaf[1:][:COMPARED]
    for shift in range(1, leaf.shape[1] - FEWEST_SHARED + 1):
        slides = (some[:, shift:] == following[:, :-shift]).all()
        if slides and (leaf[:-1, shift:] == leaf[1:, :-shift]).all() and _varies(leaf[:, shift:]):
            raise InputError(
                f"The scenarios are windows that overlap: each is the one before it, moved on by "
                f"{shift}. They would count as far more evidence than they are. Cut the series "
                "into pieces that share nothing, as series.reshape(-1, length) does."
            )


def _varies(shared: np.ndarray) -> bool:
    """Unlike a calendar, which may well repeat so."""
    return len(np.unique(shared, axis=0)) > len(shared) / 2
