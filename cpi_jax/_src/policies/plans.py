"""A policy as a `Plan`, which acts in NumPy."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from cpi_jax._src.base.freeze import Frozen
from cpi_jax._src.base.noise import Noise, key_of
from cpi_jax._src.base.pytree import is_traced, take
from cpi_jax._src.policies.acting import as_arrays
from cpi_jax._src.policies.function import FunctionPolicy, UniformPolicy
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.networks import MLP
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.python_rule import PythonRule
from cpi_jax._src.policies.scored import Scored
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.runtime.actions import NoAction
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.runtime.plan import Member, Plan, Seen
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.mdp import View


def plan_of(policy: Policy, layout: Layout, *, portable: bool = False) -> Plan:
    """Unless it is to be `portable`, the user's JAX code runs as it was traced."""
    members = [{"weight": w} | _member(each, layout, portable) for w, each in members_of(policy)]
    timed = any(member.get("timed") for member in members)
    return Plan(layout, members, policy.own_horizon if timed else None)


def members_of(policy: Policy, weight: float = 1.0) -> Iterator[tuple[float, Policy]]:
    """Those that it uses, with their weights."""
    if not isinstance(policy, Mixture):
        yield weight, policy
        return
    shares = np.asarray(policy.weights, np.float64)
    for index in np.flatnonzero(shares):
        member = take(policy.components, int(index) - 1) if index else policy.first
        yield from members_of(member, float(weight * shares[index]))


def uses_rule(policy: Policy) -> bool:
    """Whether it does, and is not traced."""
    if is_traced(policy) or policy.is_batch:
        return False
    members = (member for _, member in members_of(policy))
    return any(isinstance(each, FunctionPolicy) and each.params is None for each in members)


def _member(policy: Policy, layout: Layout, portable: bool) -> Member:
    match policy:
        case UniformPolicy():
            return {"kind": "uniform"}
        case TablePolicy():
            return {
                "kind": "table",
                "timed": policy.timed,
                "table": np.asarray(policy.table, np.float32),
            }
        case FunctionPolicy(function=PythonRule() as function):
            return {"kind": "rule", "rule": function.rule, "parameters": policy.values}
        case FunctionPolicy(params=None) if not isinstance(policy.function, Frozen):
            return {"kind": "rule", "rule": Rule(policy.source), "parameters": policy.values}
        case Scored(network=MLP() as network) if portable or network.features is None:
            return {"kind": "network", "features": network.features is not None} | policy.as_data()
    return _in_jax(policy, layout)


def _in_jax(policy: Policy, layout: Layout) -> Member:
    def view_of(seen: Seen) -> View:
        observation = seen.inputs if layout.of_gymnasium else seen.observation
        mask: Any = np.ones(policy.space.mask_size, bool) if seen.mask is None else seen.mask
        time: Any = None if seen.step is None else np.int32(seen.step)
        leaves = as_arrays(None if layout.of_gymnasium else layout, observation)
        return View(leaves, mask, time=time, memory=seen.memory if policy.own_memory else None)

    def draw(seen: Seen, word: int) -> np.ndarray:
        action, allowed = jax.device_get(_draw(policy, key_of(int(word)), view_of(seen)))
        if not allowed:
            raise NoAction(
                f"The policy has no valid action for the observation {seen.observation}."
            )
        return np.ravel(action)

    def weigh(seen: Seen) -> np.ndarray:
        return np.asarray(_weigh(policy, view_of(seen)))

    facts = {"timed": policy.own_horizon is not None, "memory": policy.own_memory}
    return {"kind": "jax", "draw": draw, "weigh": weigh} | facts


@jax.jit
def _draw(policy: Policy, key: jax.Array, view: View) -> Any:
    noise, views = Noise.of(key, jax.numpy.arange(1)), jax.tree.map(lambda leaf: leaf[None], view)
    action = policy.sampler()(noise, views)[0]
    return action, policy.space.holds(action, view.mask)


@jax.jit
def _weigh(policy: Policy, view: View) -> jax.Array:
    return policy.distribution(view)
