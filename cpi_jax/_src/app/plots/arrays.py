"""The figures of what `run` returns: a line for each run of a batch."""

from matplotlib.figure import Figure

from cpi_jax._src.app.plots.run import return_noun, widen
from cpi_jax._src.methods.driver import Run


def array_figures(runs: Run) -> dict[str, Figure]:
    frame, figures, terms = runs.to_frame(), {}, runs._terms
    assert terms is not None
    bound = "certified gain" if terms.bounded else "floored bound on the gain"
    source = runs.certificate.gain_from if runs.certificate else "restart"
    noun = return_noun(False, terms.discount, terms.window)
    drawings = {
        "returns": ("estimated_return", f"the method's estimate of its {noun}"),
        "gains": ("total_gain_at_least", f"{bound} from {source}s"),
        "step_sizes": ("alpha", "step size α"),
    }
    for name, (column, label) in drawings.items():
        known = frame.dropna(subset=column)
        if len(known):
            figures[name] = Figure(figsize=(6, 3.8), layout="constrained")
            axes, faint = figures[name].subplots(), max(1 / known["run"].nunique() ** 0.5, 0.1)
            for _, one in known.groupby("run"):
                axes.step(one["simulator_steps"], one[column], "C0.-", where="post", alpha=faint)
            axes.set(xlabel="simulator steps", ylabel=label, xlim=(0, None))
            widen(axes, "y")
            axes.set_title(terms.method, parse_math=False)
    return figures
