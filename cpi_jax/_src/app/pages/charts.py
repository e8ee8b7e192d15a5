"""Small figures for the page, each as an image that holds its own data."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

FIRST, NEW, LOSS = "#8a939c", "#1b6ca8", "#c8553d"
POLICIES = {"first policy": FIRST, "new policy": NEW}
WIDE, TALL = (4.6, 2.9), (3.5, 3.7)
MOST_POINTS, BINS = 500, 16
STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "cpi-jax",
    "text.parse_math": False,  # Names are the user's text.
}


class Chart(NamedTuple):
    description: str
    address: str


def styled() -> Any:
    """A context for drawing, whatever the user's own style is."""
    return matplotlib.style.context(["default", STYLE])


def spread(gains: np.ndarray, noun: str) -> Chart:
    figure, (axes,) = _figure(WIDE)
    _, edges, bars = axes.hist(gains, min(max(len(gains) // 6, 5), 30), color=NEW, rwidth=0.92)
    for bar, low, high in zip(bars, edges, edges[1:], strict=False):
        bar.set_color(LOSS if low + high < 0 else NEW)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=f"{noun} in one episode", ylabel="episodes")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _chart(figure, f"A histogram of each episode's {noun}")


def pair(actions: np.ndarray, totals: np.ndarray, names: Sequence[str], title: str) -> Chart:
    """`[2, steps]` of one entry of the action, and of the running total; and their `names`."""
    figure, panels = _figure(TALL, 2)
    for axes, rows, name in zip(panels, (actions, totals), names, strict=True):
        for row, (label, colour) in zip(rows, POLICIES.items(), strict=True):
            steps = np.flatnonzero(np.isfinite(row))
            steps = steps[:: -(-len(steps) // MOST_POINTS)]
            style = {"drawstyle": "steps-mid" if rows is actions else "default"}
            marker = "o" if len(steps) == 1 else None
            axes.plot(steps, row[steps], color=colour, label=label, marker=marker, **style)
        axes.set(ylabel=name)
    panels[0].set_title(title, fontsize="medium")
    panels[1].set(xlabel="step")
    panels[1].legend()
    return _chart(figure, f"Both policies on {title}")


def departure(inputs: np.ndarray, answers: np.ndarray, name: str, measure: str) -> Chart:
    """Each policy's mean answer, by one input."""
    figure, (axes,) = _figure(WIDE)
    bins = binned(inputs)
    counts = np.bincount(bins)
    for row, (label, colour) in zip(answers, POLICIES.items(), strict=True):
        means = (np.bincount(bins, x) / counts for x in (inputs, row))
        axes.plot(*means, "o-", color=colour, label=label, markersize=4)
    axes.set(xlabel=name, ylabel=f"mean of {measure}")
    axes.legend()
    return _chart(figure, f"Each policy's {measure}, by {name}")


def timing(gains: np.ndarray, noun: str) -> Chart:
    figure, (axes,) = _figure(WIDE)
    steps = np.unique(np.linspace(0, len(gains), MOST_POINTS).astype(int))
    axes.plot(steps, np.append(0, np.cumsum(gains))[steps], color=NEW)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="steps so far", ylabel=f"mean {noun} so far")
    return _chart(figure, f"How the {noun} builds up over an episode")


def learning(steps: np.ndarray, values: np.ndarray, label: str) -> Chart:
    figure, (axes,) = _figure(WIDE)
    known = np.isfinite(values)
    axes.plot(steps[known], values[known], color=NEW)
    axes.set(xlabel="simulator steps", ylabel=label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _chart(figure, f"The {label}, by simulator steps")


def binned(values: np.ndarray) -> np.ndarray:
    """The place of each among groups of about one size, in order, with none empty."""
    edges = np.unique(values)
    edges = edges if len(edges) <= 2 * BINS else np.quantile(values, np.arange(BINS) / BINS)
    return np.unique(np.searchsorted(edges, values, "right"), return_inverse=True)[1]


def _figure(size: tuple[float, float], panels: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    axes[-1].xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return figure, axes


def _chart(figure: Figure, description: str) -> Chart:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return Chart(
        description, f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
    )
