"""From a list of outcomes to a checked `TabularMDP`. Every source of tables comes through here."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError, check_number
from cpi_jax._src.world.alias import build_alias, build_single_alias, padded_widths
from cpi_jax._src.world.graphs import reaching
from cpi_jax._src.world.simulator import MAX_MAGNITUDE
from cpi_jax._src.world.spaces.discrete import SUM_TOLERANCE
from cpi_jax._src.world.table import (
    NEGLIGIBLE,
    Label,
    Labels,
    TabularMDP,
    state_distribution,
    tupled,
)

MAX_OUTCOMES = 60_000_000  # Even with padding, an alias table's offsets must fit 27 bits.
MAX_PAIRS = 100_000_000
FLOAT32_ROUNDING = 1e-6


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Parallel arrays, one entry per outcome. States and actions are positions in their labels."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[index] for column in vars(self).values()))

    def absorbing(self, num_states: int) -> np.ndarray:
        """The states that are never left and pay nothing."""
        resting = (self.next_state == self.state) & (self.reward == 0)
        return np.bincount(self.state[~resting], minlength=num_states) == 0


@dataclasses.dataclass(frozen=True)
class Listing:
    """A table as its source gives it: a list of outcomes, and whatever else is known about it.

    A field that is None takes its default. With `costs`, the outcomes' rewards are costs. `locate`
    names an outcome's place in the source.
    """

    outcomes: Outcomes
    states: Sequence[Label]
    actions: Sequence[Label]
    costs: bool = False
    discount: float | None = None
    start_share: float | None = None
    start: Any = None
    restart: Any = None
    terminal: np.ndarray | None = None
    features: Any = None
    locate: Callable[[int], str] = "outcome {}".format

    def build(self, discount: float) -> TabularMDP:
        """Check the outcomes and lay them out."""
        discount = check_number("discount", discount, 0, 1)
        if not len(self.outcomes.state):
            raise InputError("The model has no transitions.")
        num_states, num_actions = len(self.states), len(self.actions)
        check_size(num_states * num_actions, len(self.outcomes.state) + num_states)
        outcomes = _validated(self)
        start, restart, terminal = self.start, self.restart, self.terminal

        idle = np.bincount(outcomes.state, minlength=num_states) == 0
        absorbing = outcomes.absorbing(num_states)
        terminal = usual_terminal(outcomes, num_states) if terminal is None else terminal | idle
        uniform = usual_start(terminal)
        start = state_distribution("start", uniform if start is None else start, num_states)
        restart = state_distribution("restart", uniform if restart is None else restart, num_states)

        # Ending the episode in a state that absorbs and pays nothing changes no value.
        outcomes = _with_rests(outcomes, np.flatnonzero(idle))
        outcomes = dataclasses.replace(
            outcomes, terminated=outcomes.terminated | absorbing[outcomes.next_state]
        )
        earning = _can_earn(outcomes, num_states)
        final = outcomes.terminated | ~earning[outcomes.next_state]
        table = TabularMDP(
            discount=discount,
            labels=Labels(self.states, self.actions),
            start=start,
            restart=restart,
            starts=build_single_alias(start),
            restarts=build_single_alias(restart),
            terminal=terminal,
            idle=idle,
            earning=earning,
            costs=bool(self.costs),
            features=None,
            lasting_rewards=_span(outcomes.reward[~final], empty=(0.0, 0.0)),
            final_rewards=_span(np.append(outcomes.reward[final], [0.0] * int(final.any()))),
            **_lay_out(outcomes, num_states, num_actions),
        )
        table = table if self.features is None else table.with_features(self.features)
        return table.with_restart(self.start_share or 0.0)


def tabular(
    state: Any,
    action: Any,
    next_state: Any,
    probability: Any,
    reward: Any,
    terminated: Any = False,
    *,
    discount: float,
    start: Any = None,
    restart: Any = None,
    costs: bool = False,
) -> TabularMDP:
    """A table from parallel sequences with one entry per outcome.

    States and actions are labels (numbers, names or tuples), and are sorted. A state lacks the
    actions that have no outcome there, or that pay −∞. A state with no outcomes is terminal.

    Args:
        state, action, next_state: the labels of each outcome.
        probability, reward, terminated: each outcome's values, or one value for all.
        discount: γ.
        start, restart: weights in the order of the sorted states. Default: uniform over the
            states that are not terminal.
        costs: `reward` holds costs, to be minimised.

    Returns:
        The table. Its `states` and `actions` are the sorted labels.
    """
    listed = labelled_outcomes(state, action, next_state, probability, reward, terminated)
    return Listing(*listed, costs, start=start, restart=restart).build(discount)


def labelled_outcomes(
    state: Any, action: Any, next_state: Any, probability: Any, reward: Any, terminated: Any
) -> tuple[Outcomes, list[Label], list[Label]]:
    """The outcomes, and the sorted states and actions."""
    try:
        if np.iscomplexobj(probability) or np.iscomplexobj(reward):
            raise TypeError("they are complex")
        numbers = np.asarray(probability, np.float64), np.asarray(reward, np.float64)
        columns = np.broadcast_arrays(
            *map(_labels, (state, action, next_state)), *numbers, terminated
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The columns must have one length, and probabilities and rewards must be numbers: "
            f"{error}"
        ) from None
    check_size(0, columns[0].size)
    state, action, next_state, probability, reward, terminated = (c.ravel() for c in columns)
    if not np.isin(terminated, (0, 1)).all():
        raise InputError("terminated must be True or False for every outcome.")
    for labels in (state, action, next_state):
        if labels.dtype.kind not in "biufUO":
            raise InputError(f"Labels must be numbers or names, not {labels.dtype}.")
    states, positions = _index_labels("state", np.concatenate([state, next_state]))
    actions, action = _index_labels("action", action)
    state, next_state = np.split(positions, 2)
    outcomes = Outcomes(state, action, next_state, probability, reward, terminated.astype(bool))
    return outcomes, states, actions


def check_size(pairs: int, outcomes: int) -> None:
    """Refuse a table that is too large, before anything is allocated for it."""
    if pairs > MAX_PAIRS:
        raise InputError(f"States × actions is {pairs:,}; the limit is {MAX_PAIRS:,}.")
    if outcomes > MAX_OUTCOMES:
        raise InputError(f"The table has {outcomes:,} outcomes; the limit is {MAX_OUTCOMES:,}.")


def usual_terminal(outcomes: Outcomes, num_states: int) -> np.ndarray:
    """The states with no outcomes, or only ones that end the episode in place, for nothing."""
    going_on = np.bincount(outcomes.state[~outcomes.terminated], minlength=num_states) > 0
    return outcomes.absorbing(num_states) & ~going_on


def usual_start(terminal: np.ndarray) -> np.ndarray:
    """Uniform over the states that are not terminal, if there are any."""
    live = ~terminal | terminal.all()
    return live / live.sum()


def _labels(column: Any) -> Any:
    """NumPy would take each tuple in a sequence for a row of labels."""
    if isinstance(column, list | tuple) and tuple in map(_kind, column):
        return np.fromiter(map(tupled, column), object)
    return column


def _kind(label: Any) -> type | None:
    return tuple if isinstance(label, tuple) else None


def _index_labels(name: str, labels: np.ndarray) -> tuple[list[Label], np.ndarray]:
    try:
        if labels.dtype == object and tuple in map(_kind, labels):
            listed = list(map(tupled, labels))
            order = sorted(set(listed), key=lambda label: (_kind(label) is None, label))
            places = {label: place for place, label in enumerate(order)}
            return order, np.array([places[label] for label in listed])
        unique, positions = np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError(f"{name} labels must be all numbers or all names.") from None
    if unique.dtype.kind == "f" and not np.isfinite(unique).all():
        raise InputError(f"A {name} label is NaN or infinite.")
    return unique.tolist(), positions


def _validated(listing: Listing) -> Outcomes:
    """The outcomes that can happen, with each state and action's probabilities summing to 1."""
    outcomes, states, actions = listing.outcomes, listing.states, listing.actions
    probability, paid = outcomes.probability, outcomes.reward
    noun, reward = ("cost", 0 - paid) if listing.costs else ("reward", paid)

    def place(index: int) -> str:
        state, action = states[outcomes.state[index]], actions[outcomes.action[index]]
        return f"State {state!r}, action {action!r} ({listing.locate(index)})"

    def refuse(bad: np.ndarray, values: np.ndarray, complaint: str) -> None:
        if bad.any():
            index = int(bad.argmax())
            raise InputError(f"{place(index)}: {complaint.format(values[index])}.")

    refuse(np.isnan(probability), probability, "the probability is {} or missing")
    refuse(np.isnan(paid), paid, f"the {noun} is {{}} or missing")
    sound = (probability >= 0) & (probability < np.inf)
    refuse(~sound, probability, "the probability is {:g}; it must be from 0 to 1")
    sound = (np.abs(reward) <= MAX_MAGNITUDE) | np.isneginf(reward)
    refuse(~sound, paid, f"the {noun} is {{:g}}; it must be within ±{MAX_MAGNITUDE:g}")

    pair = outcomes.state.astype(np.int64) * len(actions) + outcomes.action
    total = np.bincount(pair, probability)[pair]
    forbidding = np.isneginf(reward) & ((probability > 0) | (total == 0))
    allowed = np.bincount(pair, forbidding)[pair] == 0
    has_action = np.bincount(outcomes.state, allowed)[outcomes.state] > 0
    refuse(~has_action, paid, f"every action of this state has an infinite {noun}")
    error = np.abs(total - 1) * allowed
    barred = "a cost of inf" if listing.costs else "a reward of -inf"
    hint = f"If the action is not allowed there, give it {barred}, or leave it out by a mask"
    refuse(allowed & (total == 0), total, f"the probabilities sum to 0, not 1. {hint}")
    refuse(error > SUM_TOLERANCE, total, "the probabilities sum to {:.6g}, not 1")
    if error.max() > FLOAT32_ROUNDING:
        short = error > np.bincount(pair, _rounding_of(probability))[pair] + FLOAT32_ROUNDING
        refuse(short, total, "the probabilities sum to {:.6g}: rounding would leave them nearer 1")
        worst = int(error.argmax())
        warnings.warn(
            f"{place(worst)}: the probabilities sum to {total[worst]:.7g}. "
            "This row, and any like it, were scaled to sum to 1.",
            stacklevel=2,
        )
    possible = allowed & (probability > 0)
    scaled = probability / np.where(error > NEGLIGIBLE, total, 1)
    outcomes = dataclasses.replace(outcomes, probability=scaled, reward=reward)
    return outcomes if possible.all() else outcomes[possible]


def _rounding_of(probability: np.ndarray) -> np.ndarray:
    """How far each may be off, if typed with three decimals or more. A lost outcome is further."""
    two, three = (abs(probability - probability.round(digits)) < 1e-7 for digits in (2, 3))
    return np.where(three & ~two, 5e-4, 5e-5) * (probability > 0)


def _with_rests(outcomes: Outcomes, idle: np.ndarray) -> Outcomes:
    """Give each idle state one action, which ends the episode, so that every state can step."""
    if not len(idle):
        return outcomes
    size = len(idle)
    rests = idle, np.zeros(size, int), idle, np.ones(size), np.zeros(size), np.ones(size, bool)
    return Outcomes(*map(np.append, vars(outcomes).values(), rests))


def _can_earn(outcomes: Outcomes, num_states: int) -> np.ndarray:
    """The states from which some reward other than 0 can follow."""
    paying = np.bincount(outcomes.state[outcomes.reward != 0], minlength=num_states) > 0
    edge = ~outcomes.terminated & ~paying[outcomes.state]
    return reaching(paying, outcomes.state[edge], outcomes.next_state[edge])


def _span(values: np.ndarray, empty: tuple[float, float] = (np.inf, -np.inf)) -> np.ndarray:
    return np.array((values.min(), values.max()) if len(values) else empty)


def _lay_out(outcomes: Outcomes, num_states: int, num_actions: int) -> dict[str, Any]:
    """The outcome arrays of a `TabularMDP`: one padded row for each allowed state and action."""
    pair = outcomes.state.astype(np.int64) * num_actions + outcomes.action
    order = np.argsort(pair, kind="stable")
    sizes = np.bincount(pair, minlength=num_states * num_actions)
    mask = sizes > 0
    sizes = sizes[mask]

    # A last row stands for every action that is not allowed. It has no weight in exact sums.
    widths = padded_widths(sizes)
    widths = np.append(widths, spare := widths.min())
    padding = widths[:-1] - sizes
    cell = np.arange(len(pair)) + np.repeat(np.cumsum(padding) - padding, sizes)

    def spread(values: np.ndarray, dtype: type) -> np.ndarray:
        cells: np.ndarray = np.zeros(widths.sum(), dtype)
        cells[cell] = values[order]
        return cells

    probability = spread(outcomes.probability, np.float64)
    alias = build_alias(np.append(probability[:-spare], np.arange(spare) == 0), widths)
    assert alias.rows is not None
    reward = spread(outcomes.reward, np.float64)
    reward[-spare] = np.nan
    destination = np.where(outcomes.terminated, ~outcomes.next_state, outcomes.next_state)
    rows = np.full(len(mask) + 1, alias.rows[-1])  # The extra entry catches NO_ACTION.
    rows[:-1][mask] = alias.rows[:-1]
    return {
        "mask": mask.reshape(num_states, num_actions),
        "pair": np.repeat(np.append(np.flatnonzero(mask), len(mask) - 1), widths).astype(np.int32),
        "destination": spread(destination, np.int32),
        "probability": probability,
        "reward": reward,
        "outcomes": alias._replace(rows=rows).evenly(),
    }
