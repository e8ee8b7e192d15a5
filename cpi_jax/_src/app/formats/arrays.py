"""Tables from transition and reward arrays, in pymdptoolbox's and QuantEcon's layouts."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from cpi_jax._src.base.errors import InputError, check_choice, warn_of_no_effect
from cpi_jax._src.world.build import Listing, Outcomes, check_size
from cpi_jax._src.world.table import TabularMDP

LAYOUTS = {"ass": "ASS", "sas": "SAS", "pymdptoolbox": "ASS", "quantecon": "SAS"}


def from_arrays(
    transitions: Any,
    rewards: Any,
    *,
    discount: float,
    layout: str | None = None,
    pairs: tuple[Any, Any] | None = None,
    mask: Any = None,
    terminal: Any = None,
    start: Any = None,
    restart: Any = None,
    costs: bool = False,
) -> TabularMDP:
    """A table from dense or SciPy sparse arrays, which are left unchanged.

    Args:
        discount: γ.
        transitions: of shape (A, S, S) or (S, A, S), or a list of matrices along the first axis.
            With `pairs`, (L, S). Otherwise a matrix stands for its first two axes merged.
        rewards: of shape (S, A), or (S,) by the present state, or shaped like `transitions`. With
            `pairs`, (L,) or (L, S). A reward of −∞ forbids the action.
        layout: "ASS" or "pymdptoolbox"; "SAS" or "quantecon". It is needed if the shape fits both.
        pairs: the state and the action of each of the L rows.
        mask: (S, A), the allowed actions. A state that has none is terminal.
        terminal: (S,), True for states where the episode is over. Their rows are not read.
        start, restart: weights by state. Default: uniform over the states that are not terminal.
        costs: `rewards` are costs, to be minimised.

    Returns:
        A table whose states and actions are numbered from 0.
    """
    if layout is not None and pairs is not None:
        warn_of_no_effect("layout", "pairs say what each row is")
    listing = array_listing(transitions, rewards, layout, pairs, mask, terminal, costs)
    return dataclasses.replace(listing, start=start, restart=restart).build(discount)


def array_listing(
    transitions: Any,
    rewards: Any,
    layout: str | None,
    pairs: Any,
    mask: Any,
    terminal: Any,
    costs: bool,
) -> Listing:
    moves, shape = _matrix("transitions", transitions)
    states = shape[-1]
    if layout is not None:
        layout = LAYOUTS[check_choice("layout", str(layout).lower(), LAYOUTS)]
    state, action, actions = _rows(shape, layout) if pairs is None else _pairs(pairs, shape)
    allowed = np.ones(len(state), bool)
    if mask is not None:
        allowed &= _flags("mask", mask, (states, actions))[state, action]
    if terminal is not None:
        allowed &= ~_flags("terminal", terminal, (states,))[state]

    # A row with no entry gets one of probability 0, so that it is checked like any other.
    by_row = _row_rewards(rewards, shape, state, action, (states, actions), pairs is not None)
    forbidden = allowed & (by_row == (np.inf if costs else -np.inf))
    entries = scipy.sparse.coo_array(moves)
    kept = (allowed & ~forbidden)[entries.row] & (entries.data != 0)
    empty = np.flatnonzero(allowed & (np.bincount(entries.row[kept], minlength=len(state)) == 0))
    row, column = np.append(entries.row[kept], empty), np.append(entries.col[kept], state[empty])
    probability = np.append(entries.data[kept].astype(np.float64), np.zeros(len(empty)))
    paid = by_row[row] if by_row is not None else _entry_rewards(rewards, shape, row, column)
    outcomes = Outcomes(
        state[row], action[row], column, probability, paid, np.zeros(len(row), bool)
    )
    return Listing(
        outcomes, range(states), range(actions), costs, locate=lambda i: f"next state {column[i]}"
    )


def _matrix(name: str, given: Any) -> tuple[Any, tuple[int, ...]]:
    """`given` with all but its last axis merged, and its own shape."""
    try:
        if _is_list_of_matrices(given):
            parts = [scipy.sparse.coo_array(part) for part in given]
            if len({part.shape for part in parts}) > 1:
                raise ValueError("its matrices differ in shape")
            shape = (len(parts), *parts[0].shape)
            check_size(shape[0] * shape[1], sum(part.nnz for part in parts))
            array = scipy.sparse.vstack(parts)
        else:
            array = given if scipy.sparse.issparse(given) else np.asarray(given)
            shape = array.shape
        if array.dtype.kind not in "biuf" or len(shape) not in (2, 3) or 0 in shape:
            raise ValueError(f"it has shape {shape} and dtype {array.dtype}")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be real numbers in two or three axes: {error}") from None
    sparse = scipy.sparse.issparse(array)
    check_size(max(int(np.prod(shape[:-1], dtype=object)), shape[-1]), array.nnz if sparse else 0)
    if not sparse:
        check_size(0, int(np.count_nonzero(array)) * (name == "transitions"))
        array = array.astype(np.float64) if array.dtype.char not in "fd" else array
    return array.reshape(-1, shape[-1]), shape


def _is_list_of_matrices(given: Any) -> bool:
    listed = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object)
    return listed and any(scipy.sparse.issparse(x) or _is_matrix(x) for x in given)


def _is_matrix(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.ndim == 2


def _rows(shape: tuple[int, ...], layout: str | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Each row's state and action, and the number of actions."""
    states, rows = shape[-1], int(np.prod(shape[:-1]))
    actions = rows // states
    shapes = {"SAS": (states, actions, states), "ASS": (actions, states, states)}
    fitting = [n for n, s in shapes.items() if shape in (s, (s[0] * s[1], states))]
    if not fitting or (layout and layout not in fitting):
        wanted = f"the layout {layout}" if layout else "(A, S, S) or (S, A, S)"
        raise InputError(f"transitions has shape {shape}, which does not fit {wanted}.")
    if layout is None and len(fitting) == 2 and min(states, actions) > 1:
        raise InputError(
            f"transitions has shape {shape}, so either the action or the state could come first. "
            "Name the layout: ASS as in pymdptoolbox, or SAS as in QuantEcon (FILE.npz,layout=SAS)."
        )
    if (layout or fitting[0]) == "SAS":
        return *np.divmod(np.arange(rows), actions), actions
    return *np.divmod(np.arange(rows), states)[::-1], actions


def _pairs(pairs: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, int]:
    try:
        state, action = map(np.asarray, pairs)
    except (TypeError, ValueError):
        raise InputError("pairs must be two arrays: the states and the actions.") from None
    for index in (state, action):
        if len(shape) != 2 or index.shape != shape[:1] or index.dtype.kind not in "iu":
            raise InputError(
                f"pairs must be two integer arrays, one entry for each row of {shape}."
            )
    if min(state.min(), action.min()) < 0 or state.max() >= shape[1]:
        raise InputError(f"pairs must not be negative, and its states must be below {shape[1]}.")
    check_size(shape[1] * (int(action.max()) + 1), 0)
    return state.astype(np.int64), action.astype(np.int64), int(action.max()) + 1


def _flags(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    with contextlib.suppress(ValueError):
        flags = np.asarray(given.toarray() if scipy.sparse.issparse(given) else given)
        if flags.shape == shape and flags.dtype.kind in "biuf" and np.isin(flags, (0, 1)).all():
            return flags.astype(bool)
    raise InputError(f"{name} must hold True and False, in the shape {shape}.")


def _row_rewards(
    rewards: Any,
    shape: tuple[int, ...],
    state: np.ndarray,
    action: np.ndarray,
    size: tuple[int, int],
    paired: bool,
) -> Any:
    """Each row's reward, or None if rewards depend on the next state too."""
    if _is_list_of_matrices(rewards):
        return None
    if scipy.sparse.issparse(rewards):
        if rewards.shape == shape:
            return None
        rewards = rewards.toarray() if rewards.shape == size else np.empty((0, 0))
    try:
        if np.iscomplexobj(rewards := np.asarray(rewards)):
            raise TypeError("they are complex")
        if rewards.shape == shape:
            return None
        rewards = rewards.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"rewards must be an array of real numbers: {error}") from None
    if rewards.shape == () or (paired and rewards.shape == state.shape):
        return np.broadcast_to(rewards, state.shape)
    if not paired and rewards.shape in (size, size[:1]):
        return rewards[state, action] if rewards.ndim == 2 else rewards[state]
    usual = [state.shape] if paired else [size, size[:1]]
    raise InputError(
        f"rewards has shape {rewards.shape}. Expected {', '.join(map(str, usual))} or {shape}."
    )


def _entry_rewards(
    rewards: Any, shape: tuple[int, ...], row: np.ndarray, column: np.ndarray
) -> np.ndarray:
    matrix, own = _matrix("rewards", rewards)
    if own != shape:
        raise InputError(f"rewards has shape {own}, but transitions has {shape}.")
    matrix = scipy.sparse.csr_array(matrix, copy=True) if scipy.sparse.issparse(matrix) else matrix
    return np.asarray(matrix[row, column], np.float64)
