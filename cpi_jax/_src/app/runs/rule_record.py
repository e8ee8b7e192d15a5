"""What a rule did when it was tested, by which a saved or exported policy knows it again."""

import contextlib
import json
from typing import Any

import numpy as np

from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.policies.plans import members_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.python_rule import EXAMINED, PythonRule
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.checks import samples_of
from cpi_jax._src.world.mdp import MDP

MOST_NUMBERS = 20_000


def rule_in(policy: Policy | None) -> FunctionPolicy | None:
    """The user's function without `params` that the policy still uses, if there is one."""
    members = (member for _, member in members_of(policy)) if policy else ()
    rules = (x for x in members if isinstance(x, FunctionPolicy) and x.params is None)
    return next(rules, None)


def record_of(policy: FunctionPolicy, problem: MDP) -> dict[str, Any]:
    """For `Rule.check`. It has no answers if the rule cannot be asked again from plain numbers."""
    code, fresh = policy.function, Rule(policy.source, policy.values)
    rule = code.rule if isinstance(code, PythonRule) else fresh
    facts = {"remembers": rule.memory.is_used, "keeps_logs": rule.memory.keeps_logs}
    if not rule.memory.follows_world:
        with contextlib.suppress(Exception):
            return _with_answers(facts, fresh, problem)
    return facts | {"observations": [], "dtypes": [], "answers": []}


def _with_answers(facts: dict[str, Any], rule: Rule, problem: MDP) -> dict[str, Any]:
    layout, rule.memory.keeps_logs = problem.layout, facts["keeps_logs"]
    most = min(EXAMINED, max(MOST_NUMBERS // sum(field.width for field in layout.fields), 1))
    samples = [[(seen, None) for seen, _ in each.views] for each in samples_of(problem) or ()]
    episodes = rule.answerable(samples, most)
    arrays = [[[np.asarray(f.within(x)) for f in layout.fields] for x, _ in e] for e in episodes]
    columns = zip(*(step for episode in arrays for step in episode), strict=True)
    record = facts | {
        "observations": [[[x.tolist() for x in step] for step in e] for e in arrays],
        "dtypes": [np.result_type(*{x.dtype for x in column}).name for column in columns],
        "answers": rule.probed(episodes),
    }
    json.dumps(record, allow_nan=False)
    rule.check(record, layout)
    return record
