"""What a sweep's figures are drawn with."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cpi_jax._src.app.sweeps.comparison import grouped

MOST_PANELS, MOST_COLUMNS = 24, 3
DASHES = "-", "--", "-.", (0, (4, 4))

Colours = dict[str, Any]


def panels(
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
        axes.set_title(titled(title), fontsize="medium")
        yield axes, part


def titled(name: str) -> str:
    name = re.sub("restart=own, |, restart=own$", "", name)
    return textwrap.fill(re.sub(", ?", ", ", name), 40)


def draw_intervals(axes: Axes, found: dict[str, Any], colours: Colours) -> None:
    for place, (name, (value, low, high)) in enumerate(found.items()):
        axes.hlines(place, low, high, colours.get(name, "C0"), linewidth=6, alpha=0.5)
        axes.plot(value, place, "o", color=colours.get(name, "C0"))
    axes.set_yticks(range(len(found)), [textwrap.fill(name, 36) for name in found])
    axes.set_ylim(len(found) - 0.5, -0.5)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", alpha=0.3)


def line_styles(colours: Colours) -> dict[str, dict[str, Any]]:
    """Dashes let a line show through one that lies on top of it."""
    pairs = zip(colours, itertools.cycle(DASHES))
    return {name: {"color": colours[name], "linestyle": dashes} for name, dashes in pairs}


def draw_band(axes: Axes, x: Any, found: Any, **style: Any) -> None:
    value, low, high = found
    axes.plot(x, value, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)


def make_logarithmic(axes: Axes, which: str = "x") -> None:
    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        getattr(axes, f"{name}axis").set_major_formatter(lambda value, _: f"{value:.0e}")
        getattr(axes, f"{name}axis").set_minor_formatter(lambda *_: "")


def with_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> Figure:
    lines = [Line2D([], [], **style) for style in styles.values()]
    names = [textwrap.fill(name, 30) for name in styles]
    figure.legend(lines, names, loc="outside right upper", fontsize="small")
    return figure
