"""Optimal values and policy evaluation in float64, on the host, whatever JAX's settings are."""

import dataclasses
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, overload

import numpy as np

from cpi_jax._src.base.errors import InputError, check_count, check_number, warn_of_no_effect
from cpi_jax._src.base.machine import cores
from cpi_jax._src.exact import average, discounted, finite, ordered, undiscounted
from cpi_jax._src.exact.linear import Matrices, solve_chain
from cpi_jax._src.policies.coerce import PolicyLike, as_table
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.world.table import TabularMDP, require_table

BATCH_OUTCOMES = 2**20  # Small tables are solved together, so that each NumPy call has much to do.
ITERATIONS = 10_000
THREADS = 4  # Sparse products release the interpreter, but the rest of a round does not.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimum:
    """An optimal deterministic policy and its values.

    Attributes:
        policy: `[states, actions]`, with a single 1 in each row. With a horizon, at first.
        values: `[states]`. Under an average, the long-run mean per step from each.
        error_bound: `values`, and the policy's own values, are within this of the optimal ones.
        converged: whether `error_bound` is within the tolerance.
        iterations: the number of policy improvements.
        schedule: with a horizon, the policy for every step. Its `actions` are `[steps, states]`.
    """

    policy: np.ndarray
    values: np.ndarray
    error_bound: float
    converged: bool
    iterations: int
    schedule: Schedule | None = None


def values(table: TabularMDP, policy: PolicyLike, *, horizon: int | None = None) -> np.ndarray:
    """V_π(s) = E Σ γᵗ rₜ in every state, or under an average the long-run mean per step.

    `horizon` replaces the table's own. At discount 1 with no horizon, the policy must end the
    episode or stop earning. On a table of costs, these are the negated costs.

    Args:
        table: with any criterion.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        horizon: count only this many steps.

    Returns:
        `[states]`, in float64.
    """
    table = require_table(table, "An exact value")
    table = table if horizon is None else table.with_horizon(horizon)
    if isinstance(policy, Schedule) and not table.average:
        return finite.schedule_values(table, policy, table.horizon)
    rows = as_table(table, policy)
    if table.horizon is not None:
        return finite.values(table, rows, table.horizon)
    if table.average:
        return average.values(table, rows)
    if table.discount == 1:
        return undiscounted.values(table, rows)
    model = Matrices.of(table)
    return model.solve(*model.under(rows), np.zeros(table.num_states))


@overload
def optimum(table: TabularMDP, **options: Any) -> Optimum: ...
@overload
def optimum(table: Sequence[TabularMDP], **options: Any) -> list[Optimum]: ...
def optimum(  # type: ignore[misc]
    table: TabularMDP | Sequence[TabularMDP],
    *,
    tolerance: float | None = None,
    horizon: int | None = None,
    max_iterations: int = ITERATIONS,
) -> Optimum | list[Optimum]:
    """The optimum of a table, or of each in a list, which with a tolerance is faster than a loop.

    On a table of costs, values here are in rewards: the negated costs.

    Args:
        table: with any criterion, or a list of tables.
        max_iterations: the most policy improvements.
        tolerance: stop at this error. Default: go on until no action is better, and count as
            converged within 1e-9 times the largest value, or what float64 resolves.
        horizon: maximise the return over this many steps, and not the table's own.

    Returns:
        An `Optimum`, or a list of them.
    """
    given = table if (several := isinstance(table, Sequence)) else [table]
    tables = [require_table(each, "An exact value") for each in given]
    tables = tables if horizon is None else [table.with_horizon(horizon) for table in tables]
    if tolerance is not None:
        tolerance = check_number("tolerance", tolerance, 0, ends="()")
    max_iterations = check_count("max_iterations", max_iterations)
    if tables and all(each.horizon is not None for each in tables):
        asked = {"tolerance": tolerance is not None, "max_iterations": max_iterations != ITERATIONS}
        for name in filter(asked.get, asked):
            warn_of_no_effect(name, "a horizon is solved exactly, in one pass")

    def solve(batch: list[TabularMDP]) -> list[Optimum]:
        if batch[0].horizon is not None:
            ends = [finite.optimum(batch[0], batch[0].horizon)]
        elif batch[0].average:
            ends = [average.optimum(batch[0], max_iterations)]
        elif batch[0].discount == 1:
            ends = [undiscounted.optimum(batch[0], max_iterations)]
        else:
            ends = _discounted(batch, tolerance, max_iterations)
        return [_optimum(end, batch[0].num_actions, tolerance) for end in ends]

    batches = _batches(tables)
    if len(batches) == 1:
        return solve(tables) if several else solve(tables)[0]
    with ThreadPoolExecutor(min(cores(), THREADS)) as threads:
        return list(itertools.chain(*threads.map(solve, batches)))


def occupancy(table: TabularMDP, policy: PolicyLike) -> np.ndarray:
    """d_{π,μ}, without the episodes that have ended."""
    if table.discount == 1:
        raise InputError("d needs a discount below 1.")
    moves, _ = Matrices.of(table).under(as_table(table, policy))
    visits = solve_chain(moves.T.tocsr(), table.restart_distribution())
    return (1 - table.discount) * np.maximum(visits, 0)


def _discounted(
    batch: list[TabularMDP], tolerance: float | None, max_iterations: int
) -> list[discounted.Solution]:
    model = Matrices.joined(list(map(Matrices.of, batch)))

    def is_done(found: discounted.Solution) -> bool:
        return found.iterations >= max_iterations or found.error <= (tolerance or -1)

    def finished(table: TabularMDP, found: discounted.Solution) -> discounted.Solution:
        slow = found.error > found.usual_tolerance and table.num_states >= ordered.LEAST_STATES
        if slow and not is_done(found):
            found = ordered.sweep_outwards(Matrices.of(table), found, tolerance, max_iterations)
        return (
            found
            if is_done(found)
            else discounted.finish(Matrices.of(table), found, max_iterations)
        )

    return list(map(finished, batch, discounted.approach(model, tolerance, max_iterations)))


def _batches(tables: list[TabularMDP]) -> list[list[TabularMDP]]:
    """Runs of neighbours that can be the blocks of one model."""
    filled = np.cumsum([len(table.pair) for table in tables]) // BATCH_OUTCOMES

    def kind(place: int) -> Any:
        apart = tables[place].horizon is not None or tables[place].discount == 1
        return place if apart else (filled[place], tables[place].num_actions)

    groups = itertools.groupby(range(len(tables)), kind)
    return [[tables[place] for place in places] for _, places in groups]


def _optimum(end: discounted.Solution, num_actions: int, tolerance: float | None) -> Optimum:
    timed = end.actions.ndim == 2
    policy = np.zeros((len(end.values), num_actions))
    policy[np.arange(len(policy)), end.actions[0] if timed else end.actions] = 1
    return Optimum(
        policy=policy,
        values=end.values,
        error_bound=float(end.error),
        converged=bool(end.error <= (end.usual_tolerance if tolerance is None else tolerance)),
        iterations=end.iterations,
        schedule=Schedule(end.actions, num_actions) if timed else None,
    )
