"""The figures of a sweep. Bars and bands are 95% intervals."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cpi_jax._src.app.plots.learning import areas, curves, thresholds
from cpi_jax._src.app.plots.panels import (
    MOST_PANELS,
    Colours,
    draw_band,
    draw_intervals,
    line_styles,
    make_logarithmic,
    panels,
    titled,
    with_legend,
)
from cpi_jax._src.app.plots.run import widen
from cpi_jax._src.app.sweeps import statistics
from cpi_jax._src.app.sweeps.comparison import grouped, improvements, iqm, option_columns
from cpi_jax._src.app.sweeps.progress import THRESHOLD, with_speeds
from cpi_jax._src.app.sweeps.results import Sweep

MOST_VARIANTS = 10
SCORE_SPAN = 0.1  # The least that an axis of scores shows.


def sweep_figures(sweep: Sweep) -> dict[str, Figure]:
    everything = sweep._scored.dropna(subset="score")
    runs = _pooled(_few_variants(everything))
    palette = matplotlib.colormaps["tab10"]
    colours = {name: palette(place % 10) for place, name in enumerate(runs["variant"].unique())}
    points = sweep.curves.merge(runs[["run_id", "condition", "variant", "task"]])
    timed = with_speeds(runs, sweep.curves, THRESHOLD).dropna(subset="area")
    several = runs["problem"].nunique() > runs["condition"].nunique()
    # Users' names are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figures = {
            "scores": _scores(runs, "condition", colours),
            "problems": _scores(runs, "problem", colours) if several else None,
            "improvement": _improvement(runs),
            "profiles": _profiles(runs, colours),
            "sensitivity": _sensitivity(everything, option_columns(sweep.results)),
            "curves": curves(sweep, runs, colours),
            "areas": areas(timed, colours),
            "thresholds": thresholds(timed, colours),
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


def _pooled(runs: pd.DataFrame) -> pd.DataFrame:
    """A panel pools only models that ran the same variants. It names them, unless it has all."""
    variants = runs.groupby("problem")["variant"].transform(lambda x: str(sorted(set(x))))
    models = runs.groupby(["condition", variants])["model"]
    names = models.transform(lambda x: " + ".join(x.unique()))
    named = (names + ", " + runs["condition"]).str.removesuffix(", ")
    has_all = models.transform("nunique") == max(runs["model"].nunique(), 2)
    return runs.assign(condition=runs["condition"].where(has_all, named))


def _scores(runs: pd.DataFrame, by: str, colours: Colours) -> Figure:
    figure = Figure(layout="constrained")
    for axes, part in panels(figure, runs, by, height=1.0 + 0.28 * len(colours)):
        found = {variant: iqm(own) for (variant,), own in grouped(part, "variant")}
        draw_intervals(axes, found, colours)
        axes.set(xlabel="score (interquartile mean)")
        widen(axes, "x", SCORE_SPAN)
    return figure


def _improvement(runs: pd.DataFrame) -> Figure | None:
    pairs = improvements(runs)
    if pairs.empty:
        return None
    pairs = pairs[pairs["variant"] == pairs.groupby("condition")["variant"].transform("first")]
    figure, rows = Figure(layout="constrained"), pairs["over"].nunique()
    for axes, part in panels(figure, pairs, "condition", height=1.3 + 0.28 * rows):
        found = {row.over: (row.probability, row.low, row.high) for row in part.itertuples()}
        draw_intervals(axes, found, {})
        axes.axvline(0.5, color="grey", linewidth=0.8)
        axes.set(xlim=(-0.03, 1.03), xlabel=f"P(a run of {part['variant'].iloc[0]}\nscores higher)")
    return figure


def _profiles(runs: pd.DataFrame, colours: Colours) -> Figure:
    figure, levels = Figure(layout="constrained"), np.linspace(min(runs["score"].min(), 0), 1, 101)
    for axes, part in panels(figure, runs, "condition"):
        for (variant,), own in grouped(part, "variant"):
            scores, strata = own["score"].to_numpy(), own["task"].to_numpy()
            found = statistics.performance_profile(scores, strata, levels)
            draw_band(axes, levels, found, **line_styles(colours)[variant])
        axes.set(xlabel="score", ylabel="share of runs that reach it", ylim=(-0.03, 1.03))
    return with_legend(figure, line_styles(colours))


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
    for axes, part in panels(figure, pd.concat(parts), "panel"):
        values = sorted(part["value"].unique(), key=lambda value: (isinstance(value, str), value))
        for (name,), own in grouped(part, by):
            places = [place for place, value in enumerate(values) if (own["value"] == value).any()]
            found = np.array([iqm(own[own["value"] == values[place]]) for place in places]).T
            draw_band(axes, places, found, **line_styles(colours)[name], marker="o")
        axes.set_xticks(range(len(values)), [_short(value) for value in values])
        axes.set(ylabel="score (interquartile mean)")
        widen(axes, "y", SCORE_SPAN)
    return with_legend(figure, line_styles(colours)) if len(colours) > 1 else figure


def _losses(runs: pd.DataFrame, points: pd.DataFrame, colours: Colours) -> Figure | None:
    updates = points[points["update"] > 0]
    if updates.empty:
        return None
    scale = runs["restart_gain"].abs().groupby(runs["task"]).max().replace(0, 1)
    loses = updates["gain"] < -updates["gain_error"]
    updates = updates.assign(loses=loses, loss=-updates["gain"] / updates["task"].map(scale))
    parts = list(grouped(updates, "condition"))[:MOST_PANELS]
    height = max(3.6, 1.2 + 0.28 * updates.groupby("condition")["variant"].nunique().max())
    figure = Figure(figsize=(10, height * len(parts)), layout="constrained")
    rows = figure.subplots(len(parts), 2, squeeze=False)
    for (often, far), ((condition,), part) in zip(rows, parts, strict=True):
        _draw_losses(often, far, part, colours)
        often.set_title(f"{titled(condition)}\nHow often".strip(), fontsize="medium")
        far.set_title("How far", fontsize="medium")
    return figure


def _draw_losses(often: Axes, far: Axes, updates: pd.DataFrame, colours: Colours) -> None:
    shares = {}
    for (variant,), own in grouped(updates, "variant"):
        each = own.groupby("run_id").agg(share=("loses", "mean"), task=("task", "first"))
        shares[variant] = statistics.bootstrap(np.mean, *each.to_numpy().T)
        sizes = np.sort(own["loss"][own["loses"]])
        far.step(sizes, np.arange(len(sizes), 0, -1) / len(own), ".-", color=colours[variant])
    draw_intervals(often, shares, colours)
    often.set(xlabel="share of a run's updates that lose")
    far.set(xlabel="loss, as a share of the task's largest total gain")
    far.set(ylabel="share of updates that lose as much")
    if updates["loses"].any():
        make_logarithmic(far, "xy")
    else:
        often.set_xlim(-0.03, 1)
        far.set(xticks=[], yticks=[])
        far.text(0.5, 0.5, "No update lost.", ha="center", transform=far.transAxes)


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else textwrap.shorten(str(value), 24)
