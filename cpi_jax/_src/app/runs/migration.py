"""Checkpoints and sweeps of earlier format versions, in today's terms."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from cpi_jax._src.app.runs.identity import described, in_todays_terms, options_of
from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.choosers.learned import PolicySearch
from cpi_jax._src.gate.state import State
from cpi_jax._src.gate.steady import Steady
from cpi_jax._src.methods.cpi import CPI
from cpi_jax._src.methods.driver import Inputs
from cpi_jax._src.policies.coerce import is_plain_table
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

# For each name in today's format, where earlier versions kept it. The first match counts.
PLACES = {"steps": "state.meter.spent", "key": "state.meter.key", "stop": "state.stop"}
GATE_PLACES = PLACES | {
    "policy": "state.policy",
    "learner": "state.memory",
    "challenger": "state.record.challenger",
    "challenged": "state.record.challenged",
    "delta_shares": "state.record.bounds",
    "gain_at_least": "state.record.proved.gain",
    "start_gain_at_least": "state.record.proved.start_gain",
    "first_order_gain_at_most": "state.record.first_order_gain_at_most",
    "ending": "state.record.ending",
    "schedule.progress.rounds": "state.rounds",
}
FIRST_GATE_PLACES = GATE_PLACES | {
    "delta_shares": "state.bounds",
    "gain_at_least": "state.gain_at_least",
    "first_order_gain_at_most": "state.first_order_gain_at_most",
}
OTHER_PLACES = PLACES | {"learner": "state"}
FIRST_PAPER_PLACES = {"learner.record": "state.gain_at_least"} | OTHER_PLACES
ADDED = "learner.rounds", "learner.warm_up"  # Version 1 lacks these.
ADAMS_MOMENTS = ".mu", ".nu"


def defaults_in(version: int) -> dict[str, Any]:
    """Those that have changed since. What was begun with them keeps them."""
    first = {"chooser": "policy-search", "first_order": True} if version == 1 else {}
    return first | {"networks": 2}


def with_defaults(inputs: Inputs, defaults: Mapping[str, Any]) -> Inputs:
    problem, algorithm = inputs.problem, inputs.algorithm
    if "start_share" in defaults:
        problem = problem.with_restart(defaults["start_share"])
    # They saw the step under a time limit, knew no rows, lists or archive, and never ended early.
    if "networks" in defaults:
        algorithm = algorithm._sized_for(2**62)
        algorithm = algorithm._fitted(schedule=Steady) if isinstance(algorithm, CPI) else algorithm
        problem = problem._replace(time_limit=None)
        problem = problem._replace(_itemised=False, _dense=True)
        problem = problem._replace(rounded=not problem.space.count) if problem.on_host else problem
        if problem.space != inputs.first.space:
            inputs = inputs._replace(first=inputs.first._replace(space=problem.space))
    if isinstance(algorithm, CPI):
        stored = {name: defaults.get(name) for name in ("gain_from", "first_order")}
        stored["chooser"] = PolicySearch() if "chooser" in defaults else None
        names = ["gain_from"] if is_plain_table(problem) else stored
        algorithm = algorithm._fitted(lanes=defaults.get("lanes", algorithm._fit.lanes))._replace(
            **{n: stored[n] for n in names if getattr(algorithm, n) is None}
        )
    return inputs._replace(problem=problem, algorithm=algorithm)


def checkpoint_record(record: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    defaults = defaults_in(record.get("begun_in", record["version"]))
    # The command mixed start states into a table's restarts, and Python into no simulator's.
    shares = (0.25, 0.0) if isinstance(inputs.problem, TabularMDP) else (0.0, 0.25)
    if (record["settings"]["start_share"], inputs.problem.start_share) == shares:
        defaults["start_share"] = shares[0]
    returns = [(np.nan, each) for each in record["returns"]]
    return record | {
        "defaults": defaults,
        "returns": returns,
        "settings": in_todays_terms(record["settings"]),
    }


def checkpoint_arrays(
    saved: Mapping[str, Any], blank: dict[str, Any], state: Any, problem: MDP
) -> dict[str, Any]:
    """`blank` has a new run's arrays, which claim nothing, for those that were not kept."""
    gated, updates = isinstance(state, State), saved["updates"]
    places = FIRST_GATE_PLACES if "state.bounds" in saved else GATE_PLACES
    if not gated:
        places = FIRST_PAPER_PLACES if "learner.record" in blank else OTHER_PLACES
    kept = {renamed(path, places): array for path, array in saved.items()}
    kept |= {name: _joined(kept, name) for name in blank if name.endswith(ADAMS_MOMENTS)}
    added = {n: blank[n] for n in blank if n in ADDED or not n.startswith(("learner.", "policy."))}
    found = added | {"accepted" if gated else "learner.updates": updates} | kept
    return found | _gate_arrays(found, state, problem) if gated else found


def _joined(saved: Mapping[str, Any], name: str) -> np.ndarray:
    """The arrays of a tree, as one vector."""
    return np.concatenate([saved[n].ravel() for n in saved if f"{n}.".startswith(f"{name}.")])


def _gate_arrays(old: dict[str, Any], state: State, problem: MDP) -> dict[str, Any]:
    """A bound is kept only if it is one that today's gate would claim."""
    gain, start_gain = old["gain_at_least"], old["start_gain_at_least"]
    if old["updates"] and not start_gain:
        start_gain = np.float32(-np.inf)
    start_gain = gain if problem.restarts_at_start() else start_gain
    new = {"gain_at_least": np.maximum(start_gain, 0) if state.gain_from == "start" else gain}
    new["start_gain_at_least"] = start_gain
    # They were asymptotic, or not from episodes of the plain loop.
    if not problem.bounded or calls_host((problem, state.first)):
        new = {"gain_at_least": 0 * gain, "history.gain_at_least": np.nan * old["history.alpha"]}
        new["start_gain_at_least"] = np.where(old["updates"], -np.inf, 0)
    if old["first_order_gain_at_most"] * (1 - problem.discount) >= 0.999 * problem.return_width():
        new["first_order_gain_at_most"] = np.float32(np.inf)  # It merely followed from the range.

    # The accepted policy is the candidate, unless a later proposal was waiting for its test.
    candidate = {f"candidate.{name}": old[name] for name in old if name.startswith("policy.")}
    if challenged := bool(old.get("challenged")):
        for name in filter(lambda name: name.startswith("challenger."), old):
            part = name.removeprefix("challenger.")
            if (stack := f"candidate.policy.components.{part}") in candidate:
                candidate[stack] = np.broadcast_to(old[name], candidate[stack].shape)
            else:
                candidate[f"candidate.policy.{part}"] = old[name]
        if "policy.weights" in old:
            candidate["candidate.policy.weights"] = np.arange(len(old["policy.weights"])) == 1
            candidate["candidate.policy.size"] = np.int32(1)
    candidate["candidate.exists"] = np.bool_(challenged or old["updates"] > 0)
    candidate["candidate.unproved"] = np.bool_(challenged or not new["gain_at_least"] > 0)
    return new | candidate


def renamed(path: str, places: Mapping[str, str]) -> str:
    """The name of the array at `path`."""
    for name, place in places.items():
        if f"{path}.".startswith(f"{place}."):
            return name + path.removeprefix(place)
    return path


def with_new_options(saved: Any, value: Any) -> Any:
    """`saved`, which `described` gave for something like `value`, with later options' defaults."""
    if not (isinstance(saved, dict) and dataclasses.is_dataclass(value)):
        return saved
    return saved | {
        field.name: with_new_options(saved[field.name], getattr(value, field.name))
        if field.name in saved
        else described(field.default)
        for field in options_of(value)
    }
