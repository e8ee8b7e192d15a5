"""The commands that make or judge one policy."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cpi_jax._src.app.cli.options import (
    POLICY_FORMS,
    Average,
    Code,
    Delta,
    Discount,
    Floored,
    GainFrom,
    Horizon,
    Init,
    Json,
    Memory,
    Model,
    Require,
    Restart,
    Seed,
    Start,
    WarmUp,
    Window,
    option,
)
from cpi_jax._src.app.cli.terminal import working
from cpi_jax._src.app.runs.progress import RUN, progress_bar
from cpi_jax._src.base.errors import InputError, check_count, warn_of_no_effect

NOT_BETTER = 3


def solve(
    context: typer.Context,
    model: Model,
    method: Annotated[str, option("See `cpi-jax list`.", "NAME")] = "cpi",
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    warm_up: WarmUp = None,
    window: Window = None,
    floored: Floored = False,
    memory: Memory = None,
    restart: Restart = "own",
    start: Start = None,
    tolerance: Annotated[
        float | None, option("Converge once the first-order gain is below this.", "T")
    ] = None,
    epsilon: Annotated[float | None, option("The paper's normalised tolerance.", "E")] = None,
    delta: Delta = None,
    budget: Annotated[
        float | None,
        option(
            "The most simulator steps. For cpi: 1e9 on tables, 1e6 on environments, else 5e7.",
            "STEPS",
        ),
    ] = None,
    seed: Seed = 0,
    init: Init = None,
    tune: Annotated[
        list[str] | None, option("Search a parameter of the --init rule.", "NAME=LOW:HIGH")
    ] = None,
    require: Require = None,
    gain_from: GainFrom = None,
    start_margin: Annotated[
        float | None, option("Also certify a loss below this from the start states.", "M")
    ] = None,
    chooser: Annotated[
        str | None,
        option("ppo, npg, pg, pooled, one-step, regression, policy-search or exact.", "NAME"),
    ] = None,
    max_updates: Annotated[int | None, option("The most entries in the history.", "N")] = None,
    patience: Annotated[
        int | None, option("Rounds in vain before cpi stalls. Default: 6.", "N")
    ] = None,
    alpha: Annotated[float | None, option("The step of cpi-alpha.", "A")] = None,
    learning_rate: Annotated[float | None, option("For pg, ppo and exact npg.", "RATE")] = None,
    entropy: Annotated[float | None, option("The entropy bonus of pg and ppo.", "WEIGHT")] = None,
    iterations: Annotated[int | None, option("Gradient steps with --exact.", "N")] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Exact advantages, for cpi-paper, pg and npg.")
    ] = False,
    first_order: Annotated[
        bool, typer.Option("--first-order", help="On a simulator, also bound the first-order gain.")
    ] = False,
    code: Code = None,
    out: Annotated[Path | None, option("Save the run in this folder. It resumes.", "DIR")] = None,
    as_json: Json = False,
) -> None:
    """Find a better policy, and say what is certain about it."""
    from cpi_jax._src.app.cli import report
    from cpi_jax._src.app.formats import files
    from cpi_jax._src.app.names import methods, models, policies
    from cpi_jax._src.app.runs import solve as solving
    from cpi_jax._src.app.runs import storage

    flags = {
        "tolerance": tolerance,
        "epsilon": epsilon,
        "delta": delta,
        "gain_from": gain_from,
        "start_margin": start_margin,
        "chooser": chooser,
        "max_updates": max_updates,
        "patience": patience,
        "alpha": alpha,
        "learning_rate": learning_rate,
        "entropy": entropy,
        "iterations": iterations,
        "horizon": horizon if method == "exact" else None,
        "exact": exact or None,
        "first_order": first_order or None,
    }
    options = {name: value for name, value in flags.items() if value is not None}
    for name in sorted(options.keys() - methods.defaults_of(methods.method_class(method)).keys()):
        raise InputError(f"--{name.replace('_', '-')} does not apply to --method {method}.")
    if method == "exact":
        _check_unsampled(warm_up, window, floored)
    with working():
        policies.check_code(code, init)
        algorithm = methods.named_method(method, options)
        steps = None if budget is None else check_count("--budget", budget, 1, 10**18)
        terms = discount, horizon, average, warm_up, window, floored, memory
        problem = models.with_starts(models.named_model(model).at(*terms), start, restart)
        first = None if init is None else policies.named_policy(init, problem, code or [])
        checkpoint = out / storage.CHECKPOINT if out and method != "exact" else None
        if out:
            context.with_resource(files.locked(out))
            storage.prepare(out, resuming=checkpoint is not None and checkpoint.exists())
        with progress_bar(RUN) as progress:
            result = solving.solve(
                problem,
                algorithm,
                seed=seed,
                budget=steps,
                init=first,
                tune=policies.named_bounds(tune) if tune else None,
                require=require or (),
                checkpoint=checkpoint,
                progress=None if method == "exact" else progress,
            )
        result.settings.update(models.names_given(model, restart, start, init))
        text = f"{report.describe_model(model, problem)}\n{report.describe_result(result)}"
    try:
        if out:
            storage.write_run(result, out)
            text += f"\nSaved in {out}"
            if result.stop_reason == "interrupted":
                text += ". The same command resumes."
            elif checkpoint:
                checkpoint.unlink(missing_ok=True)
    finally:  # A full disk should not cost the user the report as well.
        print(json.dumps(result.to_dict(), allow_nan=False) if as_json else text)


def evaluate(
    model: Model,
    policy: Annotated[str, option(f"{POLICY_FORMS}.", "POLICY", "--policy")],
    baseline: Annotated[str | None, option("Also test the gain over this one.", "POLICY")] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    warm_up: WarmUp = None,
    window: Window = None,
    floored: Floored = False,
    restart: Restart = "own",
    start: Start = None,
    rollouts: Annotated[
        float | None,
        option("Sample this many. Default: exact on tables, 1e3 on environments, else 1e4.", "N"),
    ] = None,
    delta: Delta = None,
    seed: Seed = 0,
    code: Code = None,
    as_json: Json = False,
) -> None:
    """Give a policy's returns: exactly on a table, and otherwise with intervals."""
    from cpi_jax._src.app.cli import report
    from cpi_jax._src.app.names import models, policies
    from cpi_jax._src.app.runs import evaluate as evaluating
    from cpi_jax._src.world.table import TabularMDP

    with working():
        policies.check_code(code, policy, baseline)
        terms = discount, horizon, average, warm_up, window, floored
        problem = models.with_starts(models.named_model(model).at(*terms), start, restart)
        if rollouts is None and isinstance(problem, TabularMDP):
            _check_unsampled(warm_up, window, floored)
        found = evaluating.evaluate(
            problem,
            policies.named_policy(policy, problem, code or []),
            baseline=None
            if baseline is None
            else policies.named_policy(baseline, problem, code or []),
            rollouts=None if rollouts is None else check_count("--rollouts", rollouts),
            seed=seed,
            delta=0.05 if delta is None else delta,
        )
    text = f"{report.describe_model(model, problem)}\n\n{found}"
    print(json.dumps(found.to_dict(), allow_nan=False) if as_json else text)


def certify(
    model: Model,
    policy: Annotated[str, option(f"The candidate: {POLICY_FORMS}.", "POLICY", "--policy")],
    baseline: Annotated[str, option("The policy to beat.", "POLICY")],
    margin: Annotated[
        float, option("The gain to exceed. A negative one asks for 'no worse than'.", "M")
    ] = 0.0,
    budget: Annotated[
        float | None,
        option("The most simulator steps. Default: 1e7; on an environment, 1e6.", "STEPS"),
    ] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    warm_up: WarmUp = None,
    window: Window = None,
    floored: Floored = False,
    require: Require = None,
    gain_from: GainFrom = None,
    restart: Restart = "own",
    start: Start = None,
    delta: Delta = None,
    seed: Seed = 0,
    code: Code = None,
    as_json: Json = False,
) -> None:
    """Test whether a policy beats another. Exit with 0 if that is shown, and otherwise with 3."""
    from cpi_jax._src.app.cli import report
    from cpi_jax._src.app.names import models, policies
    from cpi_jax._src.app.runs import certify as certifying

    with working():
        if restart != "own" and gain_from != "restart":
            warn_of_no_effect("--restart", "the test is from starts, without --gain-from restart")
        policies.check_code(code, policy, baseline)
        terms = discount, horizon, average, warm_up, window, floored
        problem = models.with_starts(models.named_model(model).at(*terms), start, restart)
        found = certifying.certify(
            problem,
            policies.named_policy(policy, problem, code or []),
            baseline=policies.named_policy(baseline, problem, code or []),
            margin=margin,
            budget=None if budget is None else check_count("--budget", budget, 1, 10**18),
            delta=0.05 if delta is None else delta,
            seed=seed,
            gain_from=gain_from or "start",
            require=require or (),
        )
    text = f"{report.describe_model(model, problem)}\n\n{found}"
    print(json.dumps(found.to_dict(), allow_nan=False) if as_json else text)
    raise typer.Exit(0 if found.verdict == "better" else NOT_BETTER)


def _check_unsampled(warm_up: int | None, window: int | None, floored: bool) -> None:
    if floored or (warm_up, window) != (None, None):
        raise InputError(
            "--warm-up, --window and --floored are for sampling, and do not apply to exact "
            "figures. An exact average is for the long run."
        )
