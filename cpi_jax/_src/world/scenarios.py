"""Scenarios as checked arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import flatten, is_traced

VARIED, MOST_COPIES = 5, 0.1  # Scenarios with fewer different numbers may well be alike by chance.
PROBES, MOST_MATCHES = 16, 1000
OVERCOUNTED = "They would count as far more evidence than they are."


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
    if not is_traced(arrays):
        for leaf in jax.tree.leaves(arrays):
            if not (finite := np.isfinite(leaf).reshape(len(leaf), -1).all(1)).all():
                raise InputError(
                    f"Scenario {finite.argmin()} holds NaN or ∞. Fill it in, or drop it."
                )
        _check_apart(jax.tree.leaves(arrays))
    return arrays


def check_options(scenarios: Sequence[Any]) -> None:
    """An environment's, as far as they are arrays of one shape."""
    try:
        leaves = jax.tree.leaves(jax.tree.map(lambda *x: np.stack(x), *scenarios, is_leaf=_is_list))
    except (TypeError, ValueError):
        return
    _check_apart([leaf for leaf in leaves if leaf.dtype.kind in "biuf"])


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


def _check_apart(leaves: list[np.ndarray]) -> None:
    """Scenarios that share their data would count as far more evidence than they are."""
    rows = [leaf.reshape(len(leaf), -1) for leaf in leaves]
    varied = [x for x in rows if np.median([len({*row}) for row in x[:PROBES]]) >= VARIED]
    if varied:
        distinct, of_varied = (len(np.unique(np.hstack(x), axis=0)) for x in (rows, varied))
        # A calendar is varied and repeats too, but then the rest of a scenario differs.
        if distinct == of_varied and (copies := len(rows[0]) - distinct) > MOST_COPIES * len(
            rows[0]
        ):
            raise InputError(
                f"{copies:,} scenarios are copies of others. {OVERCOUNTED} Give each once."
            )
    for leaf in leaves:
        if leaf.ndim > 1 and len(np.unique(leaf, axis=0)) > len(leaf) / 2 and _overlap(leaf):
            raise InputError(
                f"The scenarios are windows that overlap. {OVERCOUNTED} Cut the series into pieces "
                "that share nothing, as series.reshape(-1, length) does."
            )


def _overlap(windows: np.ndarray) -> bool:
    """Whether most begin as another ends, for longer than chance would explain."""
    count, length = len(windows), len(windows[0])
    flat = windows.reshape(count, length, -1)
    _, codes, counts = np.unique(flatten(flat), axis=0, return_inverse=True, return_counts=True)
    codes, surprise = codes.reshape(count, length), np.log(codes.size / counts)

    def continues(own: np.ndarray) -> bool:
        rows, shifts = np.nonzero((codes[:, 1:-1] == own[0]) & (codes[:, 2:] == own[1]))
        return any(
            (codes[row, shift:] == own[: length - shift]).all()
            and surprise[[*{*own[: length - shift]}]].sum() > np.log(codes.size) + 2
            for row, shift in zip(rows[:MOST_MATCHES], shifts + 1, strict=False)
        )

    probes = codes[:: -(-len(codes) // PROBES)]
    return length > 2 and sum(map(continues, probes)) > len(probes) / 2
