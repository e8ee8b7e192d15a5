"""How a user's observations, masks and actions are built, and how each becomes a flat array."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.errors import InputError

MASK_KEY = "action_mask"
Path = tuple[str | int, ...]


class Field(NamedTuple):
    """One array of an observation.

    Attributes:
        path: the keys, indices or attributes that lead to it.
        first, counts: if its entries are categories, the lowest of each, and how many each has.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: str
    first: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(["observation", *map(str, self.path)])

    @property
    def width(self) -> int:
        """The inputs that it gives a network."""
        return sum(self.counts) or math.prod(self.shape)

    def within(self, observation: Any) -> Any:
        try:
            found = _at(self.path, observation)
        except (LookupError, AttributeError, TypeError):
            raise InputError(f"{self.name} is missing from {observation!r}.") from None
        if np.shape(found) != self.shape:
            raise InputError(f"{self.name} must have shape {self.shape}, not {np.shape(found)}.")
        return found

    def categories(self) -> tuple[np.ndarray, np.ndarray]:
        """For each input, the entry that it looks at and the value that turns it on."""
        return _categories(self.first, self.counts)


class Slot(NamedTuple):
    """One array of an action, with the ends of each entry. `listed` ones are chosen from a list."""

    path: Path
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    listed: bool

    @property
    def name(self) -> str:
        return ".".join(["action", *map(str, self.path)])

    @property
    def counts(self) -> tuple[int, ...]:
        pairs = zip(self.low, self.high, strict=True)
        return tuple(int(high - low) + 1 for low, high in pairs) if self.listed else ()

    @property
    def is_whole(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    def values(self, flat: np.ndarray) -> np.ndarray:
        """From its part of some flat actions."""
        values = np.asarray(flat, np.float64) + (self.low if self.listed else 0)
        values = np.clip(np.rint(values) if self.is_whole else values, self.low, self.high)
        return values.astype(self.dtype).reshape((*flat.shape[:-1], *self.shape))


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a policy is given, and what it must give back.

    A flat action has the position of each listed entry in its list, and then the other entries.

    Attributes:
        fields: none, if it is not known how observations are built.
        masked: some actions may not be allowed.
        of_gymnasium: JAX code sees an observation only as its `inputs`.
    """

    fields: tuple[Field, ...]
    slots: tuple[Slot, ...]
    masked: bool = False
    of_gymnasium: bool = False

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """The length of each listed entry's list."""
        return tuple(count for slot in self.slots for count in slot.counts)

    @functools.cached_property
    def places(self) -> list[slice]:
        """Of each slot, in a flat action."""
        starts, places = {True: 0, False: len(self.counts)}, []
        for slot in self.slots:
            places.append(slice(starts[slot.listed], starts[slot.listed] + len(slot.low)))
            starts[slot.listed] += len(slot.low)
        return places

    @functools.cached_property
    def is_choice(self) -> bool:
        """Whether an action is one integer from one list."""
        slot = self.slots[0]
        return slot.listed and not (slot.path or slot.shape)

    @functools.cached_property
    def mask_field(self) -> Field | None:
        own = (field for field in self.fields if field.path[:1] == (MASK_KEY,))
        return next(own, None) if self.masked else None

    def inputs(self, observation: Any) -> np.ndarray:
        """A network's, for one observation."""
        if not self.fields:
            return numbers_in(observation).astype(np.float32)
        return self.encoded([np.asarray(f.within(observation))[None] for f in self.fields])[0]

    def encoded(self, columns: Sequence[Any], xp: Any = np) -> Any:
        """`[observations, inputs]`, in float32, with categories one-hot. A column is a field's."""
        parts = []
        for field, column in zip(self.fields, columns, strict=True):
            flat = column.reshape(len(column), math.prod(field.shape))
            if field.counts:
                entries, values = field.categories()
                flat = flat[:, entries] == values
                if xp is np and (outside := flat.sum(1) < len(field.counts)).any():
                    raise InputError(f"{field.name} is outside its space: {column[outside][0]}.")
            parts.append(flat.astype(np.float32))
        inputs = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=1)
        if xp is np and np.isnan(inputs).any():
            raise InputError("An observation holds NaN, and a network takes only finite inputs.")
        return inputs

    def nested(self, arrays: Sequence[Any]) -> Any:
        """An observation, from an array for each field."""
        return _nested(
            [(field.path, x) for field, x in zip(self.fields, arrays, strict=True)], Group
        )

    def mask(self, given: Any) -> np.ndarray:
        """One flag for each value of each list, from a mask in any of the usual forms."""
        if self.slots[0].path and isinstance(given, Mapping | tuple):
            listed = (slot for slot in self.slots if slot.listed)
            return np.concatenate([_flags(_part_of(given, s.path), s.counts) for s in listed])
        return _flags(given, self.counts)

    def actions(self, flat: np.ndarray) -> list[Any]:
        """As the simulator takes them, from `[actions, entries]`."""
        if self.is_choice:  # Python's integers are far quicker for an environment to check.
            return (flat[:, 0].astype(int) + int(self.slots[0].low[0])).tolist()
        pairs = zip(self.slots, self.places, strict=True)
        columns = [slot.values(flat[:, place]) for slot, place in pairs]
        paths = [slot.path for slot in self.slots]
        return [_nested(list(zip(paths, row, strict=True))) for row in zip(*columns, strict=True)]

    def traced_action(self, flat: Any) -> Any:
        """`actions`, for one whose values are not known yet. It keeps its dtype."""
        lows = (np.array(slot.low, np.int32) if slot.listed else 0 for slot in self.slots)
        parts = zip(self.slots, self.places, lows, strict=True)
        return _nested([(s.path, (flat[at] + low).reshape(s.shape)) for s, at, low in parts])

    def flat(self, action: Any) -> np.ndarray:
        """The inverse of `actions`, for one."""
        flat = np.zeros(sum(len(slot.low) for slot in self.slots))
        for slot, place in zip(self.slots, self.places, strict=True):
            try:
                values = np.asarray(_at(slot.path, action), np.float64).reshape(len(slot.low))
            except (LookupError, AttributeError, TypeError, ValueError):
                kind = (
                    "an integer action" if self.is_choice else f"{slot.name} of shape {slot.shape}"
                )
                raise InputError(f"A policy must return {kind}, not {action!r}.") from None
            flat[place] = values - slot.low if slot.listed else values
        return flat

    def to_dict(self) -> dict[str, Any]:
        parts = {name: [x._asdict() for x in getattr(self, name)] for name in ("fields", "slots")}
        for slot in parts["slots"]:  # JSON has no ∞.
            slot.update({end: [str(x) for x in slot[end]] for end in ("low", "high")})
        return parts | {"masked": self.masked, "of_gymnasium": self.of_gymnasium}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Layout":
        def tupled(entry: Mapping[str, Any]) -> Any:
            parts = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
            return parts | {k: tuple(map(float, parts[k])) for k in ("low", "high") if k in parts}

        fields = tuple(Field(**tupled(entry)) for entry in saved.get("fields", ()))
        slots = tuple(Slot(**tupled(entry)) for entry in saved["slots"])
        return Layout(fields, slots, saved.get("masked", False), saved.get("of_gymnasium", False))


class Group(dict[str, Any]):
    """A part of an observation. Its keys are attributes too, as they may have been."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def numbers_in(tree: Any) -> np.ndarray:
    """All of them, with a dict's in the order of its keys."""
    parts = [tree[key] for key in sorted(tree)] if isinstance(tree, Mapping) else tree
    if isinstance(parts, tuple | list) and parts and not np.isscalar(parts[0]):
        return np.concatenate([numbers_in(part) for part in parts])
    try:
        return np.asarray(parts, np.float64).ravel()
    except (TypeError, ValueError):
        if not isinstance(parts, tuple | list):
            raise InputError(f"Expected numbers, not {tree!r}.") from None
        return np.concatenate([numbers_in(part) for part in parts])


def _at(path: Path, tree: Any) -> Any:
    for key in path:
        by_name = isinstance(key, str) and not isinstance(tree, Mapping)
        tree = getattr(tree, str(key)) if by_name else tree[key]
    return tree


def _part_of(mask: Any, path: Path) -> Any:
    for key in path:
        mask = mask if mask is None else mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask


def _flags(given: Any, counts: tuple[int, ...]) -> np.ndarray:
    if given is None:
        return np.ones(sum(counts), bool)
    values = numbers_in(given)
    flags = values != 0
    if set(counts) == {2} and len(values) == len(counts):  # One for each switch.
        free = (
            flags if np.asarray(given).dtype == bool else values == 2
        )  # As `space.sample` has it.
        flags = np.stack([free | ~flags, flags], 1).ravel()
    if len(flags) != sum(counts):
        raise InputError(
            f"A mask must have {sum(counts)} entries, one for each value, not {given}."
        )
    if not np.logical_or.reduceat(flags, np.cumsum([0, *counts[:-1]])).all():
        raise InputError(f"The mask allows no action: {given}.")
    return flags


@functools.cache
def _categories(first: tuple[int, ...], counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    values = [low + np.arange(count) for low, count in zip(first, counts, strict=True)]
    return np.repeat(np.arange(len(values)), counts), np.concatenate(values)


def _nested(items: list[tuple[Path, Any]], kind: type = dict) -> Any:
    if not items[0][0]:
        return items[0][1]
    groups: dict[Any, list[Any]] = {}
    for (key, *rest), array in items:
        groups.setdefault(key, []).append((tuple(rest), array))
    parts = {key: _nested(group, kind) for key, group in groups.items()}
    return kind(parts) if isinstance(items[0][0][0], str) else tuple(parts.values())
