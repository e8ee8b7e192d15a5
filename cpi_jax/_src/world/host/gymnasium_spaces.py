"""Gymnasium's spaces, in our terms."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.runtime.layout import MASK_KEY, Field, Layout, Path, Slot

LONGEST_LISTED = 512  # An integer Box with more values in an entry is learned as continuous.


def layout_of(env: Any) -> Layout:
    fields = (_field(*leaf) for leaf in _leaves(env.observation_space, "Observations"))
    slots = (_slot(*leaf) for leaf in _leaves(env.action_space, "Actions"))
    return Layout(tuple(fields), tuple(slots), of_gymnasium=True)


def mask_convention(env: Any) -> str | None:
    """Where to look for the allowed actions, if anywhere."""
    spaces = import_extra("gymnasium").spaces
    has_lists = any(slot.listed for slot in layout_of(env).slots)
    # Taxi's mask is advice: its table has an outcome for every action.
    if not has_lists or type(env.unwrapped).__module__.startswith("gymnasium.envs.toy_text"):
        return None
    if env.has_wrapper_attr("action_masks"):
        return "method"
    keys = env.observation_space if isinstance(env.observation_space, spaces.Dict) else {}
    return "observation" if MASK_KEY in list(keys) else "info"


def _leaves(space: Any, noun: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    spaces = import_extra("gymnasium").spaces
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space):
        for key, part in space.items():
            yield from _leaves(part, noun, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from _leaves(part, noun, (*path, index))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield path, space
    else:
        raise InputError(
            f"{noun} may be Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or a Dict "
            f"with text keys of those, not {space}. Wrap the environment to give one."
        )


def _field(path: Path, space: Any) -> Field:
    if not hasattr(space, "start"):
        return Field(path, space.shape, space.dtype.name)
    counts = getattr(space, "nvec", None) if space.shape else space.n
    return Field(path, space.shape, space.dtype.name, _entries(space.start), _entries(counts))


def _slot(path: Path, space: Any) -> Slot:
    if hasattr(space, "low"):
        low, high = (np.asarray(end, np.float64) for end in (space.low, space.high))
        listed = space.dtype.kind != "f" and bool((high - low).max() < LONGEST_LISTED)
        if space.dtype.kind != "f":  # An integer's largest value stands for "no end".
            low, high = np.maximum(low, -(2.0**53)), np.minimum(high, 2.0**53)
    else:
        field, listed = _field(path, space), True
        low = np.array(field.first or np.zeros(space.shape, int))
        high = low + np.array(field.counts or 2) - 1
    return Slot(path, space.shape, space.dtype.name, _entries(low), _entries(high), listed)


def _entries(array: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(array).tolist())
