"""Notices an array that may be recorded data."""

from collections.abc import Iterable
from typing import Any

import numpy as np

LONG, LOOKED_AT = 100, 10_000  # Entries along one axis.


def longest_record(things: Iterable[Any]) -> int:
    """The length of the longest, or 0. One that only rises or falls is a table, such as a CDF."""
    return max(map(_length, things), default=0)


def _length(thing: Any) -> int:
    is_list = type(thing) in (list, tuple) and len(thing) >= LONG
    if is_list and all(isinstance(item, int | float | np.number) for item in thing[:LOOKED_AT]):
        thing = np.array(thing)
    shape = getattr(thing, "shape", ()) if hasattr(type(thing), "__array__") else ()
    if max(shape, default=0) < LONG:
        return 0
    values = np.ravel(thing)[:LOOKED_AT]
    if values.dtype.kind not in "biuf":
        return max(shape) * (values.dtype == object)  # A table with dates or names in it.
    steps = np.diff(values.astype(float))
    return max(shape) * bool((steps > 0).any() and (steps < 0).any())
