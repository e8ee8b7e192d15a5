"""Whole episodes, step by step, for people to look at. No claim rests on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import Kernel, driven_by
from cpi_jax._src.base.noise import Noise, key_of
from cpi_jax._src.base.pytree import Pytree, i32, select, size_of, static, take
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

WIDEST, STRETCH, MOST_BYTES = 64, 64, 2**26  # Episodes and steps of one call, and its views.


class Wanted(NamedTuple):
    """For each episode from D: its seed, and the place of its scenario or 0."""

    seeds: Any
    cases: Any


class _Stretch(Pytree):
    """So many `steps` of a batch of episodes, from the one at `time`, but none from `end` on."""

    steps: int = static()
    time: Any
    end: Any
    states: Any
    live: Any


def recorded(problem: MDP, policy: Policy, wanted: Wanted, steps: int, viewed: int) -> list[Sample]:
    """Where the host drives: episodes of at most `steps`, of which the first `viewed` have views.

    Their rewards are as the user counts.
    """
    with driven_by(None):
        if isinstance(problem, Environment):
            return _played(problem, policy, wanted, steps, viewed)
        width = int(np.clip(MOST_BYTES // (STRETCH * size_of(problem.example_view())), 1, WIDEST))
        like = problem.example_state()
    # A rule in Python must have a whole episode to itself.
    width, length = (1, steps) if rules_in_turn(problem, policy) else (width, STRETCH)
    blank, samples = jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), like), []
    for first in range(0, len(wanted.seeds), width):
        places = first + np.arange(width)
        asked = Wanted(*(np.take(i32(each), places, mode="clip") for each in wanted))
        now = _Stretch(length, i32(0), i32(steps), blank, places < len(wanted.seeds))
        lanes, stretches = np.flatnonzero(now.live), []
        while now.live.any():
            now, (live, views, taken), faults = _recording(problem, policy, asked, now)
            raise_for_faults(faults)
            views = jax.tree.map(
                lambda x, first=first: x[:, : max(viewed - first, 0)].copy(), views
            )
            stretches.append((live, views, taken))
        live, views, taken = jax.tree.map(lambda *x: np.concatenate(x), *stretches)
        for lane in lanes:
            own = slice(live[:, lane].sum()), lane
            seen = [take(views, (t, lane)) for t in range(own[0].stop * (places[lane] < viewed))]
            actions, rewards = taken.action[own].reshape(own[0].stop, -1), taken.reward[own]
            metrics = taken.metrics[own] if problem.metrics else np.zeros((len(rewards), 0))
            samples.append(
                Sample(seen, actions, 0 - rewards if problem.costs else rewards, metrics)
            )
    return samples


@Kernel
def _recording(problem: MDP, policy: Policy, wanted: Wanted, now: _Stretch) -> tuple[Any, ...]:
    noise, rules = Noise.of(key_of(0), wanted.seeds), rules_in_turn(problem, policy)
    act, live = for_sampling(problem, policy).sampler(), now.live

    def start(noise: Noise, case: jax.Array) -> Any:
        return problem._replace(_cases=Cases(case, 1)).draw_start(noise)

    def step(carry: tuple[Any, jax.Array], time: jax.Array) -> tuple[Any, Any]:
        (states, live), own = carry, noise.after(time)
        views = problem.views(states)
        after, taken = advance(problem, act, states, own, own.time, live, bool(rules))
        going = live & ~taken.ended & (time + 1 < now.end)
        return (after, going), (live, (views.observation, views.mask), taken)

    for rule in rules:
        live = rule.open(i32(live.sum()))[None] > 0
    states = select(now.time == 0, jax.vmap(start)(noise, wanted.cases), now.states)
    times = now.time + i32(jnp.arange(now.steps))
    (states, going), (live, views, taken) = jax.lax.scan(step, (states, live), times)
    faults = i32(0) if taken.faults is None else first_faults(jnp.where(live, taken.faults, 0))
    for rule in rules:
        faults |= rule.close(live.sum())
    return now._replace(time=times[-1] + 1, states=states, live=going), (live, views, taken), faults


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
