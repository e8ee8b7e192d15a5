"""Gauss-Seidel sweeps for a large table that mixes slowly, such as a grid with a distant goal.

A plain sweep carries news of the goal one step further. Here states are dealt into classes by their
distance from the best states, and classes are updated in turn, so that it travels a step for each.
"""

import itertools
import math

import numpy as np

from cpi_jax._src.exact.discounted import Solution, bounded, rounding_of
from cpi_jax._src.exact.linear import Matrices, Sparse
from cpi_jax._src.world.graphs import distances_to

CLASS_SIZE, MOST_CLASSES = 3000, 6  # More or smaller classes would not repay their calls to SciPy.
SWEEPS = 20  # For each policy.
LEAST_STATES = 2 * CLASS_SIZE


def sweep_outwards(
    model: Matrices, near: Solution, tolerance: float | None, max_iterations: int
) -> Solution:
    """Modified policy iteration, for about as long as a few factorisations would take."""
    (count, width), gap = model.rewards.shape, 1 - model.discount[0]
    level, actions = _distances_and_way(model, near.values)
    classes = min(count // CLASS_SIZE, MOST_CLASSES)
    order = np.argsort((level % classes).astype(np.int8), kind="stable")
    edges = np.searchsorted(level[order] % classes, np.arange(classes + 1))
    moves, rewards = _without_stays(model, order)

    # From below, so that good news wins as soon as it arrives.
    least = model.rewards[np.arange(count), actions].min()
    values = np.full(count, (min(least, 0) if model.ends[0] else least) / gap)
    firsts = np.arange(0, count * width, width)
    pairs, iteration = firsts + actions[order], near.iterations
    for _ in range(min(math.isqrt(count), max_iterations - iteration)):
        spans = (slice(*span) for span in itertools.pairwise(edges))
        parts = [(values[span], moves[pairs[span]], rewards[pairs[span]]) for span in spans]
        for part, chain, paid in parts * SWEEPS:
            np.add(chain @ values, paid, out=part)
        q, iteration = moves @ values + rewards, iteration + 1
        best = np.maximum.reduce([q[action::width] for action in range(width)])
        noise = rounding_of(abs(values).max())
        better = np.flatnonzero(best > q[pairs] + noise / 8)
        pairs[better] = firsts[better] + q.reshape(count, width)[better].argmax(1)
        if abs(best - values).max() <= max((tolerance or 0) * gap / 2.5, noise / 4):
            break
    back = np.argsort(order)
    values = values[back]
    found = bounded(model, (pairs - firsts)[back], values, model.action_values(values), iteration)
    return found if found.error < near.error else near


def _distances_and_way(model: Matrices, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fewest steps from each state to the best ones, and the action likeliest to get closer."""
    entered = np.bincount(model.moves.indices, minlength=len(values)) > 0
    best = entered & (values == values.max(where=entered, initial=-np.inf))
    sizes = np.diff(model.moves.indptr[:: model.rewards.shape[1]])
    distance = distances_to(best, np.repeat(np.arange(len(values)), sizes), model.moves.indices)
    level = np.nan_to_num(distance, posinf=0).astype(int)
    onward = (model.moves @ level).reshape(model.rewards.shape)
    return level, np.where(np.isfinite(model.rewards), onward, np.inf).argmin(1)


def _without_stays(model: Matrices, order: np.ndarray) -> tuple[Sparse, np.ndarray]:
    """In this order of states, with each action repeated until it moves. V* is the same."""
    width = model.rewards.shape[1]
    rows = (width * order[:, None] + np.arange(width)).ravel()
    moves, place = model.moves[rows], np.argsort(order).astype(np.int32)
    column, sizes = place[moves.indices], np.diff(moves.indptr)
    stays = np.flatnonzero(moves.indices == np.repeat(order, np.diff(moves.indptr[::width])))
    pair = np.searchsorted(moves.indptr, stays, "right") - 1
    leaving = 1 - np.bincount(pair, moves.data[stays], len(rows))
    data = moves.data / np.repeat(leaving, sizes)
    data[stays] = 0
    return Sparse((data, column, moves.indptr), moves.shape), model.rewards.ravel()[rows] / leaving
