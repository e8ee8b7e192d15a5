"""The figures of one run."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.wording import bounds_other_figures

MOST_LABELS = MOST_MARKERS = 40


def run_figures(result: Result) -> dict[str, Figure]:
    alphas, gains = _column(result, "alpha"), _column(result, "gain_at_least")
    has_returns = np.isfinite(getattr(result, f"{_source(result)}_return"))
    drawings = {
        "returns": (_draw_returns, has_returns),
        "step_sizes": (_draw_step_sizes, np.isfinite(alphas).sum() > 1),
        "gains": (_draw_gains, np.isfinite(gains).sum() > has_returns),
        "occupancy": (_draw_occupancy, result.occupancy is not None),
    }
    figures = {}
    for name, (draw, applies) in drawings.items():
        if applies:
            figures[name] = Figure(figsize=(6, 3.8), layout="constrained")
            axes = figures[name].subplots()
            draw(axes, result)
            model = result.settings.get("model")
            axes.set_title(result.method + (f" on {model}" if model else ""), parse_math=False)
    return figures


def return_noun(costs: bool, discount: Any, window: int | None) -> str:
    if window is not None:
        return "cost per step" if costs else "reward per step"
    return "discounted " * bool(np.any(discount < 1)) + ("cost" if costs else "return")


def widen(axes: Axes, which: str, least: float | None = None) -> None:
    """Keep a trifling difference from filling an axis. By default it spans 2% of its values."""
    low, high = getattr(axes, f"get_{which}lim")()
    middle = (low + high) / 2
    half = max(high - low, least or 0.02 * abs(middle)) / 2
    axes.set(**{f"{which}lim": (middle - half, middle + half)})


def _draw_returns(axes: Axes, result: Result) -> None:
    source, curve = _source(result), result._curve
    noun = return_noun(result.objective == "cost", result.settings["discount"], result.window)
    steps = [0, *_column(result, "simulator_steps"), result.simulator_steps]
    if not result.simulator_steps:
        steps = list(range(len(steps)))
    returns = np.append(_returns(result), getattr(result, f"{source}_return"))
    if result.certificate and np.isfinite(curve.get("learner_return", np.nan)).any():
        axes.plot(curve["steps"], curve["learner_return"], "C7", label="the learner, from restarts")
    if (interval := getattr(result, f"{source}_return_interval")) is None:
        axes.step(steps, returns, "C0", where="post", label=f"exact {noun}")
    else:  # Joined up, their noise would look like losses.
        axes.plot(steps[:-1], returns[:-1], "C0.", label="accepted policies, roughly")
        axes.vlines(steps[-1], *interval, linewidth=4, label="the final policy's interval")
    if result.certificate is not None and not bounds_other_figures(result):
        proved = [0.0]
        for update, gain in zip(result.history, _column(result, "gain_at_least"), strict=True):
            proved.append(gain + (proved[-1] if update.over == "previous" else 0))
        floor = returns[0] + _sign(result) * np.append(proved, result.certificate.gain_at_least)
        axes.step(steps, floor, "C1--", where="post", label=_bound_label(result, "certified"))
    if len(axes.lines) < 3 and 0 < 20 * steps[1] < result.simulator_steps:  # Updates come early.
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(steps[1])), linscale=0.3)
        axes.set_xlim(left=0)
    axes.set(xlabel="simulator steps" if result.simulator_steps else "update")
    axes.set(ylabel=f"{noun} from {source}s")
    widen(axes, "y")
    axes.legend()


def _draw_step_sizes(axes: Axes, result: Result) -> None:
    alphas = _column(result, "alpha")
    _by_update(axes, alphas)
    if np.nanmin(alphas) < 1 / 8:
        axes.set_yscale("log", base=2)
    axes.set_ylim(None if axes.get_yscale() == "log" else 0, 1.1)
    axes.set(ylabel="step size α")


def _draw_gains(axes: Axes, result: Result) -> None:
    gains = {_bound_label(result, "guaranteed"): _column(result, "gain_at_least")}
    # A difference of rough estimates is mostly noise.
    exact = result.restart_return_interval is None and result.restart_gain is not None
    if exact and not bounds_other_figures(result):
        returns, firsts = _returns(result), [update.over == "first" for update in result.history]
        gains["realised"] = _sign(result) * (
            returns[1:] - np.where(firsts, returns[0], returns[:-1])
        )
    for label, values in gains.items():
        _by_update(axes, values, label=label)
    every = np.concatenate(list(gains.values()))
    if every.max() > 20 * every.min() > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(min(every.min(), 0), 1.1 * every.max())
    axes.set(ylabel=f"{'saving' if result.objective == 'cost' else 'gain'} from {_source(result)}s")
    axes.legend()


def _draw_occupancy(axes: Axes, result: Result) -> None:
    occupancy = np.asarray(result.occupancy)
    if result.states is not None:
        axes.stairs(occupancy, np.arange(len(occupancy) + 1) - 0.5, fill=True)
        axes.set(xlabel="state, by position", ylabel="occupancy of the final policy")
        if len(occupancy) <= MOST_LABELS:
            names = [str(state)[:20] for state in result.states]
            turn = 90 if sum(map(len, names)) > 50 else 0
            axes.set_xticks(range(len(names)), names, rotation=turn, parse_math=False)
            axes.set(xlabel="state")
    elif occupancy.shape[1] == 1:
        axes.hist(occupancy[:, 0], bins=40)
        axes.set(xlabel="observation", ylabel="samples from the final policy's occupancy")
    else:
        axes.scatter(
            occupancy[:, 0],
            occupancy[:, 1],
            s=8,
            alpha=0.35,
            linewidths=0,
            label="the final policy's states",
        )
        axes.set(xlabel="first number observed", ylabel="second number observed")
        axes.legend()


def _by_update(axes: Axes, values: np.ndarray, label: str | None = None) -> None:
    marker = "o" if len(values) <= MOST_MARKERS else None
    axes.plot(np.arange(1, len(values) + 1), values, marker=marker, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="update")


def _returns(result: Result) -> np.ndarray:
    """Of the first policy, and after each update."""
    last, gain = (getattr(result, f"{_source(result)}_{name}") for name in ("return", "gain"))
    return np.append(
        last - _sign(result) * (gain or 0), _column(result, f"{_source(result)}_return")
    )


def _source(result: Result) -> str:
    return result.certificate.gain_from if result.certificate else "restart"


def _column(result: Result, name: str) -> np.ndarray:
    return np.array([getattr(update, name) for update in result.history], np.float64)


def _bound_label(result: Result, usual: str) -> str:
    evidence = result.certificate and result.certificate.evidence
    return usual if evidence in (None, "finite-sample") else f"{evidence} bound"


def _sign(result: Result) -> int:
    return -1 if result.objective == "cost" else 1
