"""Which of a rule's parameters are tuned, and their values as one vector."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, check_choice
from cpi_jax._src.runtime.parameters import written_values

MOST_NUMBERS, LARGEST_INTEGER, LARGEST_NUMBER = 256, 2**24, 1e30  # The last two are float32's.
AS_WRITTEN = np.finfo(np.float32).max
FORM = 'tune maps names to bounds, as in {"level": (10, 40)}'


class Parameter(NamedTuple):
    """`low`, `high` and `written` have a number for each entry."""

    name: str
    shape: tuple[int, ...]
    is_whole: bool
    low: tuple[float, ...]
    high: tuple[float, ...]
    written: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A *point* has all their entries, in float32. One of `AS_WRITTEN` leaves the rule alone."""

    each: tuple[Parameter, ...] = ()

    @staticmethod
    def of(rule: Any, bounds: Any) -> "Parameters":
        if not (isinstance(bounds, Mapping) and bounds):
            raise InputError(f"{FORM}, not {bounds!r}.")
        known = {n: x for n, x in written_values(rule).items() if n != "step" and _is_numeric(x)}
        if not known:
            raise InputError(
                "The rule has nothing to tune. Give its parameters defaults, as in `def "
                "rule(observation, level=25)`, or make them attributes of its object."
            )
        for name in bounds:
            check_choice("parameter of the rule", name, known)
        found = Parameters(tuple(_checked(name, bounds[name], known[name]) for name in bounds))
        if found.size > MOST_NUMBERS:
            raise InputError(f"tune takes up to {MOST_NUMBERS} numbers, not {found.size:,}.")
        return found

    @property
    def size(self) -> int:
        return sum(len(each.low) for each in self.each)

    def column(self, name: str) -> np.ndarray:
        """A field of `Parameter`, for every entry of a point."""
        parts = (np.broadcast_to(getattr(each, name), len(each.low)) for each in self.each)
        return np.concatenate([*parts], dtype=np.float32)

    def values(self, point: Any) -> dict[str, Any] | None:
        """As the user's Python gets them: the shortest decimals that are these float32."""
        if np.all(point == AS_WRITTEN):
            return None
        return self._named([float(str(number)) for number in np.float32(point).ravel()])

    def written(self) -> dict[str, Any]:
        return self._named([number for each in self.each for number in each.written])

    def traced_values(self, point: Any) -> dict[str, Any]:
        parts = self._parts(jnp.where(point == AS_WRITTEN, self.column("written"), point))
        return {
            each.name: part.astype(jnp.int32) if _takes_integers(each) else part
            for each, part in parts
        }

    def bounds(self) -> dict[str, Any]:
        ends = (self._named(self.column(end).tolist()) for end in ("low", "high"))
        return {
            name: [*pair]
            for name, *pair in zip(self.written(), *map(dict.values, ends), strict=True)
        }

    def _named(self, numbers: list[float]) -> dict[str, Any]:
        found = {}
        for each, part in self._parts(np.array(numbers)):
            part = part.astype(int) if each.is_whole and (part % 1 == 0).all() else part
            found[each.name] = part if each.shape else part.item()
        return found

    def _parts(self, point: Any) -> Iterator[tuple[Parameter, Any]]:
        start = 0
        for each in self.each:
            yield each, point[start : start + len(each.low)].reshape(each.shape)
            start += len(each.low)


def _takes_integers(parameter: Parameter) -> bool:
    """The rule as it was written must not be rounded."""
    return parameter.is_whole and all(number % 1 == 0 for number in parameter.written)


def _is_numeric(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "iuf" and np.size(value) > 0
    except (TypeError, ValueError):
        return False


def _checked(name: str, bounds: Any, written: Any) -> Parameter:
    shape = np.shape(written)
    try:
        low, high = (np.broadcast_to(end, shape) for end in bounds)
        is_sound = ((low <= high) & (np.maximum(abs(low), abs(high)) <= LARGEST_NUMBER)).all()
    except (TypeError, ValueError):
        raise InputError(f"{FORM}. {name} has the shape {shape}, and got {bounds!r}.") from None
    if not (is_sound and (low < high).any()):
        raise InputError(f"The bounds of {name} must be finite and rise, unlike {bounds!r}.")
    is_whole = low.dtype.kind in "iu" and high.dtype.kind in "iu"
    if is_whole and max(-low.min(), high.max()) > LARGEST_INTEGER:
        raise InputError(f"Integer bounds must lie within ±{LARGEST_INTEGER:,}, unlike {name}'s.")
    numbers = (tuple(map(float, np.ravel(x))) for x in (low, high, written))
    found = Parameter(name, shape, is_whole, *numbers)
    if any(map(math.isnan, found.written)):
        raise InputError(f"The rule's {name} is NaN.")
    if is_whole and not _takes_integers(found):
        hint = "For any number between them, write them with a decimal point."
        warnings.warn(f"The bounds of {name} are integers, so it will be one. {hint}", stacklevel=1)
    return found
