"""One step of a batch of lanes. Every rollout of a JAX simulator or a table is made of it."""

from typing import Any

import jax

from cpi_jax._src.base.freeze import calls_host, frozen_in
from cpi_jax._src.base.noise import RULE, Noise
from cpi_jax._src.base.pytree import i32, select
from cpi_jax._src.policies.policy import Policy, Sampler
from cpi_jax._src.policies.python_rule import PythonRule
from cpi_jax._src.world.mdp import MDP, State, Step
from cpi_jax._src.world.table import TabularMDP


def advance(
    problem: MDP,
    act: Sampler,
    states: State,
    noise: Noise,
    time: jax.Array | None,
    live: jax.Array | None = None,
    in_turn: bool = False,
) -> tuple[State, Step]:
    """Lanes that are not `live` stay as they are, and their `Step` means nothing.

    `time` is each lane's step in its episode. With `in_turn` there is one lane, for Python rules.
    """
    view = problem.views(states, time if problem.season else None)._replace(live=live)
    if in_turn:
        view = view._replace(episode=(time, i32(noise.word(RULE) >> 1)))
    action = act(noise, view)
    after, reward, ended, metrics = jax.vmap(problem.measured)(noise, states, action)
    faults = jax.vmap(problem.faults)(states, view._replace(episode=None), action, reward)
    after = after if live is None else select(live, after, states)
    return after, Step(action, reward, ended, faults, metrics)


def rules_in_turn(problem: MDP, policy: Policy) -> list[Any]:
    """The rules in Python that must be taken through one episode at a time."""
    if isinstance(problem, TabularMDP) or calls_host(problem):
        return []
    return [code for code in frozen_in(policy) if isinstance(code, PythonRule)]
