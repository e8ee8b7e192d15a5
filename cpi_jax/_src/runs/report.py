"""From the arrays of a run to a `Result`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpi_jax._src.algorithms.driver import Run
from cpi_jax._src.algorithms.interface import REPORT_SHARE, Algorithm, Stop
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.problem.table import TabularMDP
from cpi_jax._src.runs.evaluate import evaluate
from cpi_jax._src.runs.identity import settings_of
from cpi_jax._src.runs.result import (
    Certificate,
    Evaluation,
    Result,
    Update,
    in_units,
    objective_of,
)


def result_of(
    problem: MDP,
    algorithm: Algorithm,
    first: Policy,
    run: Run,
    returns: Sequence[float],
    seed: int,
) -> Result:
    """The report on `run`, whose arrays are on the host. `returns` has J_μ after each update."""
    steps, stop = int(run.simulator_steps), Stop(int(run.stop))
    certificate = _certificate(problem, run)
    report = evaluate(
        problem,
        run.policy,
        baseline=first,
        rollouts=None if isinstance(problem, TabularMDP) else _report_rollouts(problem, steps),
        seed=seed,
        delta=REPORT_SHARE * certificate.delta if certificate else 0.05,
    )
    entries, spent = run.history, np.asarray(run.history.simulator_steps)
    history = tuple(
        Update(
            simulator_steps=int(spent[index]),
            restart_return=in_units(problem, float(returns[index])),
            alpha=_finite(entries.alpha[index]),
            gain_at_least=_finite(entries.gain_at_least[index]),
        )
        for index in range(int(run.updates))
    )
    budget = int(run.state.meter.limit)
    return Result(
        **vars(report),
        method=algorithm.name,
        policy=run.policy,
        stop_reason=(Stop.INTERRUPTED if stop == Stop.RUNNING else stop).name.lower(),
        simulator_steps=steps,
        certificate=certificate,
        history=history,
        settings={"seed": int(seed), "budget": budget} | settings_of(problem, algorithm),
        warnings=_start_warnings(report),
    )


def _certificate(problem: MDP, run: Run) -> Certificate | None:
    if run.certificate is None:
        return None
    low, high = map(float, problem.return_limits())
    return Certificate(
        delta=float(str(run.certificate.delta)),  # The shortest decimal that is this float32.
        gain_at_least=float(run.certificate.gain_at_least),
        first_order_gain_at_most=_finite(run.certificate.first_order_gain_at_most),
        start_loss_at_most=_finite(float(str(run.certificate.start_loss_at_most))),
        updates=int(run.updates),
        restart=_describe_restart(problem),
        return_range=in_units(problem, (low, high)),
        objective=objective_of(problem),
    )


def _describe_restart(problem: MDP) -> str:
    share, wide = float(problem.start_share), "the problem's own"
    if isinstance(problem, TabularMDP):
        used = problem.restart[problem.restart > 0]
        if used.min() == used.max():
            wide = f"uniform over {len(used):,} of {problem.num_states:,} states"
    if share == 1:
        return "the start distribution"
    return wide + (f", mixed with {100 * share:g}% start states" if share else "")


def _start_warnings(report: Evaluation) -> tuple[str, ...]:
    gain, interval = report.start_gain or 0.0, report.start_gain_interval
    if gain >= -1e-6 * abs(report.start_return):
        return ()
    verb = "is" if interval is None or interval[1] < 0 else "may be"
    return (
        f"From the start distribution the new policy {verb} worse than the first, by about "
        f"{-gain:.4g}. The guarantee is about the restart distribution; a start margin extends it.",
    )


def _report_rollouts(problem: MDP, steps: int) -> int:
    """About a tenth of the run's steps for each distribution, if no episode ends early."""
    return int(np.clip(max(steps, 2e7) * (1 - problem.discount) / 200, 32, 100_000))


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
