"""Files with something for each state of a table: a policy, or weights."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.archives import read_array
from cpi_jax._src.app.formats.files import write_rows
from cpi_jax._src.app.formats.labels import Positions
from cpi_jax._src.app.formats.numbers import Column, Numbers, parse
from cpi_jax._src.app.formats.text import (
    Rows,
    TextFile,
    column_key,
    naming,
    warn_of_unused,
)
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.world.table import Label, TabularMDP, require_table, state_distribution

STATE_NAMES, ACTION_NAMES = ("state", "idstate", "idstatefrom"), ("action", "idaction", "policy")
WEIGHT_NAMES = "weight", "weights", "probability", "prob", "p"


class _Rows(Rows):
    def header_with(self, *names: Sequence[str]) -> int | None:
        return self.first(lambda row: all(_place(row, each) is not None for each in names))

    def column(self, place: int) -> list[str]:
        return [row[place] if place < len(row) else "" for row in self.cells]

    def numbers(
        self,
        name: str,
        places: Iterable[int],
        header: Sequence[str] = (),
        blank: float | None = None,
    ) -> np.ndarray:
        columns = [
            Column(
                name, self.column(p), self.lines, name == "probability", header[p] if header else ""
            )
            for p in places
        ]
        return np.column_stack(Numbers(self.delimiter).read(columns, blank))

    def under_header(self, top: int) -> tuple[list[str], "_Rows"]:
        """The header and the rows below it, without the row names that pandas and R add."""
        header, body = self.header(top), self.from_row(top + 1)
        body.check_width(len(header))
        if header[0] or _place(header, STATE_NAMES) is None:
            return header, body
        return header[1:], body._replace(cells=[row[1:] for row in body.cells])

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

    Args:
        path: the file.
        table: the model whose states and actions it names.

    Returns:
        `[states, actions]`, in float64.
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

    Args:
        path: the file.
        table: the model whose states it names.

    Returns:
        `[states]`, scaled to sum to 1.
    """
    table = require_table(table, "A file of weights")
    with naming(path := Path(path)):
        weights = _read(path, lambda rows: _weights(rows, table))
        return state_distribution("The state", np.atleast_1d(weights.squeeze()), table.num_states)


def write_policy(
    path: Path, states: Sequence[Label], actions: Sequence[Label], probabilities: np.ndarray
) -> None:
    """One row for each state and action that the policy takes, and each step if it has those."""
    places = np.nonzero(probabilities)
    *step, state, action = (place.tolist() for place in places)
    named = (states[place] for place in state), (actions[place] for place in action)
    header = ["step"] * len(step) + ["state", "action", "probability"]
    write_rows(path, header, zip(*step, *named, probabilities[places].tolist(), strict=True))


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
    found = list(TextFile(path).readings(lambda rows: interpret(_Rows(*rows))))
    if not all(np.array_equal(found[0], other, equal_nan=True) for other in found):
        raise InputError("Its commas could be decimal marks or separate cells. Add a header.")
    return found[0]


def _policy(rows: _Rows, table: TabularMDP) -> np.ndarray:
    actions = Positions("action", table.actions)

    def heads_columns(row: list[str]) -> bool:
        named = any(actions.find(cell) is not None for cell in row[1:])
        return named and column_key(row[0]) in (*STATE_NAMES, "")

    if (top := rows.header_with(STATE_NAMES, ACTION_NAMES)) is not None:
        return _long_policy(*rows.under_header(top), table)
    if (top := rows.first(heads_columns)) is not None:
        return _wide_policy(*rows.under_header(top), rows.lines[top], table, labelled=True)
    rows = _below_title(rows)
    first, numbered = list(map(actions.find, rows.cells[0])), all(map(_is_number, rows.cells[0]))
    in_order = first == list(range(table.num_actions))
    # Numbered actions look like probabilities, so their header shows only as a row too many.
    if len(rows.cells) == table.num_states + 1 and (in_order or not numbered):
        return _wide_policy(*rows.under_header(0), rows.lines[0], table, labelled=False)
    if not numbered and len(rows.cells[0]) > 1 and not any(map(_is_number, rows.cells[0])):
        raise InputError(
            f"Line {rows.lines[0]}: expected a header with state and action, a header with state "
            f"and the actions' names, or {table.num_states:,} rows of probabilities."
        )
    if rows.cells[0] == list(map(str, table.actions)) and not table.earning[-1]:
        raise _header_or_row(rows)
    return _matrix(rows, table.num_actions)


def _long_policy(header: list[str], body: _Rows, table: TabularMDP) -> np.ndarray:
    if _place(header, ["step"]) is not None:
        raise InputError("This policy depends on the step. Give the run's folder instead.")
    places = [_only_place(header, names) for names in (STATE_NAMES, ACTION_NAMES, WEIGHT_NAMES)]
    state = body.positions(Positions("state", table.states), places[0])
    action = body.positions(Positions("action", table.actions), places[1])
    policy = np.zeros(table.mask.shape)
    if places[2] is None:
        body.check_unique(state, "state, and there is no probability column")
        policy[state, action] = 1
    else:
        body.check_unique(state * table.num_actions + action, "state and action")
        policy[state, action] = body.numbers("probability", places[2:], header)[:, 0]
    warn_of_unused([cell for place, cell in enumerate(header) if place not in places])
    return policy


def _wide_policy(
    header: list[str], body: _Rows, line: int, table: TabularMDP, labelled: bool
) -> np.ndarray:
    actions, state = Positions("action", table.actions), np.arange(table.num_states)
    action = [actions.of(cell, line) for cell in header[labelled:]]
    if len(set(action)) < len(action):
        raise InputError(f"Line {line} names an action twice.")
    if labelled:
        state = body.positions(Positions("state", table.states), 0)
        body.check_unique(state, "state")
    policy, places = np.zeros(table.mask.shape), range(labelled, len(header))
    policy[state[:, None], action] = body.numbers("probability", places, blank=0)
    return policy


def _matrix(rows: _Rows, width: int) -> np.ndarray:
    body = _below_title(rows)
    body.check_width(width)
    return body.numbers("probability", range(width))


def _weights(rows: _Rows, table: TabularMDP) -> np.ndarray:
    states, header = Positions("state", table.states), ["", ""]
    if (top := rows.header_with(STATE_NAMES)) is not None:
        header, body = rows.under_header(top)
        label, weight = _only_place(header, STATE_NAMES), _only_place(header, WEIGHT_NAMES)
        if weight is None and len(header) != 2:
            raise InputError(f"Line {rows.lines[top]}: expected a column named weight.")
        weight = 1 - label if weight is None else weight
    else:
        body, label, weight = _one_state_a_row(_below_title(rows), states), 0, 1
        if all(len(row) == 1 for row in body.cells):
            weights = body.numbers("weight", [0])[:, 0]
            if len(weights) != table.num_states:
                raise InputError(
                    f"It has {len(weights):,} weights for {table.num_states:,} states."
                )
            return weights
        body.check_width(2)
    state, weights = body.positions(states, label), np.zeros(table.num_states)
    body.check_unique(state, "state")
    weights[state] = body.numbers("weight", [weight], header)[:, 0]
    return weights


def _one_state_a_row(rows: _Rows, states: Positions) -> _Rows:
    """Weights that have no header named state, turned upright if they lie along a row."""
    first, *others = rows.cells
    if len(first) == 2 and not first[0]:  # The header that pandas gives a Series.
        return rows.from_row(1)
    named = len(others) == 1 and not any(map(_is_number, first)) and all(map(_is_number, others[0]))
    if named or (not others and all(map(_is_number, first))):
        if len(first) != len(rows.cells[-1]):
            raise InputError(f"Line {rows.lines[-1]} needs {len(first)} cells, like the one above.")
        return _Rows(
            rows.delimiter, rows.lines[:1] * len(first), [*map(list, zip(*rows.cells, strict=True))]
        )
    if len(first) == 2 and states.find(first[0]) is None and not any(map(_is_number, first)):
        raise InputError(
            f"Line {rows.lines[0]}: expected a state and a weight, or those two words."
        )
    if first == ["0", "1"] and all((parse(row[-1], ".") or 0) < 1 for row in others):
        raise _header_or_row(rows)
    return rows


def _header_or_row(rows: _Rows) -> InputError:
    return InputError(
        f"Line {rows.lines[0]} could be a header or the first state's row. If it is a row, write "
        "its 1 as 1.0. If not, give the file a column headed state."
    )


def _below_title(rows: _Rows) -> _Rows:
    """A title has words, in the first column only."""
    return rows.from_row(rows.first(lambda row: len(row) > 1 or _is_number(row[0])) or 0)


def _is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def _place(row: list[str], names: Sequence[str]) -> Any:
    """Where `row` has the first of `names` that it has, or None."""
    keys = list(map(column_key, row))
    return next((keys.index(name) for name in names if name in keys), None)


def _only_place(header: list[str], names: Sequence[str]) -> Any:
    if sum(column_key(cell) in names for cell in header) > 1:
        raise InputError(f"The header has more than one column for the {names[0]}.")
    return _place(header, names)
