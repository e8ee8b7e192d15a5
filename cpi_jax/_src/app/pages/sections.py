"""The parts of the page that show what the new policy does. They illustrate, and prove nothing."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpi_jax._src.app.pages import charts
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.wording import gain_noun, measure

LISTED = 5
LAST_PART, MOSTLY = 0.15, 0.5  # A gain comes at the end if so much of it is in that part.
NOTICEABLE = 0.02  # Of the spread of an action's entry.


class Section(NamedTuple):
    title: str
    text: str
    charts: Sequence[charts.Chart]
    rows: Sequence[Sequence[str]] = ()


def of(result: Result) -> list[Section]:
    parts = [_spread, _pairs, _departures, _timing] * bool(result._episodes) + [_learning]
    with charts.styled():
        return [section for part in parts if (section := part(result))]


def _spread(result: Result) -> Section:
    (before, after), noun = result._episodes["returns"], gain_noun(result)
    gains = _sign(result) * (after - before)
    text = (
        f"In {len(gains):,} further pairs of episodes on the same random numbers, the new policy "
        f"did better in {(gains > 0).sum():,} and worse in {(gains < 0).sum():,}. The table has "
        "the worst. To see one step by step, give its seed to cpi_jax.episode."
    )
    rows = [["episode", "before", "after", noun]]
    for place in np.argsort(gains, kind="stable")[:LISTED]:
        rows.append([_name(result, place), *(f"{x[place]:.4g}" for x in (before, after, gains))])
    return Section(f"How the {noun} is spread", text, [charts.spread(gains, noun)], rows)


def _pairs(result: Result) -> Section:
    shown, entry = result._episodes, _entry(result)
    names = str(shown["action_names"][entry]), f"{measure(result)} so far"
    actions, totals = shown["actions"][..., entry], np.cumsum(shown["rewards"], -1)
    figures = [
        charts.pair(actions[:, place], totals[:, place], names, _name(result, place))
        for place in range(actions.shape[1])
    ]
    text = f"The first {len(figures)} of those pairs, whatever came of them."
    text += " Of the action, they show the entry that differs most." * (
        len(shown["action_names"]) > 1
    )
    return Section("Both policies on the same episodes", text, figures)


def _departures(result: Result) -> Section:
    shown, entry = result._episodes, _entry(result)
    (old, new), inputs = shown["answers"], shown["inputs"]
    differs = (abs(new - old) > NOTICEABLE * shown["answers"].std((0, 1))).any(1)
    text = (
        f"Asked in {len(old):,} states that the first policy visits, the new one acts otherwise in "
        f"{differs.mean():.0%}."
    )
    title, name = "Where the policy departs from the first", str(shown["action_names"][entry])
    if not differs.any():
        return Section(title, text, [])
    change = (new - old)[:, entry]
    told, places = np.unique(
        [-_told_by(x, change) for x in inputs.T], return_index=True
    )  # Each once.
    figures = [
        charts.departure(
            inputs[:, place], shown["answers"][..., entry], shown["input_names"][place], name
        )
        for place in places[told < np.inf][:2]
    ]
    text += " The figures use the inputs that tell most about the change." * bool(figures)
    if not shown["is_choice"]:
        return Section(
            title, f"{text} On average, {name} changes by {change.mean():+.3g}.", figures
        )
    changes = collections.Counter(zip(old[differs, 0], new[differs, 0], strict=True))
    rows = [["first policy's action", "new policy's", "share of states"]]
    for actions, count in changes.most_common(LISTED):
        labels = (result.actions[int(x)] if result.actions else int(x) for x in actions)
        rows.append([*map(str, labels), f"{count / len(old):.1%}"])
    return Section(title, text, figures, rows)


def _timing(result: Result) -> Section | None:
    (before, after), noun = result._episodes["mean_rewards"], gain_noun(result)
    gains, last = _sign(result) * (after - before), max(round(LAST_PART * len(before)), 1)
    if len(gains) < 2:
        return None
    total, late = gains.sum(), gains[-last:].sum()
    text = f"Of a mean {noun} of {total:.4g} in those pairs, {late:.4g} comes in the last "
    text += f"{last:,} of {len(gains):,} steps."
    if total > 0 and late > MOSTLY * total and len(gains) > 3 * last:
        text += (
            " So it rests on the ending. If the real system goes on past it, the policy may only "
            "be running things down, and this would not last."
        )
    return Section(f"When the {noun} comes", text, [charts.timing(gains, noun)])


def _learning(result: Result) -> Section | None:
    labels = {
        "learner_return": f"learner's {measure(result)}",
        "accepted_return": f"accepted policy's {measure(result)}",
    }
    figures = [
        charts.learning(result._curve["steps"], values, label)
        for name, label in labels.items()
        if len(np.unique((values := result._curve.get(name, np.zeros(0)))[np.isfinite(values)])) > 2
        and (result.certificate or name == "learner_return")
    ][:1]
    text = (
        "If this still improves at its end, a larger budget may find more. A learner's own "
        "episodes explore, and may begin and end elsewhere than real ones, so its level can differ."
    )
    return Section("How learning went", text, figures) if figures else None


def _entry(result: Result) -> int:
    """Of an action: the one that changes most, for its size."""
    answers = result._episodes["answers"]
    return int((abs(answers[1] - answers[0]).mean(0) / (answers.std((0, 1)) + 1e-30)).argmax())


def _told_by(values: np.ndarray, change: np.ndarray) -> float:
    """The variance of `change` that they explain, less what as many groups would by chance."""
    bins = charts.binned(values)
    counts = np.bincount(bins)
    between = (np.bincount(bins, change - change.mean()) ** 2 / counts).sum()
    return between - (len(counts) - 1) * change.var() if len(counts) > 1 else -np.inf


def _name(result: Result, place: int) -> str:
    shown = result._episodes
    scenario = f", scenario {shown['scenarios'][place]}" if "scenarios" in shown else ""
    return f"seed {shown['seeds'][place]}{scenario}"


def _sign(result: Result) -> int:
    return -1 if result.objective == "cost" else 1
