"""What makes two runs the same (problem, first policy, settings), for resuming the right one."""

import dataclasses
import hashlib
from typing import Any

import cloudpickle
import jax
import numpy as np

from cpi_jax._src.app.runs.behaviour import behaviour
from cpi_jax._src.app.runs.result import plain
from cpi_jax._src.base.freeze import calls_host, frozen_in
from cpi_jax._src.base.pytree import without_key_type
from cpi_jax._src.base.version import RELEASE
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.tuned import Tuned
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

Digest = dict[str, Any]

HASHING = 3  # Raise this when the same code gets another hash.


def settings_of(problem: MDP, algorithm: Any) -> dict[str, Any]:
    return (
        {
            "discount": float(problem.discount),
            "start_share": float(problem.start_share),
            "algorithm": described(algorithm),
        }
        | stated_terms(problem)
        | ({"time_limit": True} if problem.time_limit else {})
        | ({"require": [x.text for x in problem._requirements]} if problem._requirements else {})
    )


def tuning_of(first: Policy) -> dict[str, Any]:
    """The settings of a first policy whose parameters are searched."""
    return {"tune": plain(first.parameters.bounds())} if isinstance(first, Tuned) else {}


def stated_terms(problem: MDP) -> dict[str, Any]:
    """Those that the problem has of the terms that format version 1 lacks."""
    names = "horizon", "average", "warm_up", "window"
    terms = {name: getattr(problem, name) for name in names} | {"floored": not problem.bounded}
    terms["memory"] = problem.memory or None
    terms["held_out"] = problem._split and problem._split.testing.size
    terms["costs"] = problem.costs and not isinstance(problem, TabularMDP)
    return {
        name: value for name, value in terms.items() if value is not None and value is not False
    }


def in_todays_terms(stored: dict[str, Any]) -> dict[str, Any]:
    """Format version 2 named a problem without a range by the evidence that it then had."""
    return {"floored" if name == "asymptotic" else name: value for name, value in stored.items()}


def options_of(value: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(value) if not field.name.startswith("_")]


def described(value: Any) -> Any:
    """An algorithm, or one of its options, in JSON's types. Functions are named, arrays hashed."""
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    if dataclasses.is_dataclass(value):
        options = {f.name: described(getattr(value, f.name)) for f in options_of(value)}
        return {"type": type(value).__name__} | options
    if isinstance(value, tuple | list):
        return [described(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(without_key_type(value) if isinstance(value, jax.Array) else value)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        return f"array{list(array.shape)} {digest}" if array.ndim else plain(array)
    return plain(value) if isinstance(value, str | int | float | None) else type(value).__name__


def digest_of(problem: MDP, first: Policy) -> Digest:
    """A hash of a table, or of a simulator's traced programs.

    Other versions trace the same code differently. Across those, only a summary of what the
    simulator does in a few seeded steps can be compared. It also sees into a host callback.
    """
    if isinstance(problem, TabularMDP):
        return {"hash": _hash_table(problem, first), "terms": stated_terms(problem)}
    if isinstance(problem, Environment):  # Its code may be mended, if it behaves as it did.
        spaces, findings = repr(problem.layout).encode(), problem.runner.findings
        spaces += b"".join(map(str.encode, problem.metrics))
        spaces += cloudpickle.dumps(findings.recipe.scenarios) if problem._split else b""
        moments = [moment for episode in findings.witnesses for moment in episode.moments]
        inputs = np.array([problem.layout.inputs(moment.observation) for moment in moments])
        numbers = inputs, np.array([moment.outcome for moment in moments])
        summary = [float(f(x).mean()) for x in numbers for f in (np.positive, abs)]
        return {
            "hash": hashlib.sha256(spaces + _hash_simulator(problem, first).encode()).hexdigest(),
            "terms": stated_terms(problem),
            "traced_by": [HASHING],
            "episodes": [] if findings.recipe.independent else summary,
        }
    problem = problem.frozen()
    # A rule in Python may be random, and has a digest of its own behaviour.
    acting = UniformPolicy(problem.space) if calls_host(first) else first
    return {
        "hash": _hash_simulator(problem, first),
        "terms": stated_terms(problem),
        "traced_by": tracer(),
        "behaviour": np.asarray(behaviour(problem, acting), np.float64).tolist(),
    }


def tracer() -> list[Any]:
    """What decides how code traces."""
    return [jax.__version__, RELEASE, jax.enable_x64.value, HASHING]


def hash_of_code(*frozen: Any) -> str:
    """Of the user's functions in frozen problems and policies; empty if there are none."""
    digests = b"".join(function.digest for function in frozen_in(frozen))
    return hashlib.sha256(digests).hexdigest() if digests else ""


def same_digest(one: Digest, other: Digest) -> bool:
    if in_todays_terms(one.get("terms", {})) != in_todays_terms(other.get("terms", {})):
        return False
    if one.get("traced_by") == other.get("traced_by") and one["hash"] != other["hash"]:
        return False
    kinds = sorted({"behaviour", "episodes"} & one.keys() & other.keys())
    ours, theirs = ([x for kind in kinds for x in digest[kind]] for digest in (one, other))
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def _hash_table(table: TabularMDP, first: Policy) -> str:
    digest = hashlib.sha256(repr((table.states, table.actions, table.costs)).encode())
    digest.update(np.append(table.pair, table.destination).astype(np.int32).tobytes())
    numbers = table.probability, table.reward, table.start, table.restart, table.features
    for array in (*numbers, as_table(table, first), table.discount, table.start_share):
        digest.update(np.asarray(0 if array is None else array, np.float32).tobytes())
    return digest.hexdigest()


def _hash_simulator(problem: MDP, first: Policy) -> str:
    digest = hashlib.sha256(hash_of_code(problem, first).encode())
    for array in jax.tree.leaves((problem, first)):
        digest.update(np.asarray(without_key_type(array)).tobytes())
    return digest.hexdigest()
