"""The commands that make many runs."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cpi_jax._src.app.cli.options import (
    Average,
    Discount,
    Floored,
    Horizon,
    Init,
    Json,
    Memory,
    Model,
    Restart,
    Start,
    WarmUp,
    Window,
    option,
)
from cpi_jax._src.app.cli.terminal import working
from cpi_jax._src.app.runs.progress import progress_bar
from cpi_jax._src.base.errors import InputError, warn_of_no_effect

Cluster = Annotated[str | None, option("Run on this Dask scheduler's workers.", "ADDRESS")]
Width = Annotated[
    int | None, option("Runs under one vmap on each device. Default: by the hardware.", "N")
]
Out = Annotated[Path | None, option("The folder for the results. It resumes.", "DIR")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="List the runs, compilations and memory, and stop.")
]


def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.toml", help="What to run.")],
    out: Out = None,
    cluster: Cluster = None,
    width: Width = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Make every run of a spec. The same command resumes or extends the sweep."""
    if dry_run:
        _print_plan(spec, width, cluster, as_json)
    else:
        _print_sweep(_run(spec, out, cluster=cluster, width=width), [], as_json)


def compare(
    model: Model,
    methods: Annotated[str, option("See `cpi-jax list`.", "A,B,C")] = "cpi,pg,npg,ppo",
    seeds: Annotated[int, option("Runs of each method.", "N")] = 5,
    budget: Annotated[
        float, option("The most simulator steps in each run, for every method.", "STEPS")
    ] = 1e7,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    warm_up: WarmUp = None,
    window: Window = None,
    floored: Floored = False,
    memory: Memory = None,
    restart: Restart = "own",
    start: Start = None,
    init: Init = None,
    out: Out = None,
    cluster: Cluster = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Run several methods, at their default settings, and give a table and plots."""
    keys: dict[str, Any]
    keys = {"model": model, "discount": discount, "restart": restart, "start": start, "init": init}
    keys |= {"horizon": horizon, "average": average or None, "floored": floored or None}
    keys |= {"warm_up": warm_up, "window": window, "memory": memory}
    spec: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    spec |= {"budget": budget, "seeds": seeds, "methods": [m.strip() for m in methods.split(",")]}
    if dry_run:
        _print_plan(spec, None, cluster, as_json)
    else:
        found = _run(spec, out, cluster=cluster)
        _print_sweep(found, save_figures(found.directory), as_json)


def save_figures(directory: Path) -> list[Path]:
    with working():
        from cpi_jax._src.app.plots import files, plot

        return files.save_figures(plot.plot(directory), directory)


def _run(spec: Any, out: Path | None, **options: Any) -> Any:
    if out is None:
        raise InputError("Give a folder for the results, with --out DIR.")
    try:
        with working(), progress_bar("{:,} of {:,} runs") as progress:
            from cpi_jax._src.app.sweeps.sweep import sweep

            return sweep(spec, out, progress=progress, **options)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for the batch that the devices are running.


def _print_plan(spec: Any, width: int | None, cluster: str | None, as_json: bool) -> None:
    with working():
        from cpi_jax._src.app.sweeps.plan import plan_sweep

        if cluster is not None:
            warn_of_no_effect("--cluster", "a dry run plans for this machine")
        plan = plan_sweep(spec, width=width)
    fields = {name: value for name, value in vars(plan).items() if not name.startswith("_")}
    print(json.dumps(fields) if as_json else plan)


def _print_sweep(found: Any, figures: list[Path], as_json: bool) -> None:
    from cpi_jax._src.app.cli.summary import describe_summary
    from cpi_jax._src.app.runs.result import plain

    summary, errors = found.summary(), found.results["error"].dropna()
    if as_json:
        counts = {"runs": len(found.results), "failed": len(errors)}
        print(json.dumps(counts | {"summary": plain(summary.to_dict("records"))}))
    else:
        print(describe_summary(summary))
        print(f"\n{len(found.results):,} runs are in {found.directory / 'results.csv'}")
        print("\n".join(map(str, figures)) or f"For figures: cpi-jax plot {found.directory}")
    for error, count in errors.value_counts().head(5).items():
        print(f"warning: {count:,} of the runs failed: {error}", file=sys.stderr)
    if len(errors) == len(found.results):
        raise typer.Exit(1)
