"""A sweep's figures of how soon its methods gain."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cpi_jax._src.app.plots.panels import (
    Colours,
    draw_band,
    draw_intervals,
    line_styles,
    make_logarithmic,
    panels,
    with_legend,
)
from cpi_jax._src.app.plots.run import return_noun, widen
from cpi_jax._src.app.runs.storage import load_without_policy
from cpi_jax._src.app.sweeps import statistics
from cpi_jax._src.app.sweeps.comparison import grouped, iqm
from cpi_jax._src.app.sweeps.folder import RUNS
from cpi_jax._src.app.sweeps.progress import THRESHOLD, Held, each_curve, floor_of, policy_of
from cpi_jax._src.app.sweeps.results import Sweep

POINTS, DRAWS = 200, 200
BEYOND = 1.06  # So that what a closing test accepts can be seen.
EARLY = 0.02  # If most updates come within this share of the steps, the axis is logarithmic.
LEARNER: dict[str, Any] = {"linestyle": "-", "linewidth": 0.8, "alpha": 0.6}
FLOOR: dict[str, Any] = {"linestyle": ":", "linewidth": 2}


def curves(sweep: Sweep, runs: pd.DataFrame, colours: Colours) -> Figure | None:
    """The policy in hand; and beside a gate's, its learner's and the gain that it has proved."""
    runs = runs[runs["run_id"].isin(sweep.curves["run_id"])]
    if runs.empty:
        return None
    figure, styles = Figure(layout="constrained"), line_styles(colours)
    for axes, part in panels(figure, runs, "problem"):
        points = sweep.curves[sweep.curves["run_id"].isin(part["run_id"])]
        clock, grid = _clock(axes, part, points)
        for (variant,), own in grouped(part, "variant"):
            held = _typical(own, points, functools.partial(policy_of, clock=clock), grid)
            draw_band(axes, grid, held, **styles[variant])
            others = [
                ("a gate's learner", sweep.learners, lambda _, x: Held.of(x), LEARNER),
                ("first policy + proved gain", points, floor_of, FLOOR),
            ]
            for name, table, read, style in others:
                if found := _typical(own, table, read, grid):
                    axes.plot(grid, found.value, color=colours[variant], **style)
                    styles[name] = style | {"color": "black"}
        (low, high), noise = axes.get_ylim(), points["gain_error"].median()
        if high - low < 4 * noise:  # Do not magnify rounding into what looks like a difference.
            axes.set_ylim(low - 20 * noise, high + 20 * noise)
        widen(axes, "y")
        axes.set(ylabel=f"{_noun(sweep, part)} from starts (IQM)")
    return with_legend(figure, styles)


def areas(runs: pd.DataFrame, colours: Colours) -> Figure | None:
    if runs.empty:
        return None
    figure = Figure(layout="constrained")
    for axes, part in panels(figure, runs, "problem", height=1.2 + 0.28 * len(colours)):
        draw_intervals(
            axes, {x: iqm(own, "area") for (x,), own in grouped(part, "variant")}, colours
        )
        axes.set(xlabel="mean gain over the budget,\nas a share of the best final gain (IQM)")
        widen(axes, "x", 0.1)
    return figure


def thresholds(runs: pd.DataFrame, colours: Colours) -> Figure | None:
    """A dot for each run that got there."""
    if runs.empty:
        return None
    figure = Figure(layout="constrained")
    for axes, part in panels(figure, runs, "problem", height=1.2 + 0.28 * len(colours)):
        labels, budget, soonest = [], part["budget"].max(), part["steps_to_threshold"].min()
        for place, ((variant,), own) in enumerate(grouped(part, "variant")):
            steps = own["steps_to_threshold"][np.isfinite(own["steps_to_threshold"])]
            axes.plot(steps, [place] * len(steps), "o", color=colours[variant], alpha=0.5)
            labels.append(f"{variant} ({len(steps):,} of {len(own):,})")
        make_logarithmic(axes)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(ylim=(len(labels) - 0.5, -0.5), xlim=(min(soonest / 2, budget / 20), 1.2 * budget))
        axes.set(xlabel=f"steps to {THRESHOLD:.0%} of the best final gain")
        axes.grid(axis="x", alpha=0.3)
    return figure


def _clock(axes: Axes, runs: pd.DataFrame, points: pd.DataFrame) -> tuple[str, np.ndarray]:
    """The column for this axis, and the places on it."""
    clock = "simulator_steps" if points["simulator_steps"].max() > 0 else "update"
    end = BEYOND * max(points[clock].max(), runs["simulator_steps"].max(), 2)
    times = points[points[clock] > 0].groupby("run_id")[clock]
    axes.set(xlabel=clock.replace("_", " "))
    if not (times.median() < EARLY * end).any():
        axes.ticklabel_format(axis="x", scilimits=(0, 3))
        return clock, np.linspace(0, end, POINTS)
    make_logarithmic(axes)
    return clock, np.geomspace(times.min().min() / 2, end, POINTS)


def _typical(
    runs: pd.DataFrame, points: pd.DataFrame, read: Callable[..., Any], grid: np.ndarray
) -> statistics.Interval | None:
    """Over the runs for which `read(run, points)` gives a `Held`."""
    found = [(run["task"], read(run, own)) for run, own in each_curve(runs, points)]
    if not (found := [(task, held.at(grid)) for task, held in found if held]):
        return None
    strata, values = map(np.array, zip(*found, strict=True))
    return statistics.bootstrap(statistics.interquartile_mean, values, strata, DRAWS)


def _noun(sweep: Sweep, runs: pd.DataFrame) -> str:
    one = runs.dropna(subset="objective").iloc[0]
    saved = sweep.directory / RUNS / one["run_id"]  # The tables do not say what is an average.
    window = load_without_policy(saved).window if saved.exists() else None
    return return_noun(one["objective"] == "cost", one["discount"], window)
