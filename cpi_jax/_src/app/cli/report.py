"""Short readable reports."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpi_jax._src.app.runs.result import Evaluation, Result
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

SHOWN = 12


def describe_model(spec: str, problem: MDP) -> str:
    counted = "the mean per step" if problem.average else f"discount {problem.discount:.16g}"
    counted += (
        ""
        if problem.horizon is None
        else f", {'horizon' if problem.season else 'time limit'} {problem.horizon:,}"
    )
    size = f"{problem.space}, {counted}"
    if not isinstance(problem, TabularMDP):
        return f"{spec}: {'an environment' if problem.on_host else 'a simulator'}, {size}"
    lines = [f"{spec}: {problem.num_states:,} states, {size}"]
    lines.append(f"Episodes start {_describe_start(problem)}.")
    if problem.idle.any():
        names = [repr(problem.states[index]) for index in np.flatnonzero(problem.idle)]
        lines.append(f"Terminal, since they appear only as successors: {_some(names)}")
    return "\n".join(lines)


def describe_result(result: Result) -> str:
    parts = [str(result)]
    if result.distance_to_optimal is not None:
        line = f"Distance to optimal from starts: {result.distance_to_optimal:.4g}."
        bound = "none, since the policy never visits some states that an optimal one needs"
        if result.mismatch is not None:
            bound = f"{result.distance_at_most:.4g}, with a mismatch of {result.mismatch:.4g}"
        discounted = result.horizon is None and result.window is None
        parts.append(line + f" Theorem 6.2's bound: {bound}." * discounted)
    if result.probabilities is not None:
        parts.append(_describe_policy(result))
    return "\n\n".join(parts)


def _describe_start(table: TabularMDP) -> str:
    places = np.flatnonzero(table.start)
    if len(places) == 1:
        return f"in {table.states[places[0]]!r}"
    how = "by their weights" if np.ptp(table.start[places]) else "uniformly"
    return f"in {len(places):,} states, {how}"


def _describe_policy(found: Evaluation) -> str:
    assert found.states and found.actions and found.probabilities is not None  # noqa: PT018
    acting = np.flatnonzero(found.probabilities.any(1))
    entries = []
    for index in acting[:SHOWN]:
        row = found.probabilities[index]
        share = "" if row.max() > 0.995 else f" ({row.max():.0%})"
        entries.append(f"{found.states[index]!r} -> {found.actions[row.argmax()]!r}{share}")
    timed = found.schedule is not None or found.step_probabilities is not None
    when = " at the first step" * timed
    return f"Likeliest action in each state{when}: {_some(entries, len(acting))}"


def _some(items: Sequence[str], total: int | None = None) -> str:
    more = (len(items) if total is None else total) - SHOWN
    return ", ".join(items[:SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def escaped(label: Any) -> str:
    return str(label) if str(label).isprintable() else repr(label)
