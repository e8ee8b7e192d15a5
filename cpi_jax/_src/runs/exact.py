"""The exact method, with a result like any other method's."""

import dataclasses
from typing import ClassVar

from cpi_jax._src.exact import solver
from cpi_jax._src.policies.coerce import PolicyLike, as_policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.problem.table import require_table
from cpi_jax._src.runs.evaluate import evaluate
from cpi_jax._src.runs.report import settings_of
from cpi_jax._src.runs.result import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exact:
    """The optimum of a table, by policy iteration. See `exact.optimum` for the options."""

    name: ClassVar[str] = "exact"
    tolerance: float | None = None
    max_iterations: int = 10_000


def solve_exactly(problem: MDP, method: Exact, init: PolicyLike) -> Result:
    problem = require_table(problem, "The exact method")
    best = solver.optimum(problem, tolerance=method.tolerance, max_iterations=method.max_iterations)
    notes: tuple[str, ...] = (
        () if best.converged else (f"Not converged: values may be off by {best.error_bound:.3g}.",)
    )
    if problem.features is not None:
        notes += ("This optimum acts on the state, which the model hides behind features.",)
    unfinished = "iterations" if best.iterations == method.max_iterations else "stalled"
    return Result(
        **vars(evaluate(problem, best.policy, baseline=init)),
        method=method.name,
        policy=as_policy(problem, best.policy),
        stop_reason="converged" if best.converged else unfinished,
        simulator_steps=0,
        certificate=None,
        history=(),
        settings=settings_of(problem, method),
        warnings=notes,
        error_bound=best.error_bound,
        converged=best.converged,
    )
