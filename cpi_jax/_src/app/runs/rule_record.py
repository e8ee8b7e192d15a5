"""What a rule did when it was tested, by which a saved or exported policy knows it again."""

import contextlib
import json
from typing import Any

import numpy as np

from cpi_jax._src.base.freeze import source_of
from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.policies.plans import members_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.python_rule import EXAMINED, PythonRule
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.checks import samples_of
from cpi_jax._src.world.mdp import MDP

MOST_NUMBERS = 20_000


def rule_in(policy: Policy | None) -> Any:
    """The user's function without `params` that the policy still uses, if there is one."""
    members = (member for _, member in members_of(policy)) if policy else ()
    rules = (x.function for x in members if isinstance(x, FunctionPolicy) and x.params is None)
    return next(rules, None)


def record_of(function: Any, problem: MDP) -> dict[str, Any] | None:
    """For `Rule.check`. None if the rule cannot be asked again from plain numbers."""
    layout, rule = problem.layout, Rule(source_of(function))
    if isinstance(function, PythonRule):
        rule.keeps_logs, rule.remembers = function.rule.keeps_logs, function.rule.remembers
    most = min(EXAMINED, max(MOST_NUMBERS // sum(field.width for field in layout.fields), 1))
    with contextlib.suppress(Exception):
        samples = [[(seen, None) for seen, _ in each.views] for each in samples_of(problem) or ()]
        episodes = rule.answerable(samples, most)
        arrays = [
            [[np.asarray(f.within(x)) for f in layout.fields] for x, _ in e] for e in episodes
        ]
        with rule.borrowed(for_probing=True):
            answers = rule.answers(episodes)
        steps = [step for episode in arrays for step in episode]
        record = {
            "observations": [[[x.tolist() for x in step] for step in e] for e in arrays],
            "dtypes": [
                np.result_type(*{x.dtype for x in xs}).name for xs in zip(*steps, strict=True)
            ],
            "answers": answers,
            "remembers": rule.remembers,
            "keeps_logs": rule.keeps_logs,
        }
        json.dumps(record, allow_nan=False)
        rule.check(record, layout)
        return record
    return None
