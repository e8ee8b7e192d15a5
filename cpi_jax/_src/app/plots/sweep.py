"""The figures of a sweep. Bars and bands are 95% intervals."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cpi_jax._src.app.plots.run import return_noun, widen
from cpi_jax._src.app.runs.storage import load_without_policy
from cpi_jax._src.app.sweeps import statistics
from cpi_jax._src.app.sweeps.comparison import grouped, improvements, iqm, option_columns
from cpi_jax._src.app.sweeps.folder import RUNS
from cpi_jax._src.app.sweeps.results import Sweep

MOST_VARIANTS, MOST_PANELS, MOST_COLUMNS = 10, 24, 3
CURVE_POINTS, CURVE_DRAWS = 64, 200
SCORE_SPAN = 0.1  # The least that an axis of scores shows.
DASHES = "-", "--", "-.", (0, (4, 4)), ":"

Colours = dict[str, Any]


def sweep_figures(sweep: Sweep) -> dict[str, Figure]:
    everything = sweep._scored.dropna(subset="score")
    runs = _few_variants(everything)
    palette = matplotlib.colormaps["tab10"]
    colours = {name: palette(place % 10) for place, name in enumerate(runs["variant"].unique())}
    points = sweep.curves.merge(runs[["run_id", "problem", "variant", "task"]])
    several = runs["model"].nunique() > 1
    # Users' names are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figures = {
            "scores": _scores(runs, "condition", colours),
            "problems": _scores(runs, "problem", colours) if several else None,
            "improvement": _improvement(runs),
            "profiles": _profiles(runs, colours),
            "sensitivity": _sensitivity(everything, option_columns(sweep.results)),
            "curves": _curves(sweep, runs, points, colours),
            "losses": _losses(runs, points, colours),
        }
        drawn = {name: figure for name, figure in figures.items() if figure is not None}
        for figure in drawn.values() if sweep._unfinished else ():
            figure.supxlabel(textwrap.fill(sweep._unfinished, 70), fontsize="medium", color="C3")
    return drawn


def _few_variants(runs: pd.DataFrame) -> pd.DataFrame:
    """All of them if they are few, and otherwise each method's best on each problem."""
    if runs["variant"].nunique() <= MOST_VARIANTS:
        return runs
    kept = []
    for (_, method), own in grouped(runs, "problem", "method"):
        scores = own.groupby("variant")["score"].agg(statistics.interquartile_mean)
        label = f"{method}, best setting on these seeds" if len(scores) > 1 else method
        kept.append(own[own["variant"] == scores.idxmax()].assign(variant=label))
    return pd.concat(kept)


def _scores(runs: pd.DataFrame, by: str, colours: Colours) -> Figure:
    figure = Figure(layout="constrained")
    for axes, part in _panels(figure, runs, by, height=1.0 + 0.28 * len(colours)):
        found = {variant: iqm(own) for (variant,), own in grouped(part, "variant")}
        _intervals(axes, found, colours)
        axes.set(xlabel="score (interquartile mean)")
        widen(axes, "x", SCORE_SPAN)
    return figure


def _improvement(runs: pd.DataFrame) -> Figure | None:
    pairs = improvements(runs)
    if pairs.empty:
        return None
    pairs = pairs[pairs["variant"] == pairs.groupby("condition")["variant"].transform("first")]
    figure, rows = Figure(layout="constrained"), pairs["over"].nunique()
    for axes, part in _panels(figure, pairs, "condition", height=1.3 + 0.28 * rows):
        found = {row.over: (row.probability, row.low, row.high) for row in part.itertuples()}
        _intervals(axes, found, {})
        axes.axvline(0.5, color="grey", linewidth=0.8)
        axes.set(xlim=(-0.03, 1.03), xlabel=f"P(a run of {part['variant'].iloc[0]}\nscores higher)")
    return figure


def _profiles(runs: pd.DataFrame, colours: Colours) -> Figure:
    figure, levels = Figure(layout="constrained"), np.linspace(min(runs["score"].min(), 0), 1, 101)
    for axes, part in _panels(figure, runs, "condition"):
        for (variant,), own in grouped(part, "variant"):
            scores, strata = own["score"].to_numpy(), own["task"].to_numpy()
            found = statistics.performance_profile(scores, strata, levels)
            _band(axes, levels, found, **_line(colours, variant))
        axes.set(xlabel="score", ylabel="share of runs that reach it", ylim=(-0.03, 1.03))
    return _with_legend(figure, colours)


def _sensitivity(runs: pd.DataFrame, options: Sequence[str]) -> Figure | None:
    """Each option that varies, with the method's other options pooled."""
    parts = [
        own.assign(panel=f"{method}: {name}", value=own[name].fillna("default"))
        for (method,), own in grouped(runs, "method")
        for name in options
        if own.groupby("problem")[name].nunique(dropna=False).max() > 1
    ]
    if not parts:
        return None
    by = "problem" if runs["problem"].nunique() <= MOST_VARIANTS else "condition"
    colours = {name: f"C{place % 10}" for place, name in enumerate(runs[by].unique())}
    figure = Figure(layout="constrained")
    for axes, part in _panels(figure, pd.concat(parts), "panel"):
        values = sorted(part["value"].unique(), key=lambda value: (isinstance(value, str), value))
        for (name,), own in grouped(part, by):
            places = [place for place, value in enumerate(values) if (own["value"] == value).any()]
            found = np.array([iqm(own[own["value"] == values[place]]) for place in places]).T
            _band(axes, places, found, **_line(colours, name), marker="o")
        axes.set_xticks(range(len(values)), [_short(value) for value in values])
        axes.set(ylabel="score (interquartile mean)")
        widen(axes, "y", SCORE_SPAN)
    return _with_legend(figure, colours) if len(colours) > 1 else figure


def _curves(
    sweep: Sweep, runs: pd.DataFrame, points: pd.DataFrame, colours: Colours
) -> Figure | None:
    """A run that has stopped keeps its last policy."""
    if points.empty:
        return None
    figure = Figure(layout="constrained")
    for axes, part in _panels(figure, points, "problem"):
        own_runs = runs[runs["problem"] == part["problem"].iloc[0]]
        clock = "simulator_steps" if part["simulator_steps"].max() > 0 else "update"
        end = max(part[clock].max(), own_runs["simulator_steps"].max(), 2)
        first = min(part[clock][part[clock] > 0].min(), end)
        grid = np.geomspace((first if first > 0 else end) / 2, end, CURVE_POINTS)
        for (variant,), own in grouped(part, "variant"):
            values = [
                run["start_return"].to_numpy()[np.searchsorted(run[clock], grid, "right") - 1]
                for _, run in grouped(own, "run_id")
            ]
            strata = own.groupby("run_id", sort=False)["task"].first().to_numpy()
            found = statistics.bootstrap(
                statistics.interquartile_mean, np.array(values), strata, CURVE_DRAWS
            )
            _band(axes, grid, found, **_line(colours, variant))
        _logarithmic(axes)
        (low, high), noise = axes.get_ylim(), part["gain_error"].median()
        if high - low < 4 * noise:  # Do not magnify rounding into what looks like a difference.
            axes.set_ylim(low - 20 * noise, high + 20 * noise)
        widen(axes, "y")
        one = own_runs.dropna(subset="objective").iloc[0]
        saved = sweep.directory / RUNS / one["run_id"]  # The tables do not say what is an average.
        window = load_without_policy(saved).window if saved.exists() else None
        noun = return_noun(one["objective"] == "cost", one["discount"], window)
        axes.set(xlabel=clock.replace("_", " "), ylabel=f"{noun} from starts (IQM)")
    return _with_legend(figure, colours)


def _losses(runs: pd.DataFrame, points: pd.DataFrame, colours: Colours) -> Figure | None:
    updates = points[points["update"] > 0]
    if updates.empty:
        return None
    scale = runs["restart_gain"].abs().groupby(runs["task"]).max().replace(0, 1)
    loses = updates["gain"] < -updates["gain_error"]
    updates = updates.assign(loses=loses, loss=-updates["gain"] / updates["task"].map(scale))
    figure = Figure(figsize=(10, max(3.6, 1.2 + 0.28 * len(colours))), layout="constrained")
    often, far = figure.subplots(1, 2)
    shares = {}
    for (variant,), own in grouped(updates, "variant"):
        each = own.groupby("run_id").agg(share=("loses", "mean"), task=("task", "first"))
        shares[variant] = statistics.bootstrap(np.mean, *each.to_numpy().T)
        sizes = np.sort(own["loss"][own["loses"]])
        far.step(sizes, np.arange(len(sizes), 0, -1) / len(own), ".-", color=colours[variant])
    _intervals(often, shares, colours)
    often.set(xlabel="share of a run's updates that lose", title="How often")
    far.set(xlabel="loss, as a share of the task's largest total gain", title="How far")
    far.set(ylabel="share of updates that lose as much")
    if loses.any():
        _logarithmic(far, "xy")
    else:
        often.set_xlim(-0.03, 1)
        far.set(xticks=[], yticks=[])
        far.text(0.5, 0.5, "No update lost.", ha="center", transform=far.transAxes)
    return figure


def _panels(
    figure: Figure, table: pd.DataFrame, by: str, height: float = 3.2
) -> Iterator[tuple[Axes, pd.DataFrame]]:
    parts = list(grouped(table, by))
    if len(parts) > MOST_PANELS:
        figure.suptitle(f"The first {MOST_PANELS} of {len(parts):,}")
    parts = parts[:MOST_PANELS]
    columns = 2 if len(parts) == 4 else min(len(parts), MOST_COLUMNS)
    rows = -(-len(parts) // columns)
    figure.set_size_inches(2.5 + 3.8 * columns, 0.6 + height * rows)
    for place, ((title,), part) in enumerate(parts, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(textwrap.fill(re.sub(", ?", ", ", title), 40), fontsize="medium")
        yield axes, part


def _intervals(axes: Axes, found: dict[str, Any], colours: Colours) -> None:
    for place, (name, (value, low, high)) in enumerate(found.items()):
        axes.hlines(place, low, high, colours.get(name, "C0"), linewidth=6, alpha=0.5)
        axes.plot(value, place, "o", color=colours.get(name, "C0"))
    axes.set_yticks(range(len(found)), [textwrap.fill(name, 36) for name in found])
    axes.set_ylim(len(found) - 0.5, -0.5)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", alpha=0.3)


def _line(colours: Colours, name: str) -> dict[str, Any]:
    """Dashes let a line show through one that lies on top of it."""
    return {"color": colours[name], "linestyle": DASHES[list(colours).index(name) % len(DASHES)]}


def _band(axes: Axes, x: Any, found: Any, **style: Any) -> None:
    value, low, high = found
    axes.plot(x, value, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)


def _logarithmic(axes: Axes, which: str = "x") -> None:
    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        getattr(axes, f"{name}axis").set_major_formatter(lambda value, _: f"{value:.0e}")
        getattr(axes, f"{name}axis").set_minor_formatter(lambda *_: "")


def _with_legend(figure: Figure, colours: Colours) -> Figure:
    lines = [Line2D([], [], **_line(colours, name)) for name in colours]
    names = [textwrap.fill(name, 30) for name in colours]
    figure.legend(lines, names, loc="outside right upper", fontsize="small")
    return figure


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else textwrap.shorten(str(value), 24)
