"""Builds the problems that a sweep's tasks name, and keeps no more of them than it must."""

import functools
from pathlib import Path
from typing import Any

from cpi_jax._src.app.names.models import Model, named_model, with_starts
from cpi_jax._src.app.names.policies import named_bounds, named_policy
from cpi_jax._src.app.runs.identity import Digest, digest_of, same_digest
from cpi_jax._src.app.runs.migration import with_defaults
from cpi_jax._src.app.runs.report import keeping_steps_to_report
from cpi_jax._src.app.sweeps.spec import TERMS, RunSpec, Task
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.methods.driver import Inputs, inputs_of
from cpi_jax._src.policies.coerce import as_policy, as_problem
from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

TABLES_KEPT = 4


class Sources:
    def __init__(
        self,
        folder: Path | None,
        objects: dict[tuple[str, str], Any],
        defaults: dict[str, Any] | None = None,
    ) -> None:
        self._folder, self._objects, self._defaults = folder, objects, defaults or {}
        # Building a simulator again would compile its checks again.
        self._simulators: dict[tuple[str, int | None], Model] = {}
        self._digests: dict[Task, Digest] = {}
        self._model = functools.lru_cache(TABLES_KEPT)(self._build_model)
        self.problem = functools.lru_cache(TABLES_KEPT)(self._build_problem)
        self._inputs = functools.lru_cache(TABLES_KEPT)(self._build_inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sources, (self._folder, self._objects, self._defaults)

    def inputs(self, run: RunSpec) -> Inputs:
        return self._inputs(run.task, run.method.algorithm, run.budget)

    def _build_inputs(self, task: Task, algorithm: Any, budget: int | None) -> Inputs:
        problem, first = self.problem(task)
        tune = named_bounds(task.tune.split()) if task.tune else None
        require = task.require.split("; ") if task.require else ()
        init = first.source if tune and isinstance(first, FunctionPolicy) else first
        inputs = inputs_of(problem, algorithm, init, budget, tune, require)
        return keeping_steps_to_report(with_defaults(inputs, self._defaults))

    def digest(self, task: Task) -> Digest:
        self.problem(task)
        return self._digests[task]

    def _build_problem(self, task: Task) -> tuple[MDP, Policy]:
        """The problem and the first policy."""
        terms = {name: getattr(task, name) for name in TERMS}
        problem = self._model(task.model, task.model_seed).at(task.discount, **terms)
        problem = with_starts(problem, task.start, task.restart, self._folder)
        init = self._objects.get(("init", task.init or ""), task.init)
        if isinstance(init, str):
            init = named_policy(init, problem, folder=self._folder)
        problem = as_problem(problem, init)
        first = as_policy(problem, init)
        digest = digest_of(problem, first)
        if not same_digest(self._digests.setdefault(task, digest), digest):
            raise InputError(
                f"The model or first policy has changed since the sweep began ({task}). Leave "
                "its files alone, and seed whatever is random in building it."
            )
        return problem, first

    def _build_model(self, name: str, seed: int | None) -> Model:
        if (name, seed) in self._simulators:
            return self._simulators[name, seed]
        given = self._objects.get(("model", name), name)
        if isinstance(given, str):
            model = named_model(given, seed, self._folder)
        elif isinstance(given, MDP) and seed is None:
            model = Model(name, given)
        else:
            raise InputError(
                f"The model {name!r} must be text, or a Problem or TabularMDP without model_seeds."
            )
        if not isinstance(model.problem, TabularMDP):
            self._simulators[name, seed] = model
        return model
