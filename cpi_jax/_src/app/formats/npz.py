"""Tables in `.npz` files: our own outcome lists, and users' transition and reward arrays."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.archives import read_archive
from cpi_jax._src.app.formats.arrays import array_listing
from cpi_jax._src.app.formats.files import replacing
from cpi_jax._src.app.formats.text import check_unused
from cpi_jax._src.base.errors import InputError, warn_of_no_effect
from cpi_jax._src.world.build import Listing, Outcomes, labelled_outcomes
from cpi_jax._src.world.table import tupled

FORMAT, VERSION = "cpi-jax model", 2
EXTRAS = "discount", "start_share", "start", "restart", "terminal", "features"
NAMES = {
    "transitions": ("transitions", "transition", "p", "t", "q"),
    "reward": ("reward", "rewards", "r"),
    "cost": ("cost", "costs"),
    "discount": ("discount", "gamma", "beta"),
    "start": ("start", "initial"),
}


def write_npz(listing: Listing, path: Path) -> None:
    record = {"format": FORMAT, "version": VERSION, "costs": listing.costs}
    record |= {"states": list(listing.states), "actions": list(listing.actions)}
    extras = {name: value for name in EXTRAS if (value := getattr(listing, name)) is not None}
    with replacing(path) as file:
        np.savez_compressed(file, record=json.dumps(record), **vars(listing.outcomes), **extras)


def read_npz(path: Path, *, layout: str | None = None) -> Listing:
    arrays = _by_our_names(read_archive(path))
    names = [name for name in EXTRAS if name != "terminal" or "record" in arrays]
    extras: dict[str, Any] = {name: arrays.pop(name) for name in names if name in arrays}
    if layout is not None and ("transitions" not in arrays or "s_indices" in arrays):
        warn_of_no_effect("layout", "this file lists its states and actions")
    try:
        listing = _own(arrays) if "record" in arrays else _users(arrays, layout)
    except KeyError as error:
        raise InputError(
            f"It has no array named {error}. Expected transitions and rewards (or P and R), or "
            "state, action, next_state, probability and reward."
        ) from None
    for name, array in extras.items():
        flag = name == "terminal"
        size = {"discount": (), "start_share": (), "terminal": (len(listing.states),)}.get(name)
        if array.dtype.kind not in ("b" if flag else "biuf") or size not in (None, array.shape):
            raise InputError(f"{name} has the shape {array.shape} and the dtype {array.dtype}.")
        extras[name] = float(array) if size == () else array
    for name, array in arrays.items():
        binary = array.dtype.kind in "iuf" and array.ndim > 0 and np.isin(array, (0, 1)).all()
        check_unused(name, bool((binary or array.dtype == bool) and array.any()))
    if arrays:
        warnings.warn(f"These arrays are not used: {', '.join(arrays)}.", stacklevel=1)
    return dataclasses.replace(listing, **extras)


def _by_our_names(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    ours = {spelling: name for name, spellings in NAMES.items() for spelling in spellings}
    given: dict[str, str] = {}
    for name in arrays:
        if (twin := given.setdefault(ours.get(name.lower(), name.lower()), name)) != name:
            raise InputError(f"The arrays {twin!r} and {name!r} stand for the same thing.")
    if "reward" in given and "cost" in given:
        raise InputError("It has both rewards and costs. Combine them.")
    return {ours: arrays[theirs] for ours, theirs in given.items()}


def _users(arrays: dict[str, np.ndarray], layout: str | None) -> Listing:
    costs = "cost" in arrays
    if "next_state" in arrays:
        if "terminal" in arrays:
            raise InputError("Mark the transitions that end an episode in an array `terminated`.")
        names = "state", "action", "next_state", "probability", "cost" if costs else "reward"
        columns = [*map(arrays.pop, names), arrays.pop("terminated", False)]
        return Listing(*labelled_outcomes(*columns), costs=costs)
    moves, paid = arrays.pop("transitions"), arrays.pop("cost" if costs else "reward")
    pairs = (arrays.pop("s_indices"), arrays.pop("a_indices")) if "s_indices" in arrays else None
    saved = str(arrays.pop("layout")) if "layout" in arrays else None
    mask, terminal = arrays.pop("mask", None), arrays.pop("terminal", None)
    return array_listing(moves, paid, layout or saved, pairs, mask, terminal, costs)


def _own(arrays: dict[str, np.ndarray]) -> Listing:
    try:
        record = json.loads(str(arrays.pop("record")))
        if record["format"] != FORMAT or record["version"] not in range(1, VERSION + 1):
            raise InputError(f"It has format version {record['version']!r}. Upgrade cpi-jax.")
        states, actions = (list(tupled(record[name])) for name in ("states", "actions"))
        for labels in (states, actions):
            if len(set(labels)) < len(labels) or None in labels:
                raise ValueError("a label is missing or repeated")
        columns = [arrays.pop(field.name) for field in dataclasses.fields(Outcomes)]
        for column, kind, size in zip(
            columns, "iiiffb", [states, actions, states, *[None] * 3], strict=True
        ):
            inside = size is None or ((column >= 0) & (column < len(size))).all()
            if column.shape != (columns[0].size,) or column.dtype.kind != kind or not inside:
                raise ValueError("an array does not fit the others")
        return Listing(Outcomes(*columns), states, actions, bool(record["costs"]))
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"It is damaged: {error!r}") from None
