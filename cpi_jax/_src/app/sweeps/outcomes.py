"""A finished run as the files of its folder. A failure becomes a row like any other."""

import contextlib
import functools
import json
import traceback
from typing import Any, NamedTuple

import jax
import numpy as np

from cpi_jax._src.app.names.models import names_given
from cpi_jax._src.app.runs.exact import solve_exactly
from cpi_jax._src.app.runs.report import result_of
from cpi_jax._src.app.runs.result import Result, in_units, plain
from cpi_jax._src.app.runs.storage import encoded
from cpi_jax._src.app.sweeps.curves import Point
from cpi_jax._src.app.sweeps.program import Progress, Trace
from cpi_jax._src.app.sweeps.sources import TABLES_KEPT, Sources
from cpi_jax._src.app.sweeps.spec import RunSpec
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.exact import solver
from cpi_jax._src.methods.driver import Inputs
from cpi_jax._src.world.faults import raise_for_faults
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

RETURNS = "start_return", "restart_return"
ROW, METRIC, MET = "row.json", "metric.", "requirements_met"
OPTIONAL = "parameters", MET  # Columns that a sweep has only if some run does.
SAME_SCENARIOS = (
    "Every run is tested on the same held-out scenarios, so more seeds are no more data."
)
CERTIFIED = (
    *("gain_at_least", "start_gain_at_least", "first_order_gain_at_most"),
    *("gain_from", "floor", "unseen_share"),
)


class Outcome(NamedTuple):
    run_id: str
    files: dict[str, bytes]


def of_run(spec: RunSpec, inputs: Inputs, end: Progress) -> Outcome:
    run, problem, points = end.run, inputs.problem, _filled(end.accepted).points
    budget = spec.budget or inputs.algorithm.default_budget(problem)
    facts: dict[str, Any] = {"discount": problem.discount, "budget": budget}
    try:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.policy)):
            raise InputError("The policy's parameters became NaN or infinite.")
        raise_for_faults(run.state.meter.faults)
        returns = list(zip(points.start_return[1:], points.restart_return[1:], strict=True))
        with contextlib.closing(problem):
            is_exact = not points.steps.any()  # The run's own estimates are better than a curve's.
            result = result_of(inputs, run, returns if is_exact else None, spec.seed, budget)
        return _of_result(spec, problem, result, facts, points, end.learned)
    except InputError as error:
        return of_failure(spec, error, simulator_steps=int(run.simulator_steps), **facts)
    except jax.errors.JaxRuntimeError as error:
        return of_failure(spec, error, retry=True, **facts)
    except Exception as error:
        if not calls_host(inputs):
            raise
        told = RuntimeError("".join(traceback.format_exception(error, limit=-2)))
        return of_failure(spec, told, retry=True, **facts)


def of_exact(spec: RunSpec, sources: Sources) -> Outcome:
    problem, first = sources.problem(spec.task)
    facts: dict[str, Any] = {"discount": problem.discount}
    try:
        result = solve_exactly(problem, spec.method.algorithm, first)
        return _of_result(spec, problem, result, facts)
    except InputError as error:
        return of_failure(spec, error, **facts)


def of_failure(spec: RunSpec, error: Exception, *, retry: bool = False, **facts: Any) -> Outcome:
    """With `retry`, the cause may lie in the machine, so the next resume tries again."""
    row = facts | {"stop_reason": "failed", "error": " ".join(str(error).split())}
    return Outcome(spec.id, {ROW: _json({"row": row, "curve": {}, "retry": retry})})


def _of_result(
    spec: RunSpec,
    problem: MDP,
    result: Result,
    facts: dict[str, Any],
    points: Point | None = None,
    learned: Trace | None = None,
) -> Outcome:
    task = spec.task
    result.settings.update(names_given(task.model, task.restart, task.start, task.init))
    result.settings.update(model_seed=task.model_seed, run_id=spec.id)
    row = facts | {"updates": len(result.history), "score": _score(problem, result)}
    for name in ("stop_reason", "simulator_steps", "start_gain", "restart_gain", "objective"):
        row[name] = getattr(result, name)
    row["evaluation_steps"] = result.evaluation_steps
    for name in RETURNS:
        low, high = getattr(result, f"{name}_interval") or (None, None)
        row |= {name: getattr(result, name), f"{name}_low": low, f"{name}_high": high}
    for name in CERTIFIED:
        row[name] = result.certificate and getattr(result.certificate, name)
    row["evidence"] = result.certificate.evidence if result.certificate else result.evidence
    row |= {"parameters": json.dumps(plain(result.parameters))} if result.tuning else {}
    row["warnings"] = " ".join(result.warnings + (SAME_SCENARIOS,) * bool(problem._split)) or None
    row |= _measures(result)

    curve: dict[str, Any] = {}
    if points is not None:
        losses = -points.gain[1:][(points.gain < -points.gain_error)[1:]]
        row |= {"losing_updates": len(losses), "largest_loss": losses.max(initial=0)}
        row["curve_steps"] = int(points.steps.sum())
        curve = {
            "update": range(len(points.gain)),
            "simulator_steps": [0, *(update.simulator_steps for update in result.history)],
            "start_return": in_units(problem, points.start_return),
            "restart_return": in_units(problem, points.restart_return),
            "gain": [None, *points.gain[1:]],
            "gain_error": [None, *points.gain_error[1:]],
            "alpha": [None, *(update.alpha for update in result.history)],
            "gain_at_least": [None, *(update.gain_at_least for update in result.history)],
            "over": [None, *(update.over for update in result.history)],
        }
    record = {"row": row, "curve": {name: list(values) for name, values in curve.items()}}
    if points is not None and learned is not None:
        own, steps, *_ = _filled(learned)
        row["curve_steps"] = int(points.steps.sum() + own.steps.sum())
        returns = {name: in_units(problem, getattr(own, name)) for name in RETURNS}
        record["learner"] = {"simulator_steps": steps.astype(int)} | returns
    return Outcome(spec.id, encoded(result) | {ROW: _json(record)})


def _filled(trace: Trace) -> Trace:
    points, steps = jax.tree.map(lambda x: np.asarray(x[: trace.size], float), trace[:2])
    return trace._replace(points=points, steps=steps)


def _measures(result: Result) -> dict[str, Any]:
    """Columns that only some problems have. A prefix keeps a user's names apart from ours."""
    row: dict[str, Any] = {}
    for name, metric in (result.metrics or {}).items():
        for when in ("before", "after"):
            low, high = getattr(metric, f"{when}_interval") or (None, None)
            column = f"{METRIC}{name}.{when}"
            row |= {column: getattr(metric, when), f"{column}_low": low, f"{column}_high": high}
    if result.certificate and (limits := result.certificate.requirements):
        row[MET] = all(each.after.verdict == "met" for each in limits)
    return row


def _score(problem: MDP, result: Result) -> float | None:
    """On a table: 0 for the uniform policy and 1 for an optimal one, from the start."""
    if not isinstance(problem, TabularMDP) or result.horizon != problem.horizon:
        return None
    if problem.discount == 1 and problem.criterion.end is None:  # Uniform may never end.
        return None
    uniform, best = _landmarks(problem)
    scale = max(best - uniform, 1e-6 * abs(best), 1e-300)  # All policies may be equally good.
    return 1 - (best - in_units(problem, result.start_return)) / scale


@functools.lru_cache(TABLES_KEPT)
def _landmarks(table: TabularMDP) -> tuple[float, float]:
    return table.start @ solver.values(table, None), table.start @ solver.optimum(table).values


def _json(record: dict[str, Any]) -> bytes:
    return json.dumps(plain(record), allow_nan=False).encode()
