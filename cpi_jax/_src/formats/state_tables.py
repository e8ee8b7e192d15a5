"""Files with something for each state of a table: a policy, or weights."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.formats.archives import read_array
from cpi_jax._src.formats.files import write_rows
from cpi_jax._src.formats.labels import Positions
from cpi_jax._src.formats.numbers import Column, Numbers, parse
from cpi_jax._src.formats.text import DELIMITERS, TextFile, cleaned, column_key, naming
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.problem.table import Label, TabularMDP, require_table, state_distribution

STATE_NAMES, ACTION_NAMES = ("state", "idstate", "idstatefrom"), ("action", "idaction")
WEIGHT_NAMES = "weight", "weights", "probability", "prob", "p", "start", "restart"


class _Rows(NamedTuple):
    """A file's rows, without blank ones, trailing blank cells and comments."""

    delimiter: str
    lines: list[int]
    cells: list[list[str]]

    def from_row(self, place: int) -> "_Rows":
        return _Rows(self.delimiter, self.lines[place:], self.cells[place:])

    def first(self, wanted: Callable[[list[str]], Any]) -> int | None:
        return next((place for place, row in enumerate(self.cells[:100]) if wanted(row)), None)

    def header_with(self, *names: Sequence[str]) -> int | None:
        return self.first(lambda row: all(_place(row, each) is not None for each in names))

    def column(self, place: int) -> list[str]:
        return [row[place] if place < len(row) else "" for row in self.cells]

    def numbers(self, name: str, places: Iterable[int], blank: float | None = None) -> np.ndarray:
        columns = [Column(name, self.column(p), self.lines, name == "probability") for p in places]
        return np.column_stack(Numbers(self.delimiter).read(columns, blank))

    def positions(self, known: Positions, place: int) -> np.ndarray:
        return np.array(list(map(known.of, self.column(place), self.lines)), int)

    def check_width(self, width: int) -> None:
        for line, row in zip(self.lines, self.cells, strict=True):
            if len(row) > width:
                raise InputError(f"Line {line} has {len(row)} cells, but {width} were expected.")

    def check_unique(self, keys: np.ndarray, noun: str) -> None:
        repeated = np.setdiff1d(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
        if len(repeated):
            raise InputError(f"Line {self.lines[repeated[0]]} repeats an earlier row's {noun}.")


def read_policy(path: str | os.PathLike[str], table: TabularMDP) -> np.ndarray:
    """The `[states, actions]` probabilities in a `.npy` or CSV file, checked against `table`.

    A CSV file has the columns state and action, and perhaps probability; or a state column and
    one for each action; or no labels, and rows and columns in the model's order.
    """
    table = require_table(table, "A policy with labels")
    with naming(path := Path(path)):
        rows = _read(path, lambda rows: _policy(rows, table))
        return as_table(table, rows)


def read_matrix(path: Path, actions: int) -> np.ndarray:
    """Probabilities without labels, for a simulator whose observation is an integer."""
    with naming(path):
        return _read(path, lambda rows: _matrix(rows, actions))


def read_weights(path: str | os.PathLike[str], table: TabularMDP) -> np.ndarray:
    """A distribution over `table`'s states, from a `.npy` or CSV file of weights.

    A CSV file has a state and a weight on each row, or a single row or column of weights in the
    model's order. A state that it leaves out has weight 0.
    """
    table = require_table(table, "A file of weights")
    with naming(path := Path(path)):
        weights = _read(path, lambda rows: _weights(rows, table))
        return state_distribution("The file", np.atleast_1d(weights.squeeze()), table.num_states)


def write_policy(
    path: Path, states: Sequence[Label], actions: Sequence[Label], probabilities: np.ndarray
) -> None:
    """One row for each state and action that the policy takes."""
    state, action = np.nonzero(probabilities)
    rows = zip(state.tolist(), action.tolist(), probabilities[state, action].tolist(), strict=True)
    write_rows(
        path, ("state", "action", "probability"), ((states[s], actions[a], p) for s, a, p in rows)
    )


def write_schedule(
    path: Path, states: Sequence[Label], actions: Sequence[Label], schedule: np.ndarray, acting: Any
) -> None:
    places = np.flatnonzero(acting).tolist()
    rows = ((step, states[s], actions[row[s]]) for step, row in enumerate(schedule) for s in places)
    write_rows(path, ("step", "state", "action"), rows)


def _read(path: Path, interpret: Callable[[_Rows], np.ndarray]) -> np.ndarray:
    """What `interpret` makes of the file, if all the delimiters that make sense of it agree."""
    if path.suffix.lower() == ".npy":
        if (array := read_array(path)).dtype.kind not in "biuf":
            raise InputError(f"Expected numbers, not {array.dtype}.")
        return array.astype(np.float64)
    file, found = TextFile(path), []
    failures: list[tuple[float, InputError]] = []
    for delimiter in DELIMITERS:
        fit = 0.0
        try:
            rows = _rows(file, delimiter)
            # The likeliest delimiter is the rarest kind that splits most rows.
            fit = np.mean([len(row) > 1 for row in rows.cells]) * (1 + (delimiter in ";\t|"))
            found.append(interpret(rows))
        except InputError as error:
            failures.append((fit, error))
    if not found:
        raise max(failures, key=lambda failure: failure[0])[1]
    if not all(np.array_equal(found[0], other, equal_nan=True) for other in found):
        raise InputError("Its commas could be decimal marks or separate cells. Add a header.")
    return found[0]


def _rows(file: TextFile, delimiter: str) -> _Rows:
    rows = _Rows(delimiter, [], [])
    for block in file.blocks(delimiter):
        for line, row in zip(block.lines.tolist(), block.rows, strict=True):
            cells = list(map(cleaned, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (len(cells) == 1 and cells[0].startswith("# ")):
                rows.lines.append(line)
                rows.cells.append(cells)
    if not rows.cells:
        raise InputError("The file is empty.")
    return rows


def _policy(rows: _Rows, table: TabularMDP) -> np.ndarray:
    actions = Positions("action", table.actions)

    def known(cells: list[str]) -> set[int]:
        return {place for place in map(actions.find, cells) if place is not None}

    if (top := rows.header_with(STATE_NAMES, ACTION_NAMES)) is not None:
        return _long_policy(rows.from_row(top), table)
    top = rows.first(lambda row: column_key(row[0]) in (*STATE_NAMES, "") and known(row[1:]))
    if top is not None:
        return _wide_policy(rows.from_row(top), table, labelled=True)
    # Numbered actions look like probabilities, so their header shows only as a row too many.
    top = len(rows.cells) - table.num_states - 1
    if top >= 0 and len(known(rows.cells[top])) == table.num_actions:
        return _wide_policy(rows.from_row(top), table, labelled=False)
    return _matrix(rows, table.num_actions)


def _long_policy(rows: _Rows, table: TabularMDP) -> np.ndarray:
    header, body = rows.cells[0], rows.from_row(1)
    if _place(header, ["step"]) is not None:
        raise InputError("This policy depends on the step. Give the run's folder instead.")
    body.check_width(len(header))
    state = body.positions(Positions("state", table.states), _place(header, STATE_NAMES))
    action = body.positions(Positions("action", table.actions), _place(header, ACTION_NAMES))
    policy, chance = np.zeros(table.mask.shape), _place(header, WEIGHT_NAMES)
    if chance is None:
        body.check_unique(state, "state, and there is no probability column")
    body.check_unique(state * table.num_actions + action, "state and action")
    policy[state, action] = 1 if chance is None else body.numbers("probability", [chance])[:, 0]
    return policy


def _wide_policy(rows: _Rows, table: TabularMDP, labelled: bool) -> np.ndarray:
    header, body, state = rows.cells[0], rows.from_row(1), np.arange(table.num_states)
    body.check_width(len(header))
    actions = Positions("action", table.actions)
    action = [actions.of(cell, rows.lines[0]) for cell in header[labelled:]]
    if len(set(action)) < len(action):
        raise InputError(f"Line {rows.lines[0]} names an action twice.")
    if labelled:
        state = body.positions(Positions("state", table.states), 0)
        body.check_unique(state, "state")
    policy = np.zeros(table.mask.shape)
    policy[np.ix_(state, action)] = body.numbers("probability", range(labelled, len(header)), 0)
    return policy


def _matrix(rows: _Rows, width: int) -> np.ndarray:
    """Above the numbers only a title may stand, in the first column."""
    body = rows.from_row(rows.first(lambda row: len(row) > 1 or _is_number(row[0])) or 0)
    body.check_width(width)
    return body.numbers("probability", range(width))


def _weights(rows: _Rows, table: TabularMDP) -> np.ndarray:
    if (top := rows.header_with(STATE_NAMES, WEIGHT_NAMES)) is not None:
        header, body = rows.cells[top], rows.from_row(top + 1)
        label, weight, width = (
            _place(header, STATE_NAMES),
            _place(header, WEIGHT_NAMES),
            len(header),
        )
    else:
        body, (label, weight, width) = _below_headings(rows, table), (0, 1, 2)
        if len(body.cells) == 1 and all(map(_is_number, row := body.cells[0])):
            body = _Rows(rows.delimiter, body.lines * len(row), [[cell] for cell in row])
        if all(len(row) == 1 for row in body.cells):
            weights = body.numbers("weight", [0])[:, 0]
            if len(weights) != table.num_states:
                raise InputError(
                    f"It has {len(weights):,} weights for {table.num_states:,} states."
                )
            return weights
    body.check_width(width)
    state, weights = (
        body.positions(Positions("state", table.states), label),
        np.zeros(table.num_states),
    )
    body.check_unique(state, "state")
    weights[state] = body.numbers("weight", [weight])[:, 0]
    return weights


def _below_headings(rows: _Rows, table: TabularMDP) -> _Rows:
    """From the first row that begins with a state or a number, or has both a name and a number."""
    states = Positions("state", table.states)

    def is_data(row: list[str]) -> bool:
        return states.find(row[0]) is not None or bool(row[0] and any(map(_is_number, row[:2])))

    return rows.from_row(rows.first(is_data) or 0)


def _is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def _place(row: list[str], names: Sequence[str]) -> Any:
    """Where `row` has the first of `names` that it has, or None."""
    keys = list(map(column_key, row))
    return next((keys.index(name) for name in names if name in keys), None)
