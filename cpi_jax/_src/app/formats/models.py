"""Reads and writes tables, in the format that the file's name implies."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.files import make_folder, write_rows
from cpi_jax._src.app.formats.npz import read_npz, write_npz
from cpi_jax._src.app.formats.text import cleaned, naming
from cpi_jax._src.app.formats.transition_header import FEATURE
from cpi_jax._src.app.formats.transitions import read_transitions
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.world.build import Listing, Outcomes, usual_start, usual_terminal
from cpi_jax._src.world.table import Label, TabularMDP, require_table, successor

ROWS_AT_ONCE = 2**16


def read_model(
    path: str | os.PathLike[str],
    *,
    discount: float | None = None,
    outcome: Label | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    layout: str | None = None,
) -> TabularMDP:
    """The table in a CSV transition list or an `.npz` file. docs/tables.md describes both.

    Args:
        path: the file. A CSV file may be compressed.
        discount: needed unless the file has one.
        outcome: which model to take from a CSV file that stacks several in `idoutcome`.
        decimal: "point" or "comma", for a CSV file whose numbers leave it open.
        encoding: a CSV file's, unless it is Unicode or Windows-1252.
        layout: "ASS" or "SAS", for arrays whose shape fits both.

    Returns:
        The table, with the file's labels in order.
    """
    options = {"outcome": outcome, "decimal": decimal, "encoding": encoding, "layout": layout}
    with naming(path := Path(path)):
        listing = read_listing(path, {k: v for k, v in options.items() if v is not None})
        discount = listing.discount if discount is None else discount
        if discount is None:
            raise InputError("It has no discount of its own. Give one, such as discount=0.99.")
        return listing.build(discount)


def read_listing(path: Path, options: dict[str, Any]) -> Listing:
    is_npz = path.suffix.lower() == ".npz"
    known = ["layout"] if is_npz else ["outcome", "decimal", "encoding"]
    for name in options.keys() - known:
        raise InputError(f"Unknown option {name!r}. Such a file takes: {', '.join(known)}.")
    return read_npz(path, **options) if is_npz else read_transitions(path, **options)


def write_model(table: TabularMDP, path: str | os.PathLike[str]) -> None:
    """Write a `.csv` or `.npz` file from which `read_model` gives the same table.

    Args:
        table: one with a discount, and no horizon or average.
        path: its ending decides the format. A file of that name is replaced.
    """
    path, listing = Path(path), _listing_of(require_table(table, "Writing a model"))
    if path.suffix.lower() not in (".csv", ".npz"):
        raise InputError(f"{path}: the name must end in .csv or .npz.")
    if not table.is_as_in_the_paper:
        raise InputError(
            "A model file keeps a discount, but no horizon, average or kind of evidence. Write the "
            "table without those, and give them again when you read it."
        )
    make_folder(path.parent)
    if path.suffix.lower() == ".npz":
        return write_npz(listing, path)
    for label in (*listing.states, *listing.actions):
        kept = isinstance(label, str) and label and label == cleaned(label) and label.isprintable()
        if isinstance(label, str | tuple) and not kept:
            raise InputError(f"A CSV file would not keep the label {label!r} as it is. Use .npz.")
    extras = _state_columns(table, listing)
    whole = {"model_discount": listing.discount, "model_start_share": listing.start_share}
    whole = {name: value for name, value in whole.items() if value is not None}
    paid = "cost" if listing.costs else "reward"
    header = "state", "action", "next_state", "probability", paid, "terminated", *extras, *whole

    def rows() -> Iterator[list[Any]]:
        described: set[int] = set()
        for state, *cells in _rows(table, listing, bare="state_mark" in extras):
            new = state not in described
            own = [column[state] if new else None for column in extras.values()]
            yield [
                listing.states[state],
                *cells,
                *own,
                *(None if described else v for v in whole.values()),
            ]
            described.add(state)

    return write_rows(path, header, rows())


def _listing_of(table: TabularMDP) -> Listing:
    """The shortest listing that gives `table` again."""
    state, action = np.divmod(table.pair, table.num_actions)
    reward = 0 - table.reward if table.costs else table.reward
    next_state, ended = successor(table.destination), table.destination < 0
    listed = Outcomes(state, action, next_state, table.probability, reward, ended)
    listed = listed[(table.probability > 0) & ~table.idle[state]]
    # Building marks the ways into a state that absorbs and pays nothing. It will again.
    absorbing = listed.absorbing(table.num_states) & ~table.terminal
    listed = dataclasses.replace(
        listed, terminated=listed.terminated & ~absorbing[listed.next_state]
    )

    def unless_usual(found: np.ndarray, usual: np.ndarray) -> np.ndarray | None:
        return None if np.array_equal(found, usual) else found

    return Listing(
        listed,
        table.states,
        table.actions,
        costs=table.costs,
        discount=float(table.discount),
        start_share=float(table.start_share) or None,
        start=unless_usual(table.start, usual_start(table.terminal)),
        restart=unless_usual(table.restart, usual_start(table.terminal)),
        terminal=unless_usual(table.terminal, usual_terminal(listed, table.num_states)),
        features=table.features,
    )


def _state_columns(table: TabularMDP, listing: Listing) -> dict[str, list[Any]]:
    columns = {"start_weight": listing.start, "restart_weight": listing.restart}
    if listing.features is not None:
        columns |= {f"{FEATURE}{place}": row for place, row in enumerate(listing.features.T)}
    columns = {name: column for name, column in columns.items() if column is not None}
    # A state with no transitions needs a row of its own only if something must be said of it.
    mentioned = np.isin(np.flatnonzero(table.idle), listing.outcomes.next_state).all()
    said = any(column[table.idle].any() or FEATURE in name for name, column in columns.items())
    if listing.terminal is not None or not mentioned or (said and table.idle.any()):
        columns["state_mark"] = table.terminal.astype(int)
    return {name: column.tolist() for name, column in columns.items()}


def _rows(table: TabularMDP, listing: Listing, bare: bool) -> Iterator[tuple[Any, ...]]:
    """A state's position, and then the cells of one outcome."""
    listed, states, actions = listing.outcomes, listing.states, listing.actions
    for start in range(0, len(listed.state), ROWS_AT_ONCE):
        columns = (
            column[start : start + ROWS_AT_ONCE].tolist() for column in vars(listed).values()
        )
        for state, action, after, probability, reward, ended in zip(*columns, strict=True):
            yield state, actions[action], states[after], probability, reward, str(ended).lower()
    first, forbidding = int(listed.state[0]), np.inf if listing.costs else -np.inf
    for action in np.setdiff1d(np.arange(len(actions)), listed.action):  # Allowed nowhere.
        yield first, actions[action], states[first], 1.0, forbidding, "false"
    for state in np.flatnonzero(table.idle & bare).tolist():
        yield state, None, None, None, None, None
