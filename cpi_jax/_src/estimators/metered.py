"""Samples for an algorithm of your own. Each function takes a meter, and counts its steps there."""

from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.base.pytree import Pytree, flatten, select
from cpi_jax._src.engine import trajectories
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.trajectories import Walkers
from cpi_jax._src.gate.tally import Tally, gather, until
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.stats.floored import Floored
from cpi_jax._src.world.mdp import MDP


class Steps(Pytree):
    """`[length, walkers]`: consecutive steps, in rewards. They are for learning, and not for tests.

    Attributes:
        observation, mask, action, reward, next_observation: of each step.
        step: under a horizon, its place in its episode; otherwise None.
        terminated: nothing follows it.
        last: the walker restarts after it, because of that or with probability 1 − γ.
        valid: False for the walkers that the meter could not pay for.
    """

    observation: Any
    mask: jax.Array
    step: jax.Array | None
    action: jax.Array
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array
    last: jax.Array
    valid: jax.Array


def walkers(problem: MDP, count: int) -> Walkers:
    """For `sample_steps`: `count` episodes that have yet to begin. Keep them in your state."""
    return Walkers.of(as_problem(problem), check_count("The number of walkers", count, 1, 2**16))


def sample_steps(
    problem: MDP, policy: PolicyLike, walkers: Walkers, meter: Meter, length: int
) -> tuple[Steps, Walkers, Meter]:
    """`length` more steps of each walker, under `policy`. Episodes begin at restarts.

    Args:
        problem, meter: as the algorithm has them.
        walkers: from `walkers`, or from the last call.

    Returns:
        The steps, the walkers where they left off, and the meter.
    """
    problem, length = as_problem(problem).for_learning(), check_count("length", length, 1, 2**14)
    policy, count = as_policy(problem, policy), len(walkers.restarting)
    taken, paid, walkers, meter = trajectories.sample_trajectories(
        problem, policy, walkers, meter, count, length
    )
    before, after = (
        jax.tree.map(
            lambda x: x.reshape(length, count, *x.shape[1:]), problem.views(flatten(states))
        )
        for states in (taken.state, taken.successor)
    )
    seen = (
        before.observation,
        before.mask,
        taken.time,
        taken.action,
        taken.reward,
        after.observation,
    )
    valid = jnp.broadcast_to(jnp.arange(count) < paid, (length, count))
    return Steps(*seen, taken.terminated, taken.last, valid), walkers, meter


def sample_gain(
    problem: MDP, baseline: PolicyLike, candidate: PolicyLike, meter: Meter, pairs: Any
) -> tuple[Evidence | Floored, Meter]:
    """For a certified method of your own: evidence on J_μ(candidate) − J_μ(baseline).

    It comes from `pairs` fresh pairs of episodes, or as many as the meter can pay for. If the
    candidate gives NaN or an action that is not allowed, it is empty, and so shows nothing.

    Args:
        problem, meter: as the algorithm has them.
        pairs: how many. It may be traced.

    Returns:
        The evidence, whose `bounds(delta)` are on the gain, and the meter. Without a range it is
        floored, and `floors(delta)` gives the `level` and `unseen_share` of each bound.
    """
    problem = as_problem(problem)
    if problem._split:
        raise InputError("sample_gain would count each scenario many times. Use the method cpi.")
    world, policies = World(problem), [as_policy(problem, each) for each in (baseline, candidate)]
    empty, source = Tally.empty(world, 2, jnp.full((2, 1), 0.5)), world.source(start=False)
    tally, meter = gather(world, policies, source, empty, meter, until(world, pairs))
    evidence = select(tally.broken | (meter.faults != 0), empty.evidence, tally.evidence)
    scalar = Evidence.empty(0, 1) if world.bounded else Floored.empty(0)
    return jax.tree.map(lambda row, like: row.reshape(like.shape), evidence, scalar), meter
