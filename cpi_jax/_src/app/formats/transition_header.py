"""Finds the header of a CSV transition list, and what each of its columns holds."""

import re
from typing import NamedTuple

from cpi_jax._src.app.formats.text import TITLE_ROWS, Rows, TextFile, column_key
from cpi_jax._src.base.errors import InputError

# A column's first spellings are certain. Those after the bar count only if none of these is there.
SPELLINGS = {
    "state": "state idstatefrom | from fromstate statefrom currentstate s",
    "action": "action idaction | a",
    "next_state": "nextstate idstateto | to tostate stateto successor sprime",
    "probability": "probability | prob p",
    "reward": "reward | rewards r",
    "cost": "cost | costs",
    "terminated": "terminated | done isdone isterminated",
    "outcome": "idoutcome |",
    "model_discount": "modeldiscount |",
    "model_start_share": "modelstartshare |",
    "start_weight": "startweight |",
    "restart_weight": "restartweight |",
    "state_mark": "statemark |",
}
NEEDED = "state", "action", "next_state", "probability"
FEATURE = "state_feature_"


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]  # Up to the last that has a name.
    places: dict[str, int]

    @property
    def unused(self) -> list[int]:
        """Without a first column that has no heading, which is the row names of pandas or R."""
        first = not self.cells[0]
        return [at for at in range(first, len(self.cells)) if at not in self.places.values()]


def find_header(file: TextFile) -> Header:
    rows, top = next(file.readings(_header_among, TITLE_ROWS + 1))
    cells, line = rows.header(top), rows.lines[top]
    return Header(rows.delimiter, line, cells, _places(line, cells, _matches(cells)))


def _header_among(rows: Rows) -> tuple[Rows, int]:
    if (top := rows.first(lambda row: not _missing(_matches(row)))) is not None:
        return rows, top
    line, cells = max(zip(rows.lines, rows.cells, strict=True), key=lambda r: len(_matches(r[1])))
    raise InputError(
        f"No column is named {_missing(_matches(cells))[0]}. A transition list needs a header "
        f"with state, action, next_state, probability and reward. Line {line} has: "
        f"{', '.join(cells)[:200]!r}."
    )


def _matches(cells: list[str]) -> dict[str, list[int]]:
    keys, found = list(map(column_key, cells[:10_000])), {}
    for name, spellings in SPELLINGS.items():
        sure, likely = (
            [place for place, key in enumerate(keys) if key in part.split()]
            for part in spellings.split("|")
        )
        if sure or likely:
            found[name] = sure or likely
    for place, key in enumerate(keys):
        if feature := re.fullmatch(r"statefeature(\d{1,6})", key):
            found.setdefault(f"{FEATURE}{int(feature[1])}", []).append(place)
    return found


def _missing(found: dict[str, list[int]]) -> list[str]:
    paid = found.keys() & {"reward", "cost"}
    return [name for name in NEEDED if name not in found] + ["reward or cost"] * (not paid)


def _places(line: int, cells: list[str], found: dict[str, list[int]]) -> dict[str, int]:
    for name, places in found.items():
        if len(places) > 1:
            raise InputError(f"Line {line}: the header has {len(places)} columns for {name}.")
    if "reward" in found and "cost" in found:
        raise InputError(
            f"Line {line}: there is both a reward and a cost column. Combine them, or rename the "
            "one that is not to be used."
        )
    return {name: places[0] for name, places in found.items()}
