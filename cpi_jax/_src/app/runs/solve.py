"""Runs an algorithm from the host, a round at a time."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from cpi_jax._src.app.runs.checkpoint import Checkpoint
from cpi_jax._src.app.runs.compiled import Compiler
from cpi_jax._src.app.runs.diagnostics import diagnose
from cpi_jax._src.app.runs.episodes import with_episodes
from cpi_jax._src.app.runs.exact import Exact, solve_exactly
from cpi_jax._src.app.runs.held_out import counting, ledger
from cpi_jax._src.app.runs.progress import watching
from cpi_jax._src.app.runs.report import curve_of, keeping_steps_to_report, result_of
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.rule_record import record_of, rule_in
from cpi_jax._src.base.control import driven_by
from cpi_jax._src.base.errors import InputError, warn_of_no_effect
from cpi_jax._src.base.noise import key_of
from cpi_jax._src.base.pytree import put
from cpi_jax._src.engine.meter import splitting
from cpi_jax._src.exact import solver
from cpi_jax._src.interfaces.algorithm import Algorithm, Stop
from cpi_jax._src.methods import driver
from cpi_jax._src.methods.cpi import CPI
from cpi_jax._src.methods.driver import Inputs, Run
from cpi_jax._src.policies.coerce import PolicyLike, is_uniform
from cpi_jax._src.world.faults import forget, raise_for_faults
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP


def solve(
    problem: MDP,
    algorithm: Algorithm | Exact | None = None,
    *,
    seed: int = 0,
    budget: float | None = None,
    init: PolicyLike = None,
    tune: Mapping[str, Any] | None = None,
    require: str | Sequence[str] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int, int], None] | None = None,
    callback: Callable[[dict[str, float]], None] | None = None,
) -> Result:
    """Improve a policy. After Ctrl-C, this returns the last policy that is proved.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        seed: from 0 to 2⁶⁴ − 1. It decides every random number of the run.
        algorithm: default `CPI()`.
        budget: the most simulator steps, the report's included. Default: 1e9 on a table without
            features, else 5e7; for the policy gradients 1e8 and 1e7. On a Gymnasium environment
            it is 1e6. Without one, the default `CPI` ends sooner once more steps stop paying.
        init: the first policy: a `Policy`, a function of the observation, or a states × actions
            table. Default: uniform.
        tune: bounds for parameters of the rule `init`, as in `{"level": (10, 40)}`. They are tuned
            first, and then a network goes on from that rule if the budget allows.
        require: limits that the policy must be shown to meet, such as "served / demand >= 0.95",
            "overtime <= baseline + 1" or "P(cost > 500) <= 0.01". The names are those of metrics.
        checkpoint: a file in which to keep the run's state. The same call then resumes from it.
            On a CPU and a JAX simulator or table, it ends as an undisturbed one would.
        progress: called after every round with the steps spent, the budget and the updates made.
            Default: a progress bar, in a terminal or a notebook.
        callback: called after every round with the new row of the result's `curve`, as a dict.

    Returns:
        The policy, its certificate, and its returns beside those of the first policy. `print` gives
        a report.
    """
    algorithm = CPI() if algorithm is None else algorithm
    key_of(seed)  # A bad seed is refused before any work.
    if isinstance(algorithm, Exact):
        if tune is not None or require:
            raise InputError(
                f"{'require' if require else 'tune'} is for the method cpi, not exact."
            )
        given = {"budget": budget, "seed": seed or None, "checkpoint": checkpoint}
        for name, value in (given | {"progress": progress, "callback": callback}).items():
            if value is not None:
                warn_of_no_effect(name, "the exact method takes no samples")
        return _warning_of(solve_exactly(problem, algorithm, init))
    inputs = driver.inputs_of(problem, algorithm, init, budget, tune, require)
    inputs = inputs._replace(
        algorithm=inputs.algorithm._filling_device(inputs.problem, int(inputs.budget))
    )
    kept = Checkpoint(checkpoint, inputs, seed) if checkpoint else None
    with inputs.problem.in_use():
        result = _solved(inputs, seed, kept, progress, callback)
    settings = result.settings | ({"init": "uniform"} if is_uniform(init) else {})
    return _warning_of(dataclasses.replace(result, settings=settings))


def _solved(
    inputs: Inputs, seed: int, kept: Checkpoint | None, progress: Any, callback: Any
) -> Result:
    inputs, budget = keeping_steps_to_report(kept.inputs if kept else inputs), int(inputs.budget)
    driving = functools.partial(driven_by, Compiler(inputs, budget))
    forget()

    with watching(progress) as progress, contextlib.ExitStack() as stack:
        with driving():
            now = begun(inputs, key_of(seed))
        raise_for_faults(now.state.meter.faults)
        now = kept.restored(now) if kept else now
        if kept:  # Also after an exception, so that no finished round is lost.
            stack.callback(lambda: kept.write(now))
        exact = _ExactReturns(inputs, kept.returns if kept else [])
        stack.enter_context(_until_interrupted())
        while now.stop == Stop.RUNNING:
            with driving():
                after = driver.advance(inputs, now)
            raise_for_faults(after.state.meter.faults)
            now = exact.noting(after, driving)
            if kept and kept.is_due():
                kept.write(now)
            if callback is not None:
                callback({name: float(x[-1]) for name, x in curve_of(inputs.problem, now).items()})
            progress(int(now.simulator_steps), budget, int(now.updates))

    def finish() -> Result:
        with driving():
            state = now.state
            if now.stop == Stop.RUNNING:
                state = inputs.algorithm._interrupted(inputs.problem, state)
            run = driver.summed_up(inputs, now._replace(state=state))
        result = result_of(inputs, run, exact.returns, seed, budget)
        result = with_episodes(_entered(result, inputs.problem), inputs, run, seed, budget)
        if isinstance(inputs.problem, TabularMDP):
            result = dataclasses.replace(result, **diagnose(inputs.problem, run.policy))
        elif rule := rule_in(result.policy) or rule_in(result.candidate):
            result = dataclasses.replace(result, _rule_record=record_of(rule, inputs.problem))
        return dataclasses.replace(result, policy=jax.device_put(run.policy))

    with contextlib.suppress(KeyboardInterrupt):  # One Ctrl-C this late must not lose the run.
        return finish()
    return finish()


def _entered(result: Result, problem: MDP) -> Result:
    """In the ledger, if it made a test on held-out scenarios."""
    if not (certificate := result.certificate) or not certificate.scenarios:
        return result
    tests = ledger.enter(problem, certificate.delta, [certificate, result.settings])
    return dataclasses.replace(result, certificate=counting(certificate, tests), _tests=tests)


def begun(inputs: Inputs, key: jax.Array) -> Run:
    """Where the host drives. Each kernel compiles while the next is traced."""
    state = driver.beginning.prepare(inputs, key)
    if inputs.algorithm._made_of_kernels:
        inputs.algorithm._prepare(
            inputs.problem, state._replace(meter=state.meter._replace(limit=inputs.budget))
        )
        splitting.prepare(key)
    else:
        driver.stepping.prepare(inputs, state)
    return driver.begin(inputs, key)


class _ExactReturns:
    """On a table, J_D and J_μ of each accepted policy, for the history and the curve."""

    def __init__(self, inputs: Inputs, returns: list[Any]) -> None:
        self._inputs, self._updates, self._latest = inputs, -1, (0.0, 0.0)
        self.returns = returns if isinstance(inputs.problem, TabularMDP) else None

    def noting(self, run: Run, driving: Callable[[], Any]) -> Run:
        table, updates = self._inputs.problem, int(run.updates)
        if self.returns is None or not isinstance(table, TabularMDP):
            return run
        if updates != self._updates or run.stop != Stop.RUNNING:
            values = solver.values(table, run.state.policy)
            self._updates = updates
            self._latest = (table.start @ values, table.restart_distribution() @ values)
        self.returns[:] = [*self.returns, self._latest][:updates]
        curve, source = run._curve, getattr(run.state, "gain_from", "restart")
        with driving():
            row = min(int(run._rounds), len(curve.kl)) - 1
            accepted = put(curve.accepted_return, row, self._latest[source == "restart"])
        return run._replace(_curve=curve._replace(accepted_return=accepted))


@contextlib.contextmanager
def _until_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        pass
    except jax.errors.JaxRuntimeError as error:  # Ctrl-C may land in JAX's part of a callback.
        if "KeyboardInterrupt" not in str(error):
            raise


def _warning_of(result: Result) -> Result:
    for note in result.warnings:
        warnings.warn(note, stacklevel=3)
    return result
