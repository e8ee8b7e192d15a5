"""Reads CSV transition lists: one outcome on each row. docs/tables.md describes them."""

import collections
import difflib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.labels import Positions, Spellings
from cpi_jax._src.app.formats.numbers import Column, Numbers
from cpi_jax._src.app.formats.text import (
    TextFile,
    check_unused,
    cleaned,
    column_key,
    trimmed,
    warn_of_unused,
)
from cpi_jax._src.app.formats.transition_header import FEATURE, Header, find_header
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.world.build import Listing, Outcomes, check_size
from cpi_jax._src.world.table import Label

TRUTH = dict.fromkeys("true t yes y 1 1.0 1,0 wahr vrai verdadero".split(), True)  # noqa: SIM905
TRUTH |= dict.fromkeys(["", *"false f no n 0 0.0 0,0 falsch faux falso".split()], False)  # noqa: SIM905

Columns = dict[str, np.ndarray]
MOST_COMPARED = 100


def read_transitions(
    path: Path,
    *,
    outcome: Label | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Listing:
    file = TextFile(path, encoding)
    header = find_header(file)
    exported = "model_discount" in header.places
    states, actions, models = (Spellings(n, exported) for n in ("state", "action", "idoutcome"))
    spellings = {"state": states, "next_state": states, "action": actions, "outcome": models}
    columns = _read_columns(file, header, spellings, Numbers(header.delimiter, decimal))
    columns = _one_model(columns, models, outcome)

    state_labels = _relabel(columns, ["state", "next_state"], states)
    action_labels = _relabel(columns, ["action"], actions)
    paid = "cost" if "cost" in columns else "reward"
    extras = _extras(columns, len(state_labels))
    described = np.bincount(columns["state"], minlength=len(state_labels)) > 0
    columns = _transitions_only(columns, paid)
    terminated = columns.get("terminated", np.zeros(len(columns[paid]), bool))
    lines = columns["line"]
    _refuse_dead_ends(columns, ~terminated & ~described[columns["next_state"]], state_labels)
    parts = (columns[name] for name in ("state", "action", "next_state", "probability", paid))
    return Listing(
        Outcomes(*parts, terminated),  # type: ignore[call-arg]
        state_labels,
        action_labels,
        costs=paid == "cost",
        locate=lambda row: f"line {lines[row]}",
        **extras,
    )


def _read_columns(
    file: TextFile, header: Header, spellings: dict[str, Spellings], numbers: Numbers
) -> Columns:
    """Labels as codes and the rest as numbers, a block at a time, so that no text piles up."""
    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    numeric, count = [name for name in header.places if name not in [*spellings, "terminated"]], 0
    for lines, cells in _cells(file, header):
        check_size(0, count := count + len(lines))
        parts["line"].append(lines)
        for name in filter(cells.__contains__, spellings):
            parts[name].append(spellings[name].coded(cells[name]))
        if "terminated" in cells:
            parts["terminated"].append(_flags(cells["terminated"], lines))
        columns = [
            Column(n, cells[n], lines, n == "probability", header.cells[header.places[n]])
            for n in numeric
        ]
        for name, values in zip(numeric, numbers.read(columns, blank=np.nan), strict=True):
            parts[name].append(values)
    if not count:
        raise InputError("Expected a header and at least one transition.")
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def _cells(file: TextFile, header: Header) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    unused: dict[int, set[str]] = {at: set() for at in header.unused}
    for lines, block in file.blocks(header.delimiter):
        kept = lines > header.line
        chances = block[:, header.places["probability"]]
        odd = (chances < ".") | (chances >= ":")  # It does not begin as a number does.
        if "#" in "".join(block[:, 0]):
            odd |= np.array(["#" in cell for cell in block[:, 0]])
        odd |= (block[:, len(header.cells) :] != "").any(1)
        for place in np.flatnonzero(kept & odd):
            kept[place] = _is_data(trimmed(block[place]), lines[place], header)
        lines, block = (lines, block) if kept.all() else (lines[kept], block[kept])
        for at, seen in unused.items():
            seen.update(block[:, at] if len(seen) <= len(TRUTH) else ())
        if len(lines):
            yield lines, {name: block[:, at] for name, at in header.places.items()}
    for at, seen in unused.items():
        flags = {(TRUTH | {"x": True, "na": False}).get(cleaned(cell).lower()) for cell in seen}
        check_unused(header.cells[at] or f"column {at + 1}", True in flags and None not in flags)
    warn_of_unused([header.cells[at] for at in unused])


def _is_data(row: list[str], line: int, header: Header) -> bool:
    """False for a blank row, a comment or the header again."""
    width, comment = len(header.cells), "".join(row[:1]).startswith("#")
    if not re.search(r"\d", "".join(row[header.places["probability"] :][:1])):
        again = list(map(column_key, row[:width])) == list(map(column_key, header.cells))
        if comment or again or not row:
            return False
    if comment and 0 in header.places.values():
        raise InputError(
            f"Line {line} begins with #. If it is a comment, remove it. If {row[0]!r} is a "
            "name, put an apostrophe before it."
        )
    if len(row) > width:
        raise InputError(
            f"Line {line} has {len(row)} cells, but the header has {width}. A name or number "
            f"that holds {header.delimiter!r} needs quotes."
        )
    return True


def _flags(cells: np.ndarray, lines: np.ndarray) -> np.ndarray:
    meaning = {cell: TRUTH.get(cleaned(cell).lower()) for cell in dict.fromkeys(cells)}
    for cell, flag in meaning.items():
        if flag is None:
            line = lines[cells == cell][0]
            raise InputError(f"Line {line}: terminated is {cell!r}, not true or false.")
    return np.fromiter(map(meaning.get, cells), bool, len(cells))


def _one_model(columns: Columns, spellings: Spellings, outcome: Label | None) -> Columns:
    if "outcome" not in columns:
        if outcome is not None:
            raise InputError("An outcome was asked for, but there is no idoutcome column.")
        return columns
    models = _relabel(columns, ["outcome"], spellings)
    _refuse_blank(columns, "idoutcome", columns["outcome"] < 0)
    if outcome is None and len(models) == 1:
        return columns
    chosen = Positions("idoutcome", models).find(str(outcome))
    if outcome is None or chosen is None:
        raise InputError(
            f"The idoutcome column stacks {len(models)} models, from {models[0]} to {models[-1]}. "
            f"Choose one with the outcome option, as in FILE.csv,outcome={models[0]}."
        )
    return {name: column[columns["outcome"] == chosen] for name, column in columns.items()}


def _relabel(columns: Columns, names: list[str], spellings: Spellings) -> list[Any]:
    """The labels that these columns use. Their codes become positions among those."""
    labels, position = spellings.labels()
    used = np.zeros(len(labels) + 1, bool)
    for name in names:
        used[position[columns[name]]] = True
    renumbered = np.append(np.cumsum(used[:-1]) - 1, -1).astype(np.int32)[position]
    columns.update({name: renumbered[columns[name]] for name in names})
    return [label for label, kept in zip(labels, used, strict=False) if kept]


def _extras(columns: Columns, num_states: int) -> dict[str, Any]:
    """What the optional columns say of the model and its states. A blank cell says nothing."""
    _refuse_blank(columns, "state", columns["state"] < 0)
    whole = functools.partial(_agreed, columns, owner=0 * columns["state"], size=1)
    by_state = functools.partial(_agreed, columns, owner=columns["state"], size=num_states)
    found: dict[str, Any] = {}
    for name in ("discount", "start_share"):
        if f"model_{name}" in columns and not np.isnan(value := whole(f"model_{name}")[0]):
            found[name] = value
    for name in ("start", "restart"):
        if f"{name}_weight" in columns:
            found[name] = np.nan_to_num(by_state(f"{name}_weight"), posinf=np.inf, neginf=-np.inf)
    if "state_mark" in columns:
        found["terminal"] = by_state("state_mark") > 0
    features = [name for name in columns if name.startswith(FEATURE)]
    if features := sorted(features, key=lambda name: (len(name), name)):
        found["features"] = np.column_stack(list(map(by_state, features)))
    return found


def _agreed(columns: Columns, name: str, owner: np.ndarray, size: int) -> np.ndarray:
    given, values = ~np.isnan(columns[name]), np.full(size, np.nan)
    values[owner[given]] = columns[name][given]
    if (clash := given & (values[owner] != columns[name])).any():
        raise InputError(f"Line {columns['line'][clash.argmax()]}: another row has another {name}.")
    return values


def _transitions_only(columns: Columns, paid: str) -> Columns:
    """Without the rows that only describe a state, by its `state_mark`."""
    bare = (columns["action"] < 0) & (columns["next_state"] < 0)
    bare &= np.isnan(columns["probability"]) & np.isnan(columns[paid])
    if "state_mark" in columns and bare.any():
        columns = {name: column[~bare] for name, column in columns.items()}
    for name in ("action", "next_state"):
        _refuse_blank(columns, name, columns[name] < 0)
    return columns


def _refuse_dead_ends(columns: Columns, unmarked: np.ndarray, states: list[Any]) -> None:
    """A successor with no rows is terminal, unless the file marks ends or it seems mistyped."""
    rows = np.flatnonzero(unmarked & (columns["probability"] > 0))
    firsts = np.unique(columns["next_state"][rows], return_index=True)[1]
    words = {_letters(states[place]) for place in np.unique(columns["state"])} if len(rows) else ()
    for row in rows[firsts[:MOST_COMPARED]]:
        state = states[columns["next_state"][row]]
        word = _letters(state)
        alike = word not in words and difflib.get_close_matches(word, words, 1, 0.75)
        if alike or "terminated" in columns:
            raise InputError(
                f"Line {columns['line'][row]} leads to {state!r}, which has no rows of its own. "
                "If it is mistyped, correct it. If the episode ends there, write true in a column "
                "named terminated."
            )


def _letters(label: Any) -> str:
    return "".join(filter(str.isalpha, str(label)))


def _refuse_blank(columns: Columns, name: str, blank: np.ndarray) -> None:
    if blank.any():
        raise InputError(f"Line {columns['line'][blank.argmax()]} has no {name}.")
