"""A policy exported by cpi-jax. It needs only NumPy.

    agent = Agent()  # Give rule= or features= if the policy still uses code of yours.
    agent.reset()  # Before each episode.
    action = agent.act(observation)

The policy is a mixture: at every step it draws one of `MEMBERS` by its weight, and acts as that
member does. `CERTIFICATE` says what is known about it. Both are at the end of this file.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.runtime.parameters import owner_of
from cpi_jax._src.runtime.plan import Plan, PlanAgent
from cpi_jax._src.runtime.rules import Rule

_rng = np.random.default_rng()
_latest: list[Any] = []  # The last rule and features that were given, and the plan with them.


class Agent(PlanAgent):
    """Call `reset()` before each episode, and `act(observation)` at each of its steps.

    Args:
        rule, features: your own functions. They are needed if a member still uses them.
        seed: it decides any random choice.
    """

    def __init__(self, rule: Any = None, *, features: Any = None, seed: Any = None) -> None:
        super().__init__(_kept_plan(rule, features), seed)
        self.deploy()


def act(
    observation: Any,
    *,
    step: int | None = None,
    mask: Any = None,
    rule: Callable[..., Any] | None = None,
    features: Callable[[Any], Any] | None = None,
    rng: np.random.Generator = _rng,
) -> Any:
    """An action for one observation, if the policy remembers nothing. Otherwise use an `Agent`.

    Args:
        step: the steps so far in this episode, from 0. Needed if `HORIZON` is not None.
        mask: which actions are allowed, if some may not be and the observation does not say.
        rule, features: as for an `Agent`.
        rng: the source of any random choice.
    """
    plan = _forgetful_plan(rule, features)
    return plan.act(plan.see(observation, step, mask), rng)


def probabilities(
    observation: Any, *, step: Any = None, mask: Any = None, rule: Any = None, features: Any = None
) -> np.ndarray:
    """For listed actions: the probability of each, or of each value of each entry in turn."""
    plan = _forgetful_plan(rule, features)
    return plan.profile(plan.see(observation, step, mask))[0]


def mean_action(
    observation: Any, *, step: Any = None, mask: Any = None, rule: Any = None, features: Any = None
) -> np.ndarray:
    """The centre of what `act` draws, flat for several arrays. The certificate is about `act`."""
    plan = _forgetful_plan(rule, features)
    listed, others = plan.profile(plan.see(observation, step, mask))
    slots, values = plan.layout.slots, np.nonzero(plan.actions.exists)
    lows = [low for slot in slots if slot.listed for low in slot.low]
    means = np.append(np.bincount(values[0], listed * values[1]) + lows, others)
    return means.reshape(slots[0].shape if len(slots) == 1 else -1)


def _kept_plan(rule: Any, features: Any) -> Plan:
    """A new agent must not begin with what an earlier one left in the rule."""
    if _latest[:2] != [rule, features] or owner_of(_latest[0]) is not owner_of(rule):
        _latest[:] = rule, features, _plan(rule, features)
    return _latest[2]


def _forgetful_plan(rule: Any, features: Any) -> Plan:
    plan = _kept_plan(rule, features)
    if any(each.memory.is_used or each.reset for each in plan.rules):
        raise InputError("Your rule remembers earlier steps. Act through an Agent.")
    return plan


def _plan(rule: Any, features: Any) -> Plan:
    layout, members = Layout.from_dict(LAYOUT), [dict(member) for member in MEMBERS]
    if features is None and any(member.get("features") for member in members):
        raise InputError("This policy uses your own features. Give that function as features=.")
    for member in members:
        if member["kind"] == "rule":
            if rule is None:
                raise InputError("This policy still uses your own rule at times. Give it as rule=.")
            member["rule"] = Rule(rule, member["parameters"])
            if RULE is not None:
                member["rule"].check(RULE, layout)
    return Plan(layout, members, HORIZON, features)


# The policy's own data.
CERTIFICATE: Any
HORIZON: Any
LAYOUT: Any
MEMBERS: Any
RULE: Any
