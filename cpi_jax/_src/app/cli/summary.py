"""A sweep's summary, as the command prints it."""

from typing import Any

import numpy as np

from cpi_jax._src.app.cli.report import escaped
from cpi_jax._src.app.runs.numbers import aligned
from cpi_jax._src.app.sweeps.progress import THRESHOLD

MOST_ROWS = 120
FOOTNOTE = (
    "Interquartile means, with 95% bootstrap intervals, too narrow below about ten seeds.\n"
    "On a table, a score of 0 is the uniform policy's and 1 the optimum's.\n"
    f"The area is the mean gain over the budget. It and the {THRESHOLD:.0%} are shares of the best "
    "final gain.\n"
    "An update of pg, npg or ppo covers many gradient steps, whose losses can cancel."
)


def describe_summary(summary: Any) -> str:
    """A sweep's `summary()`, as a table for each problem."""

    def figure(row: Any, name: str) -> str:
        value, low, high = (row[name + end] for end in ("", "_low", "_high"))
        return (
            "" if np.isnan(value) else f"{value:.5g}" + f" [{low:.5g}, {high:.5g}]" * (low <= high)
        )

    parts = []
    for problem, part in summary.head(MOST_ROWS).groupby("problem", sort=False):
        noun = "cost" if (part["objective"] == "cost").any() else "return"
        heads = "score", f"{noun} from starts", "area", f"steps to {THRESHOLD:.0%}", "steps"
        rows = [["", "runs", *heads, "updates that lose"]]
        for row in part.to_dict("records"):
            runs = f"{row['runs']:,}" + f" ({row['failed']:,} failed)" * (row["failed"] > 0)
            share, steps = row["losing_share"], f"{row['simulator_steps']:.2g}"
            losing = f"{share:.1%}, by up to {row['largest_loss']:.2g}" if share > 0 else "none"
            soon = f"{row['area']:.2f}", f"{row['steps_to_threshold']:.2g}".replace("inf", "never")
            soon = ("", "") if np.isnan(row["area"]) else soon
            figures = figure(row, "score"), figure(row, "start_return"), *soon
            rows.append([escaped(row["variant"]), runs, *figures, steps, losing])
        parts.append("\n".join([escaped(problem), *aligned(rows)]))
    more = f"{len(summary) - MOST_ROWS:,} more rows are left out. " * (len(summary) > MOST_ROWS)
    return "\n\n".join([*parts, more + FOOTNOTE])
