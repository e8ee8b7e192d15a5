"""Freezes a policy for a problem, and makes sure that any rule in it acts as the user's would."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.compiling import Program, Use
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Code, Frozen
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import is_traced, select, take
from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.python_rule import PythonRule
from cpi_jax._src.policies.surroundings import reads_environment, shared_with
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.checks import samples_of
from cpi_jax._src.world.mdp import MDP, State
from cpi_jax._src.world.table import TabularMDP

COMPARED = 128  # Observations.
WALKS, WALK_STEPS = 4, 32


def vetted(policy: Policy, problem: MDP) -> Policy:
    view = problem.example_view()
    if isinstance(policy, Mixture):
        return policy._replace(first=vetted(policy.first, problem)).frozen(view)
    if not isinstance(policy, FunctionPolicy) or policy.params is not None:
        return policy.frozen(view)
    if isinstance(policy.function, Code) and policy.function.digest:
        return policy.frozen(view)

    def ask(steps: int) -> None:
        Rule(source).answerable([each.views for each in samples_of(problem) or ()], steps)

    world, source = getattr(problem, "python_parts", (None,)), policy.source
    follows_world = reads_environment(source, world[0], ask)
    frozen: Any = policy.frozen(view)
    if isinstance(frozen.function, Frozen) and not is_traced((problem, frozen.function.tracers)):
        with jax.core.eval_context():
            steps = _steps_of(problem) + _own_steps(problem, frozen)
            frozen = frozen if frozen.acts_as_written(steps) else frozen.in_python()
    if isinstance(code := frozen.function, PythonRule):
        code.rule.memory.shared = shared_with(source, world)
        code.rule.memory.follows_world = follows_world
        _examine(code, problem)
    return frozen


def _steps_of(problem: MDP) -> list[tuple[Any, int]]:
    if isinstance(problem, TabularMDP):
        seen = jax.device_get(problem.every_view().observation)
        states = np.flatnonzero(~problem.idle)
        spread = states[:: -(-len(states) // COMPARED)]
        return [(take(seen, state), n % (problem.horizon or 1)) for n, state in enumerate(spread)]
    samples = samples_of(problem) or ()
    return [(x, n) for each in samples for n, (x, _) in enumerate(each.views)][:COMPARED]


def _own_steps(problem: MDP, policy: Policy) -> list[tuple[Any, int]]:
    """Where the rule itself goes, which random actions may never reach."""
    if problem.on_host:
        return []
    seen = jax.device_get(_walking(problem, policy))
    places = np.ndindex(WALK_STEPS, WALKS)
    return [(take(seen, place), place[0] % (problem.horizon or WALK_STEPS)) for place in places]


@functools.partial(Program, use=Use.ONCE)
def _walking(problem: MDP, policy: Policy) -> Any:
    """The observations of some walks, which begin anew whenever an episode ends."""
    noise, act = Noise.of(jax.random.key(0), jnp.arange(WALKS)), policy.sampler()
    starts = jax.vmap(problem.draw_start)(noise)

    def step(states: State, time: jax.Array) -> tuple[State, Any]:
        now, age = noise.after(time), jnp.full(WALKS, time % (problem.horizon or WALK_STEPS))
        views = problem.views(states, age if problem.season else None)
        after, _, ended, _ = jax.vmap(problem.measured)(now, states, act(now, views))
        return select(ended | (age + 1 == (problem.horizon or 0)), starts, after), views.observation

    return jax.lax.scan(step, starts, jnp.arange(WALK_STEPS, dtype=jnp.int32))[1]


def _examine(rule: PythonRule, problem: MDP) -> None:
    if (samples := samples_of(problem)) is not None:
        rule.examine(samples)
    if rule.is_random and isinstance(problem, TabularMDP):
        raise InputError(
            "The policy draws random numbers of its own, so it has no exact value on a table. "
            "Have it return the probability of each action."
        )
