"""From whatever a user calls a policy to a checked `Policy`."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import calls_host, trace
from cpi_jax._src.base.pytree import is_traced
from cpi_jax._src.policies.acting import require_single
from cpi_jax._src.policies.function import FunctionPolicy, UniformPolicy
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.policies.table import TablePolicy, tabulate
from cpi_jax._src.policies.vetting import vetted
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.runtime.rules import takes_step
from cpi_jax._src.world.build import MAX_PAIRS
from cpi_jax._src.world.faults import raise_caught
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.spaces.discrete import SUM_TOLERANCE
from cpi_jax._src.world.table import TabularMDP, require_table

P = TypeVar("P", bound=MDP)
PolicyLike = Any
"""A `Policy`, a function of the observation, a states × actions table, or "uniform" (or None)."""


def as_problem(problem: P, *policies: PolicyLike) -> P:
    """`problem`, frozen, and showing these policies whatever they were made to see."""
    if not isinstance(problem, MDP):
        raise InputError(
            f"Expected a Problem or a TabularMDP, not {type(problem).__name__}. For a Gymnasium "
            "environment, use cpi_jax.from_gymnasium."
        )
    for policy in policies:
        if isinstance(policy, Policy):
            problem = problem.acting_in(policy.space)
            if policy.own_memory > problem.memory:
                problem = problem.with_memory(policy.own_memory)
        if problem.counts_whole_episodes and problem.horizon and _needs_horizon(problem, policy):
            problem = problem._replace(time_limit=None)
    return problem.frozen()


def as_policy(problem: MDP, policy: PolicyLike) -> Policy:
    """A frozen policy for `problem`. On a table without features it is always a `TablePolicy`."""
    problem = as_problem(problem)
    if is_plain_table(problem):
        return TablePolicy(as_table(problem, policy))
    policy = _wrapped(problem, policy)
    if isinstance(problem, TabularMDP):
        table = as_table(problem, policy)
        return TablePolicy(table) if isinstance(policy, TablePolicy) else policy
    if isinstance(policy, TablePolicy) and not is_traced(policy):
        rows = np.asarray(policy.table, np.float64)
        return TablePolicy(_normalised(rows, True, *map(range, rows.shape[-2:])))
    return policy


def as_stored(problem: MDP, policy: PolicyLike) -> Policy:
    """`as_policy`, in the shape that a run keeps: on a plain table, with rows for each step."""
    policy = as_policy(problem, policy)
    if not (is_plain_table(problem) and isinstance(policy, TablePolicy)):
        return policy
    size = (problem.season or 0) * math.prod(policy.table.shape[-2:])
    if size > MAX_PAIRS:
        raise InputError(f"Horizon × states × actions is {size:,}; the limit is {MAX_PAIRS:,}.")
    return policy.over(problem.season)


def as_table(problem: MDP, policy: PolicyLike) -> Any:
    """A policy's probabilities in every state: checked and in float64, unless they are traced."""
    problem = require_table(problem, "An exact value")
    if is_uniform(policy):
        return problem.mask / problem.mask.sum(1, keepdims=True)
    policy = _wrapped(problem, policy)
    rows: Any = tabulate(problem, policy)
    if rows.shape[-2:] != problem.mask.shape:
        raise InputError(
            f"The policy table has shape {rows.shape}, but the model has {problem.num_states} "
            f"states and {problem.num_actions} actions."
        )
    if is_traced((rows, problem.mask)):
        return jnp.where(jnp.asarray(problem.idle)[:, None], problem.mask, rows)
    rows, mask = np.array(rows, np.float64), np.asarray(problem.mask)
    if calls_host(policy) and np.isnan(rows).any():
        raise_caught()
    # A policy need say nothing where the episode is over, or nothing more can be earned.
    over = np.asarray(problem.terminal) | ~np.asarray(problem.earning)
    unsaid = np.asarray(problem.idle) | (over & ~rows.any(-1))
    rows = np.where(unsaid[..., None], mask / mask.sum(1, keepdims=True), rows)
    return _normalised(rows, mask, problem.states, problem.actions)


def is_plain_table(problem: MDP) -> bool:
    return isinstance(problem, TabularMDP) and problem.features is None


def is_uniform(policy: PolicyLike) -> bool:
    return policy is None or (isinstance(policy, str) and policy == "uniform")


def _needs_horizon(problem: MDP, policy: PolicyLike) -> bool:
    """Off a table, a rule is told the step without one."""
    on_table = isinstance(problem, TabularMDP)
    if isinstance(policy, Policy):
        return policy.sees_step if on_table else policy.own_horizon is not None
    return on_table and takes_step(policy) if callable(policy) else getattr(policy, "ndim", 0) == 3


def _wrapped(problem: MDP, policy: PolicyLike) -> Policy:
    if is_uniform(policy):
        return UniformPolicy(problem.space)
    if not isinstance(policy, Policy):
        if callable(policy) or hasattr(policy, "predict"):
            policy = FunctionPolicy(policy, problem.space)
        elif problem.on_host:
            raise InputError("On an environment, a policy is a Policy, a function or 'uniform'.")
        else:
            policy = TablePolicy(_as_matrix(policy))
    require_single(policy)
    policy = policy.as_table() if isinstance(policy, Schedule) else policy
    if (own := policy.own_horizon) is not None and not (problem.horizon or math.inf) <= own:
        raise InputError(
            f"This policy was made for a horizon of {own} steps, and depends on the step. Give the "
            "problem that horizon, or a shorter one."
        )
    if policy.space != problem.space:
        raise InputError(f"The policy has {policy.space}, but the model has {problem.space}.")
    if policy.sees_step and isinstance(problem, TabularMDP) and problem.season is None:
        raise InputError("On a table, a rule with a parameter `step` needs a horizon.")
    if policy._layout is not None:
        _check_layout(policy._layout, problem.layout)
        policy = policy._replace(_layout=None)
    if not (isinstance(policy, TablePolicy) and isinstance(problem, TabularMDP)):
        policy = vetted(policy, problem)
        trace("the policy", policy.profile, problem.example_view())
    return policy


def _check_layout(own: Layout, wanted: Layout) -> None:
    """Another kind of problem may well give a network the same inputs, but another key cannot."""
    if not (own.of_gymnasium and wanted.of_gymnasium):
        return
    parts = [[field._replace(dtype="") for field in each.fields] for each in (own, wanted)]
    slots = [[slot[:2] + slot.low * slot.listed for slot in x.slots] for x in (own, wanted)]
    if parts[0] != parts[1] or slots[0] != slots[1]:
        raise InputError("The policy was made for an environment with other spaces.")


def _as_matrix(table: Any) -> Any:
    try:
        matrix = table if isinstance(table, jax.Array) else np.asarray(table, np.float64)
    except (TypeError, ValueError):
        matrix = None
    if matrix is None or matrix.ndim not in (2, 3):
        raise InputError(
            "A policy must be a Policy, a function of the observation, a states × actions table "
            "of probabilities, or 'uniform'."
        )
    return matrix


def _normalised(rows: np.ndarray, mask: Any, states: Any, actions: Any) -> Any:
    totals = rows.sum(-1, keepdims=True)
    complaints = {
        "has no valid action, or a probability that is NaN or negative": ~(rows >= 0),
        "takes an action that is not allowed, {!r}": (rows > 0) & ~np.asarray(mask),
        "has a row that is missing, or all zero": totals == 0,
        "has probabilities that do not sum to 1": abs(totals - 1) > SUM_TOLERANCE,
    }
    for complaint, bad in complaints.items():
        if bad.any():
            *step, state, action = np.argwhere(bad)[0]
            row = rows[(*step, state)]
            what = complaint.format(actions[action])
            raise InputError(f"In state {states[state]!r} the policy {what}: {row}.")
    return rows / totals
