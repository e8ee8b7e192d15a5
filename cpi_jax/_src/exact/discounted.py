"""The optimum at a discount below 1, by modified policy iteration."""

from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.exact.linear import EPSILON, Matrices, solve_chain

PATIENCE = 8  # Improvements before we suspect that rewards are spreading a step at a time.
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
    return np.maximum(1e-9 * scale, 32 * rounding_of(scale) * steps)


def optima(model: Matrices, tolerance: float | None, max_iterations: int) -> list[Solution]:
    """One solution for each block. The error bound comes from the last backup alone."""
    states, steps = np.arange(len(model.rewards)), 1 / (1 - model.discount)
    values, q, actions = np.zeros(len(states)), model.rewards, -1 - states
    settled, errors = 0, [np.inf]
    for iteration in range(max_iterations + 1):
        previous, actions = actions, q.argmax(1)
        best = q[states, actions]
        estimate, error = model.extrapolated(best, best - values)
        scale = np.maximum.reduceat(abs(estimate), model.first)
        # V* and the greedy policy's values both lie within `error` of the estimate.
        error = 2 * error + rounding_of(scale) * steps
        errors.append(error.max())
        usual = usual_tolerance(scale, steps)
        goal = np.maximum(usual if tolerance is None else tolerance, 1e-300)
        # Once only rounding changes the policy, or nothing does, more rounds will not help.
        stuck = np.array_equal(previous, actions) or (error <= usual).all()
        settled = settled + 1 if stuck and not errors[-1] < 0.5 * errors[-2] else 0
        if (error <= goal).all() or settled == 2 or iteration == max_iterations:
            break
        if iteration == PATIENCE and errors[-1] > 1e-3 * errors[1]:
            # The uniform policy's values point towards every reward, however far away it is.
            # Both these and ours are lower bounds, so their maximum is one too.
            allowed = np.isfinite(model.rewards)
            uniform = solve_chain(*model.under(allowed / allowed.sum(1, keepdims=True)))
            values = np.maximum(uniform, estimate - model.by_state(error))
        else:
            accuracy = np.maximum(FORCING * error / (1 + iteration), goal / 8)
            values = model.solve(*model.following(actions), best, accuracy)
        q = model.action_values(values)
    blocks = map(slice, model.first, [*model.first[1:], None])
    return [
        Solution(actions[block], estimate[block], error[place], usual[place], iteration)
        for place, block in enumerate(blocks)
    ]
