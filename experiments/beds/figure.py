"""The test beds' results, as a table and a figure: python -m experiments.beds.figure"""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from experiments.beds.cases import CASES
from experiments.figures.common import FOLDER

RESULTS = Path(__file__).resolve().parent / "results.csv"
MARKERS = {
    "rule": ("usual rule", "o", "0.55"),
    "myopic-2": ("myopic-2", "^", "C2"),
    "capped base-stock": ("capped base-stock", "v", "C4"),
    "robust fluid": ("robust fluid", "s", "C1"),
    "published PPO": ("Dai and Gluzman's PPO", "x", "C3"),
    "cost": ("cpi", "D", "C0"),
}
LAYOUT = [
    ["lost sales", "perishable", "long lead times"],
    ["lost sales", "criss-cross", "dual sourcing"],
    ["lost sales", "criss-cross", "six-class"],
]


def results():
    """A gap is in % of the optimum, or of the rule's cost where no optimum is known."""
    runs = pd.read_csv(RESULTS, index_col="case")
    runs = runs.reindex([name for name in CASES if name in runs.index])
    published = pd.DataFrame({name: CASES[name].published for name in runs.index}).T
    runs = runs.join(published.drop(columns="optimum", errors="ignore"))
    return runs.assign(
        group=[CASES[name].group for name in runs.index],
        reference=(reference := runs["optimum"].fillna(runs["rule"])),
        gap=100 * (runs["cost"] / reference - 1),
        share=(runs["rule"] - runs["cost"]) / (runs["rule"] - runs["optimum"]),
        shown=runs["bound"] / runs["saving"],
    )


def table(runs):
    columns = {"gap": ["count", "mean", "max"], "share": "min", "shown": ["median", "min", "max"]}
    return runs.groupby("group", sort=False).agg(columns | {"updates": "sum"}).round(3)


def draw(runs):
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels, legend = figure.subplot_mosaic(LAYOUT, height_ratios=[3, 2, 1]), {}
    for group, own in runs.groupby("group"):
        axes, names = panels[group], [name.partition(" ")[2] for name in own.index]
        for column, (label, marker, colour) in MARKERS.items():
            if column in own and own[column].notna().any():
                gaps = 100 * (own[column] / own["reference"] - 1)
                error = 200 * own["cost_error"] / own["reference"] if column == "cost" else None
                style = {"fmt": marker, "color": colour, "markersize": 5}
                legend[label] = axes.errorbar(gaps, names, xerr=error, **style)
        above = "the optimum" if own["optimum"].notna().all() else "the rule"
        options = ", ".join(CASES[own.index[0]].options).replace("_", " ")
        axes.axvline(0, color="0.8", zorder=0)
        axes.locator_params("x", nbins=5)
        axes.set(title=group, xlabel=f"% above {above}", ylabel=options)
        axes.set_ylim(len(own) - 0.5, -0.5)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    return figure


def main():
    runs = results()
    print(table(runs).to_string())
    draw(runs).savefig(FOLDER / "beds.png", dpi=100)


if __name__ == "__main__":
    main()
