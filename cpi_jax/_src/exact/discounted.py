"""The optimum at a discount below 1, by modified and then plain policy iteration."""

from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.exact.linear import EPSILON, Matrices

PATIENCE = 16  # Rounds of the modified kind. A model that mixes fast needs about seven.
WARM_UP = 4  # Rounds in which the error may still grow.
FORCING = 0.01  # Each policy is evaluated to this share of the present error.


class Solution(NamedTuple):
    actions: np.ndarray
    values: np.ndarray
    error: float
    usual_tolerance: float
    iterations: int


def rounding_of(scale: Any) -> Any:
    """The float64 error of one backup of values as large as `scale`."""
    return 8 * EPSILON * scale


def usual_tolerance(scale: Any, steps: Any) -> Any:
    """What float64 resolves, unless that is fewer than three digits."""
    return np.clip(32 * rounding_of(scale) * steps, 1e-9 * scale, 1e-3 * scale)


def approach(model: Matrices, tolerance: float | None, max_iterations: int) -> list[Solution]:
    """Modified policy iteration in every block, for as long as it makes quick progress."""
    states, steps = np.arange(len(model.rewards)), 1 / (1 - model.discount)
    values, q, before = np.zeros(len(states)), model.rewards, np.inf
    for iteration in range(PATIENCE + 1):
        actions = q.argmax(1)
        best = q[states, actions]
        estimate, error = model.extrapolated(best, best - values)
        scale = np.maximum.reduceat(abs(estimate), model.first)
        # V* and the greedy policy's values both lie within `error` of the estimate.
        error, usual = 2 * error + rounding_of(scale) * steps, usual_tolerance(scale, steps)
        goal = np.maximum(usual if tolerance is None else tolerance, 1e-300)
        going = (error > goal) & ((error < 0.9 * before) | (iteration < WARM_UP))
        if not going.any() or iteration in (PATIENCE, max_iterations):
            break
        accuracy = np.maximum(FORCING * error / (1 + iteration), goal / 8)
        values = model.sweep(*model.following(actions), best, accuracy)
        q, before = model.action_values(values), error
    blocks = map(slice, model.first, [*model.first[1:], None])
    return [
        Solution(actions[block], estimate[block], error[place], usual[place], iteration)
        for place, block in enumerate(blocks)
    ]


def finish(model: Matrices, near: Solution, max_iterations: int) -> Solution:
    """Policy iteration on one table, until no action is better by more than rounding."""
    actions, values, best = near.actions, near.values, np.full(len(near.values), -np.inf)
    if near.error > 1e-3 * abs(values).max():
        # The uniform policy's values point towards every reward, however far away it is.
        allowed = np.isfinite(model.rewards)
        uniform = model.solve(*model.under(allowed / allowed.sum(1, keepdims=True)), values)
        actions = model.action_values(np.maximum(uniform, values - near.error)).argmax(1)
    for iteration in range(near.iterations + 1, max_iterations + 1):
        values = model.solve(*model.following(actions), values)
        q = model.action_values(values)
        proposal, _, noise = improved(model, q, values, actions)
        if np.array_equal(proposal, actions) or not (values > best + noise).any():
            break
        if iteration < max_iterations:
            actions, best = proposal, np.maximum(best, values)
    return bounded(model, actions, values, q, iteration)


def bounded(
    model: Matrices, actions: np.ndarray, values: np.ndarray, q: np.ndarray, iterations: int
) -> Solution:
    """With a bound on the error of any `values` and `actions`. `q` is one backup of the values."""
    own, steps = q[np.arange(len(q)), actions], 1 / (1 - model.discount[0])
    residual, scale = abs(q.max(1) - values).max() + abs(own - values).max(), abs(values).max()
    error = (residual + rounding_of(scale)) * steps
    return Solution(actions, values, error, usual_tolerance(scale, steps), iterations)


def improved(
    model: Matrices, q: np.ndarray, values: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The better actions, their gains, and the noise that a gain must exceed.

    Noise is judged state by state, or one huge penalty would hide every ordinary difference.
    """
    states, top = np.arange(len(actions)), q.argmax(1)
    own, onward = q[states, actions], (model.moves @ abs(values)).reshape(model.rewards.shape)
    size = (
        abs(own) + onward[states, top % onward.shape[1]] + onward[states, actions % onward.shape[1]]
    )
    gain, noise = q[states, top] - own, rounding_of(size) / 2 + abs(own - values)
    return np.where(gain > noise, top, actions), gain, noise
