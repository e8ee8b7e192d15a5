"""The figures of whatever was saved."""

import os
from pathlib import Path

from matplotlib.figure import Figure

from cpi_jax._src.app.plots.arrays import array_figures
from cpi_jax._src.app.plots.run import run_figures
from cpi_jax._src.app.plots.sweep import sweep_figures
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.storage import MANIFEST, load_without_policy
from cpi_jax._src.app.sweeps.results import Sweep
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.methods.driver import Run


def plot(found: Result | Run | Sweep | str | os.PathLike[str], /) -> dict[str, Figure]:
    """The figures that apply to a result, a sweep or the folder of either, by name.

    For a run: "returns", "occupancy", and if there are enough updates "step_sizes" and "gains". For
    a sweep: "scores", "problems", "improvement", "profiles", "sensitivity", "curves", "areas",
    "thresholds" and "losses".

    Args:
        found: what `solve`, `run` or `sweep` returns, or its folder.

    Returns:
        Matplotlib figures. Nothing is shown or saved.
    """
    if isinstance(found, Run):
        return array_figures(found)
    if not isinstance(found, Result | Sweep | str | os.PathLike):
        raise InputError(f"Expected a result, run, sweep or folder, not {type(found).__name__}.")
    if not isinstance(found, Result | Sweep):
        found = Sweep(found) if (Path(found) / MANIFEST).exists() else load_without_policy(found)
    return sweep_figures(found) if isinstance(found, Sweep) else run_figures(found)
