"""The exact method, with a result like any other method's."""

import dataclasses
from typing import ClassVar

from cpi_jax._src.app.runs.evaluate import exactly
from cpi_jax._src.app.runs.identity import settings_of
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.base.errors import InputError, check_count, check_number
from cpi_jax._src.exact import solver
from cpi_jax._src.exact.finite import MAX_HORIZON
from cpi_jax._src.policies.coerce import PolicyLike, as_policy
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import require_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exact:
    """The optimum of a table, with an error bound.

    Attributes:
        tolerance, horizon, max_iterations: as for `exact.optimum`.
    """

    name: ClassVar[str] = "exact"
    tolerance: float | None = None
    horizon: int | None = None
    max_iterations: int = solver.ITERATIONS

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, 0, ends="()")
        if self.horizon is not None:
            check_count("horizon", self.horizon, 1, MAX_HORIZON)
        check_count("max_iterations", self.max_iterations)


def solve_exactly(problem: MDP, method: Exact, init: PolicyLike) -> Result:
    problem = require_table(problem, "The exact method")
    problem = problem if method.horizon is None else problem.with_horizon(method.horizon)
    best = solver.optimum(problem, **vars(method))
    policy = best.schedule or as_policy(problem, best.policy)
    report = exactly(problem, [policy])
    notes: tuple[str, ...] = (
        () if best.converged else (f"Not converged: values may be off by {best.error_bound:.3g}.",)
    )
    if problem.features is not None:
        notes += ("This optimum acts on the state, which the model hides behind features.",)
    if init is not None:
        first = init if isinstance(init, Schedule) else as_policy(problem, init)
        try:
            report = exactly(problem, [first, policy])
        except InputError as error:  # At discount 1, the first policy may never end.
            notes += (f"There is no gain over the first policy to report. {error}",)
    unfinished = "iterations" if best.iterations == method.max_iterations else "stalled"
    return Result(
        **vars(dataclasses.replace(report, warnings=notes)),
        method=method.name,
        policy=policy,
        stop_reason="converged" if best.converged else unfinished,
        simulator_steps=0,
        certificate=None,
        history=(),
        settings=settings_of(problem, method),
        error_bound=best.error_bound,
        converged=best.converged,
    )
