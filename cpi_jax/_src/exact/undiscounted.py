"""Values at discount 1, where a policy must end the episode or stop earning."""

import dataclasses
from typing import NoReturn

import numpy as np
import scipy.sparse

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.exact.discounted import Solution, approach, finish, improved, usual_tolerance
from cpi_jax._src.exact.linear import Matrices, Sparse, solve_chain
from cpi_jax._src.world.graphs import distances_to, reaching, recurrent_classes
from cpi_jax._src.world.table import TabularMDP

ADVICE = "Use a discount below 1, a horizon, or the average per step (`with_average`, --average)."
NEARLY_ONE = 1 - 1e-8
LONGEST_EPISODE = 1e10  # In expected steps. Beyond this, float64 leaves too few digits.


def values(table: TabularMDP, rows: np.ndarray) -> np.ndarray:
    model = Matrices.of(table)
    moves, rewards = model.under(rows)
    edges = moves.nonzero()
    done = ~reaching(rewards != 0, *edges)
    endless = ~reaching(done | (model.ending & (rows > 0)).any(1), *edges)
    if endless.any():
        _refuse(table, endless, "the policy never ends, so its return has no finite limit")
    return _solve(table, moves, rewards, done)[0]


def optimum(table: TabularMDP, max_iterations: int) -> Solution:
    """Policy iteration from a policy that ends.

    A state from which one can earn nothing for ever has a further action, `rest`, that ends for
    nothing. A strict improvement can then make a policy endless only by a loop that gains.
    """
    model, states, rest = Matrices.of(table), np.arange(table.num_states), table.num_actions
    resting = _resting_actions(model)
    can_rest = np.count_nonzero(resting, axis=1) > 0
    actions, best = _first_policy(table, model, can_rest), np.full(len(states), -np.inf)
    for iteration in range(1, max_iterations + 1):
        found, steps = _solve(table, *model.following(actions % rest), actions == rest)
        q = np.column_stack([model.action_values(found), np.where(can_rest, 0, -np.inf)])
        proposal, gain, noise = improved(model, q, found, actions)
        while (looping := _looping(model, proposal)).any():
            pays = model.rewards[states, proposal % rest][looping].max() > 0
            if pays and gain[looping].max() > 4 * steps * noise[looping].max():
                _refuse(table, looping, "a policy can gain for ever: the return is unbounded")
            proposal = np.where(looping, actions, proposal)
        settled = np.array_equal(proposal, actions) or not (found > best + noise).any()
        if settled or iteration == max_iterations:
            break
        actions, best = proposal, np.maximum(best, found)
    at_rest = can_rest & ((actions == rest) | (found <= noise * steps))
    error = (gain + noise).max() * steps if settled else np.inf
    actions = np.where(at_rest, resting.argmax(1), actions)
    return Solution(actions, found, error, usual_tolerance(abs(found).max(), 8 * steps), iteration)


def _solve(
    table: TabularMDP, moves: Sparse, rewards: np.ndarray, done: np.ndarray
) -> tuple[np.ndarray, float]:
    """The values if episodes end in the `done` states, and the longest expected episode."""
    moves = scipy.sparse.diags_array(1.0 * ~done, format="csr") @ moves
    try:
        steps = solve_chain(moves, np.ones(len(done)))
    except (RuntimeError, np.linalg.LinAlgError):  # Singular in float64.
        steps = np.where(done, 1, np.inf)
    if (lost := ~((steps > 0.5) & (steps < LONGEST_EPISODE))).any():
        _refuse(table, lost, f"episodes last over {LONGEST_EPISODE:g} steps, too long for float64")
    return solve_chain(moves, np.where(done, 0, rewards)), steps.max()


def _resting_actions(model: Matrices) -> np.ndarray:
    """`[states, actions]`: those that pay nothing, and lead only to states with such an action."""
    resting, into = model.rewards == 0, model.moves.T.tocsr()
    left = resting.sum(1)
    lost = np.flatnonzero(left == 0)
    while len(lost) and left.any():
        pairs = np.unique(into[lost].indices)
        pairs = pairs[resting.ravel()[pairs]]
        resting.ravel()[pairs] = False
        touched, counts = np.unique(pairs // resting.shape[1], return_counts=True)
        left[touched] -= counts
        lost = touched[left[touched] == 0]
    return resting


def _first_policy(table: TabularMDP, model: Matrices, can_rest: np.ndarray) -> np.ndarray:
    """One that ends, and soon enough for float64."""
    actions, rest = _towards_the_end(table, model, can_rest), table.num_actions
    try:
        _solve(table, *model.following(actions % rest), can_rest)
    except InputError:  # Minimise the number of steps instead, barely discounted.
        going = scipy.sparse.diags_array(np.repeat(NEARLY_ONE * ~can_rest, rest), format="csr")
        hurry = dataclasses.replace(
            model,
            moves=going @ model.moves,
            rewards=np.where(np.isfinite(model.rewards), -1.0, -np.inf),
            discount=np.array([NEARLY_ONE]),
            ends=np.array([True]),
        )
        quickest = finish(hurry, approach(hurry, None, 1000)[0], 1000).actions
        return np.where(can_rest, rest, quickest)
    return actions


def _towards_the_end(table: TabularMDP, model: Matrices, can_rest: np.ndarray) -> np.ndarray:
    """In each state, the action that is likeliest to bring the end closer."""
    entries, shape = model.moves.tocoo(), model.rewards.shape
    source, exits = entries.row // shape[1], can_rest | model.ending.any(1)
    distance = distances_to(exits, source, entries.col)
    if np.isinf(distance).any():
        _refuse(
            table, np.isinf(distance), "no policy ends or stops earning: the return is unbounded"
        )
    closer = entries.data * (distance[entries.col] < distance[source])
    chance = np.bincount(entries.row, closer, model.rewards.size).reshape(shape)
    ending = np.maximum(1 - model.moves.sum(1).reshape(shape), 1e-300)
    return np.where(can_rest, shape[1], (chance + model.ending * ending).argmax(1))


def _looping(model: Matrices, actions: np.ndarray) -> np.ndarray:
    """The states that, under these actions, come round for ever."""
    rest = model.rewards.shape[1]
    exits = (actions == rest) | model.ending[np.arange(len(actions)), actions % rest]
    return recurrent_classes(exits, *model.following(actions % rest)[0].nonzero()) >= 0


def _refuse(table: TabularMDP, where: np.ndarray, reason: str) -> NoReturn:
    raise InputError(
        f"At discount 1, from state {table.states[where.argmax()]!r} {reason}. {ADVICE}"
    )
