"""Whole episodes, step by step, for people to look at. No claim rests on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import Kernel, driven_by
from cpi_jax._src.base.noise import Noise, key_of
from cpi_jax._src.base.pytree import Pytree, i32, size_of, static, take
from cpi_jax._src.base.scenarios import Cases
from cpi_jax._src.engine.stepping import advance, rules_in_turn
from cpi_jax._src.engine.trajectories import first_faults
from cpi_jax._src.policies.plans import plan_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import for_sampling
from cpi_jax._src.world.faults import raise_for_faults
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.host.player import Job
from cpi_jax._src.world.mdp import MDP, Sample

WIDEST, MOST_BYTES = 64, 2**26  # Of a batch of episodes.


class Wanted(NamedTuple):
    """For each episode from D: its seed, and the place of its scenario or 0."""

    seeds: Any
    cases: Any


class _Size(Pytree):
    steps: int = static()


def recorded(problem: MDP, policy: Policy, wanted: Wanted, steps: int, viewed: int) -> list[Sample]:
    """Where the host drives: episodes of at most `steps`, of which the first `viewed` have views.

    Their rewards are as the user counts.
    """
    if isinstance(problem, Environment):
        return _played(problem, policy, wanted, steps, viewed)
    with driven_by(None):
        width = np.clip(MOST_BYTES // (steps * size_of(problem.example_view())), 1, WIDEST)
    width, samples = 1 if rules_in_turn(problem, policy) else int(width), []
    for first in range(0, len(wanted.seeds), width):
        places = first + np.arange(width)
        asked = Wanted(*(np.take(i32(each), places, mode="clip") for each in wanted))
        counted = places < len(wanted.seeds)
        live, views, taken, faults = _recording(problem, policy, asked, counted, _Size(steps))
        raise_for_faults(faults)
        for lane in np.flatnonzero(counted):
            own = slice(live[:, lane].sum()), lane
            seen = [take(views, (t, lane)) for t in range(own[0].stop * (places[lane] < viewed))]
            actions, rewards = taken.action[own].reshape(own[0].stop, -1), taken.reward[own]
            metrics = taken.metrics[own] if problem.metrics else np.zeros((len(rewards), 0))
            samples.append(
                Sample(seen, actions, 0 - rewards if problem.costs else rewards, metrics)
            )
    return samples


@Kernel
def _recording(
    problem: MDP, policy: Policy, wanted: Wanted, counted: jax.Array, size: _Size
) -> tuple[Any, ...]:
    noise, rules = Noise.of(key_of(0), wanted.seeds), rules_in_turn(problem, policy)
    act = for_sampling(problem, policy).sampler()

    def start(noise: Noise, case: jax.Array) -> Any:
        return problem._replace(_cases=Cases(case, 1)).draw_start(noise)

    def step(carry: tuple[Any, jax.Array], time: jax.Array) -> tuple[Any, Any]:
        (states, live), now = carry, noise.after(time)
        views = problem.views(states)
        after, taken = advance(problem, act, states, now, now.time, live, bool(rules))
        return (after, live & ~taken.ended), (live, (views.observation, views.mask), taken)

    for rule in rules:
        counted = rule.open(i32(counted.sum()))[None] > 0
    begun = jax.vmap(start)(noise, wanted.cases), counted
    _, (live, views, taken) = jax.lax.scan(step, begun, i32(jnp.arange(size.steps)))
    faults = i32(0) if taken.faults is None else first_faults(jnp.where(live, taken.faults, 0))
    for rule in rules:
        faults |= rule.close(live.sum())
    return live, views, taken, faults


def _played(
    problem: Environment, policy: Policy, wanted: Wanted, steps: int, viewed: int
) -> list[Sample]:
    layout, metering = problem.layout, problem.runner.findings.recipe.metering
    rows = enumerate(zip(wanted.seeds.tolist(), wanted.cases.tolist(), strict=True))
    jobs = [Job(seed, False, steps, steps * (turn < viewed), case) for turn, (seed, case) in rows]
    samples = []
    for episode in problem.runner.show(plan_of(policy, layout), jobs):
        if episode.broken:
            raise episode.broken
        views = [(each.observation, each.mask) for each in episode.moments]
        actions = np.array([layout.flat(each.action) for each in episode.moments])
        metrics = metering.rows(episode.metrics or [{}] * len(episode.rewards))
        samples.append(Sample(views, actions, np.array(episode.rewards), metrics))
    return samples
