"""POLICY, as it is written on the command line and in a sweep's spec."""

import ast
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.python_source import import_name, is_python_source
from cpi_jax._src.app.formats.state_tables import read_matrix, read_policy
from cpi_jax._src.app.names.models import locate
from cpi_jax._src.app.runs.policy_codec import MissingCode
from cpi_jax._src.app.runs.result import objective_of
from cpi_jax._src.app.runs.storage import code_in, load, load_without_policy
from cpi_jax._src.base.errors import InputError, warn_of_no_effect
from cpi_jax._src.catalog.beds import usual_rule
from cpi_jax._src.policies.coerce import PolicyLike
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

CANDIDATE = "candidate"  # RUN/candidate is the policy that a run could not prove.


def named_policy(
    name: str, problem: MDP, code: Sequence[str] = (), folder: Path | None = None
) -> PolicyLike:
    """The policy that `name` stands for. `code` has NAME=FILE.py:FUNCTION for a saved run."""
    if name == "uniform":
        return name
    if name == "usual" and not Path(name).exists():
        return usual_rule(problem)
    name = locate(name, folder)
    path = Path(name)
    if is_python_source(name):
        return import_name(name)
    if path.name == CANDIDATE and not path.exists() and path.parent.is_dir():
        return _saved_policy(path.parent, problem, code, CANDIDATE)
    if path.is_dir():
        return _saved_policy(path, problem, code)
    if path.suffix or path.exists():
        is_table = isinstance(problem, TabularMDP)
        return read_policy(path, problem) if is_table else read_matrix(path, problem.num_actions)  # type: ignore[arg-type]
    raise InputError(
        f"The policy {name!r} is not `uniform`, `usual`, a run's folder, a .npy or .csv table, "
        "or FILE.py:FUNCTION."
    )


def named_bounds(items: Sequence[str]) -> dict[str, Any]:
    """`tune`, from NAME=LOW:HIGH. An end is a number, or an array's numbers between commas."""
    bounds = {}
    for item in items:
        name, _, text = item.partition("=")
        try:
            low, high = (np.squeeze(ast.literal_eval(f"[{end}]")) for end in text.split(":"))
        except (ValueError, SyntaxError):
            raise InputError(
                f"tune takes NAME=LOW:HIGH, as in level=10:40, not {item!r}."
            ) from None
        if name.strip() in bounds:
            raise InputError(f"Give the bounds of {name} only once.")
        bounds[name.strip()] = low, high
    return bounds


def check_code(code: Sequence[str] | None, *policies: str | None) -> None:
    """That each NAME=FILE.py:FUNCTION is for one of these policies."""
    folders = (name.removesuffix(CANDIDATE) for name in policies if code and name)
    runs = [name for name in folders if Path(name).is_dir()]
    if code and not runs:
        raise InputError("--code is for a policy that is a saved run's folder, and none is given.")
    for name in {item.partition("=")[0] for item in code or ()}.difference(*map(code_in, runs)):
        warn_of_no_effect(f"--code {name}", "the saved policy uses no code of that name")


def _saved_policy(
    path: Path, problem: MDP, code: Sequence[str], part: str = "policy"
) -> PolicyLike:
    policy: PolicyLike
    given = {}
    for item in code:
        name, equals, source = item.partition("=")
        if not equals:
            raise InputError(f"--code takes NAME=FILE.py:FUNCTION, not {item!r}.")
        if name in code_in(path):
            given[name] = import_name(source)
    try:
        saved = load(path, code=given)
        if (policy := getattr(saved, part)) is None:
            raise InputError(f"The run in {path} has no {part}.")
    except MissingCode:
        saved = load_without_policy(path)
        if not isinstance(problem, TabularMDP) or saved.probabilities is None or part == CANDIDATE:
            raise
        policy = saved.probabilities  # On a table, these say everything.
        if saved.step_probabilities is not None:
            policy = TablePolicy(saved.step_probabilities)  # type: ignore[arg-type]
        elif saved.schedule is not None:
            policy = Schedule(saved.schedule, problem.num_actions)
    if saved.objective != (wanted := objective_of(problem)):
        hint = f" Write ,costs={str(not problem.costs).lower()} after its name." * problem.on_host
        warnings.warn(
            f"The run in {path} was made for {saved.objective}s, but this model is read as giving "
            f"{wanted}s, which reverses better and worse.{hint}",
            stacklevel=1,
        )
    if isinstance(problem, TabularMDP) and isinstance(policy, TablePolicy | Schedule | np.ndarray):
        labels = problem.states, problem.actions
        if saved.states and (saved.states, saved.actions) != labels:
            raise InputError(f"The run in {path} was made for other states or actions.")
    return policy
