"""How soon a sweep's runs gain: the policy in hand at each step, its area, and thresholds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

THRESHOLD = 0.9


class Held(NamedTuple):
    """A return from starts that holds from each of some steps until the next."""

    steps: np.ndarray
    values: np.ndarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.values[np.maximum(np.searchsorted(self.steps, steps, "right") - 1, 0)]

    @staticmethod
    def of(points: pd.DataFrame, clock: str = "simulator_steps") -> "Held":
        return Held(points[clock].to_numpy(float), points["start_return"].to_numpy(float))


def each_curve(
    runs: pd.DataFrame, points: pd.DataFrame
) -> Iterator[tuple[pd.Series, pd.DataFrame]]:
    """The runs that have any of `points`, with those."""
    rows = runs.set_index("run_id", drop=False)
    for run_id, own in points[points["run_id"].isin(rows.index)].groupby("run_id", sort=False):
        yield rows.loc[run_id], own


def policy_of(run: pd.Series, points: pd.DataFrame, clock: str = "simulator_steps") -> Held:
    """What a gate withdrew in the end was never the user's to keep."""
    return Held.of(_kept(run, points), clock)


def floor_of(run: pd.Series, points: pd.DataFrame) -> Held | None:
    """The first policy's estimated return plus the gain that is proved, if that is from starts."""
    if run["gain_from"] != "start":
        return None
    gains, points = [0.0], _kept(run, points)
    for over, gain in zip(points["over"][1:], points["gain_at_least"][1:], strict=True):
        gains.append(gain + (gains[-1] if over == "previous" else 0))
    steps, returns = Held.of(points)
    proved = sign_of(run) * np.append(gains, run["gain_at_least"])
    return Held(np.append(steps, run["simulator_steps"]), returns[0] + proved)


def sign_of(run: pd.Series) -> int:
    return -1 if run["objective"] == "cost" else 1


def with_speeds(runs: pd.DataFrame, points: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """With each run's `area` and `steps_to_threshold`, which is infinite if it never got there.

    On each task the first policy counts as 0, and the best variant's median final policy as 1. The
    area is the mean of that over the budget. Both are NaN if that gain is within the curves' noise.
    """
    found, gains = runs.set_index("run_id"), {}
    for run, own in each_curve(runs[runs["simulator_steps"] > 0], points):
        steps, returns = policy_of(run, own)
        gains[run["run_id"]] = Held(steps, sign_of(run) * (returns - returns[0]))
    found["final"] = pd.Series({run_id: x.values[-1] for run_id, x in gains.items()}, dtype=float)
    found["noise"] = points.groupby("run_id")["gain_error"].max()
    found["typical"] = found.groupby(["task", "variant"])["final"].transform("median")
    tasks = found.groupby("task")
    scales = tasks["typical"].transform("max")
    scales = scales.where(scales > tasks["noise"].transform("median").fillna(0))

    found["area"] = found["steps_to_threshold"] = np.nan
    for run_id in filter(gains.__contains__, scales.dropna().index):
        (steps, gain), budget = gains[run_id], found.loc[run_id, "budget"]
        shares = gain / scales[run_id]
        found.loc[run_id, "area"] = shares @ np.diff(steps, append=budget) / budget
        found.loc[run_id, "steps_to_threshold"] = steps[shares >= threshold].min(initial=np.inf)
    failed = (found["stop_reason"] == "failed") & scales.notna()
    found["area"] = found["area"].mask(
        failed, np.fmin(found.groupby("task")["area"].transform("min"), 0)
    )
    found["steps_to_threshold"] = found["steps_to_threshold"].mask(failed, np.inf)
    return found.reset_index()


def _kept(run: pd.Series, points: pd.DataFrame) -> pd.DataFrame:
    return points[:1] if run["gain_at_least"] == run["start_gain"] == 0 else points
