"""The states and actions that a file's cells name."""

import collections
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.files import unmarked
from cpi_jax._src.app.formats.text import cleaned
from cpi_jax._src.base.errors import InputError, check_choice
from cpi_jax._src.world.table import Label

_NUMBER = re.compile(r"[+-]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE = re.compile(r"(-?\d+([.,]00?)?)?")


class Spellings:
    """Gives each distinct cell a code as a file is read, and the codes labels at its end.

    In a file that was `exported`, names that differ only in case or spacing were meant to.
    """

    def __init__(self, noun: str, exported: bool) -> None:
        self._noun, self._exported = noun, exported
        self._codes: dict[str, int] = collections.defaultdict(itertools.count().__next__)

    def coded(self, cells: np.ndarray) -> np.ndarray:
        return np.fromiter(map(self._codes.__getitem__, cells), np.int32, len(cells))

    def labels(self) -> tuple[list[Any], np.ndarray]:
        """The sorted labels, as numbers if all are, and each code's position; −1 for a blank."""
        cells = list(map(cleaned, self._codes))
        if all(map(_WHOLE.fullmatch, cells)):
            cells = [cell.replace(",", ".") for cell in cells]
        names = list(filter(None, dict.fromkeys(cells)))
        numbers = list(map(number_in, names))
        if None in numbers:
            self._refuse_twins_among(names)
            meaning: dict[str, Any] = {name: unmarked(name) for name in names}
            self._check_near_twins(list(dict.fromkeys(meaning.values())))
        else:
            meaning = dict(zip(names, numbers, strict=True))
            self._refuse_twins(meaning)
        labels = sorted(set(meaning.values()))
        position = {label: place for place, label in enumerate(labels)}
        return labels, np.array([position[meaning[c]] if c else -1 for c in cells], np.int32)

    def _refuse_twins(self, numbers: dict[str, Any]) -> None:
        """1 and 1.0 are one label. Whether 1.1 and 1.10, or 1 and 01, are is anyone's guess."""
        first: dict[Any, str] = {}
        for name, number in numbers.items():
            twin = first.setdefault(number, name)
            if twin != name and re.sub(r"\.0*$", "", twin) != re.sub(r"\.0*$", "", name):
                raise self._twins(twin, name)

    def _refuse_twins_among(self, names: list[str]) -> None:
        """A whole number that is also spelt with decimals or a thousands separator."""
        known = set(names)
        for name in filter(re.compile(r"-?\d[\d., ]*").fullmatch, names):
            plain = re.sub(r"[.,]0+$", "", name), re.sub(r"[., ](?=\d{3}(\D|$))", "", name)
            for twin in known.intersection(plain) - {name}:
                raise self._twins(twin, name)

    def _twins(self, one: str, other: str) -> InputError:
        return InputError(
            f"The {self._noun}s {one!r} and {other!r} are the same number. Spell them alike if "
            f"they are one {self._noun}, or give them names if they are two."
        )

    def _check_near_twins(self, names: list[str]) -> None:
        first: dict[Any, str] = {}
        for name in names:
            number = number_in(name)
            twin = first.setdefault(
                "".join(name.casefold().split()) if number is None else number, name
            )
            if twin != name and not self._exported:
                raise InputError(
                    f"The {self._noun}s {twin!r} and {name!r} are nearly the same. Spell them "
                    f"alike if they are one {self._noun}, or less alike if they are two."
                )
            if twin != name:
                warnings.warn(f"{twin!r} and {name!r} are read as two {self._noun}s.", stacklevel=1)
                return


class Positions:
    """Finds a model's states or actions by the text of a cell."""

    def __init__(self, noun: str, labels: Sequence[Label]) -> None:
        self._noun, self._known = noun, {label: place for place, label in enumerate(labels)}
        self._tuples = {_packed(str(k)): v for k, v in self._known.items() if isinstance(k, tuple)}

    def find(self, cell: str) -> int | None:
        text = cleaned(cell)
        found = self._known.get(unmarked(text), self._tuples.get(_packed(text)))
        return self._known.get(number_in(text)) if found is None else found  # type: ignore[arg-type]

    def of(self, cell: str, line: int | None = None) -> int:
        if (found := self.find(cell)) is not None:
            return found
        try:
            check_choice(self._noun, cleaned(cell), map(str, itertools.islice(self._known, 10_000)))
        except InputError as error:
            raise InputError(f"Line {line}: " * (line is not None) + str(error)) from None
        raise InputError(f"The model has no {self._noun} {cell!r}.")


def _packed(text: str) -> str:
    return text.replace(", ", ",")


def number_in(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text):
        return None
    if (digits := re.sub(r"\.0*$", "", text)).lstrip("+-").isdigit():
        return int(digits)
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
