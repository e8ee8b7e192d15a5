"""The rollout kernel. Every simulator step of a test or an estimate is taken here.

A lane holds one or more branches that meet the same random numbers: two policies from one state,
or one policy after each possible first action.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.noise import MAX_TIME, Noise, Seed
from cpi_jax._src.base.pytree import Scalar, f32, flatten, i32, select, take
from cpi_jax._src.policies.policy import Policy, Sampler
from cpi_jax._src.policies.table import TablePolicy, for_sampling
from cpi_jax._src.problem.faults import Fault, union
from cpi_jax._src.problem.mdp import MDP, State, discounted_steps
from cpi_jax._src.sampling.lanes import Jobs, run_jobs
from cpi_jax._src.sampling.meter import Meter


class Launch(NamedTuple):
    """How a batch of samples begins: a state for each, and the steps that each may take.

    With `actions`, a `[lanes, actions]` mask, there is a branch that begins with each of them.
    """

    state: State
    horizon: jax.Array
    actions: jax.Array | None = None


class Episodes(NamedTuple):
    """Arrays of shape [samples, branches].

    The return that an episode would have had, uncut and in exact arithmetic, lies between `lower`
    and `upper`. Where branches merged, that holds up to a term common to them all. It is
    `total`, the part that was seen, plus `tail` times the return from `state`.
    """

    state: State
    ended: jax.Array
    lower: jax.Array
    upper: jax.Array
    total: jax.Array
    tail: jax.Array


class _Lanes(NamedTuple):
    # [branches, lanes]
    state: State
    live: jax.Array
    total: jax.Array
    # [1, lanes]
    running: jax.Array
    seed: Seed
    time: jax.Array
    horizon: jax.Array
    weight: jax.Array
    steps: jax.Array
    faults: jax.Array
    intact: jax.Array  # No branch has ended.


def horizon_for(problem: MDP, tail: Scalar) -> jax.Array:
    """The least H with γᴴ ≤ `tail`."""
    return i32(jnp.clip(jnp.ceil(jnp.log(tail) / jnp.log(f32(problem.discount))), 1, MAX_TIME))


def roll_out(
    problem: MDP,
    policies: Sequence[Policy],
    launch: Callable[[Noise, jax.Array], Launch],
    meter: Meter,
    count: jax.Array,
    block: int,
    *,
    each_action: bool = False,
    merge: bool = False,
    finite_horizon: Scalar | None = None,
) -> tuple[Episodes, Meter]:
    """Run `count` independent samples, in a block of fixed size, and charge the meter.

    Args:
        policies: one for each branch, or with `each_action` one for all.
        launch: `(noise, indices) -> Launch`.
        merge: stop a sample once its branches are in one state, and so can no longer differ.
        finite_horizon: the problem itself ends after this many steps, so no tail is missing.
    """
    key, meter = meter.split()
    branches = problem.num_actions if each_action else len(policies)
    policies = [for_sampling(problem, policy) for policy in policies]
    samplers = [policy.sampler() for policy in policies]

    def begin(index: jax.Array) -> _Lanes:
        noise = Noise.of(key, index)
        state, horizon, actions = launch(noise, index)
        live = jnp.ones((branches, len(index)), bool) if actions is None else actions.T
        zeros = jnp.zeros((1, len(index)), jnp.int32)
        return _Lanes(
            state=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (branches, *leaf.shape)), state),
            live=live,
            total=jnp.zeros(live.shape, jnp.float32),
            running=live.any(0, keepdims=True) & (horizon > 0),
            seed=take(noise.seed, None),
            time=zeros,
            horizon=zeros + horizon,
            weight=f32(zeros + 1),
            steps=zeros,
            faults=zeros,
            intact=zeros == 0,
        )

    def work(lanes: _Lanes, down_to: jax.Array) -> _Lanes:
        def step(carry: tuple[_Lanes, Any]) -> tuple[_Lanes, Any]:
            lanes, words = carry
            noise = Noise(lanes.seed, lanes.time, *words)
            lanes = _advance(problem, samplers, lanes, noise, each_action, merge)
            return lanes, Noise.at(lanes.seed, lanes.time)[2:]

        start = lanes, Noise.at(lanes.seed, lanes.time)[2:]
        return jax.lax.while_loop(lambda now: now[0].running.sum() > down_to, step, start)[0]

    def finish(lanes: _Lanes) -> Any:
        ends, faults = _bracket(problem, lanes, merge, finite_horizon)
        tail, tally = lanes.live * lanes.weight, jnp.concatenate([lanes.steps, faults])
        results = lanes.state, ~lanes.live, ends, lanes.total, tail, tally
        return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), results)

    chunk = _chunk_size(policies[0], branches)
    state, ended, ends, total, tail, tally = run_jobs(
        Jobs(begin, work, finish), count, block, chunk
    )
    episodes = Episodes(state, ended, ends[..., 0], ends[..., 1], total, tail)
    return episodes, meter.charged(tally[:, 0].sum(), union(tally[:, 1]))


def _advance(
    problem: MDP,
    samplers: list[Sampler],
    lanes: _Lanes,
    noise: Noise,
    each_action: bool,
    merge: bool,
) -> _Lanes:
    """One step of every live branch in every running lane."""
    shape, state = lanes.live.shape, flatten(lanes.state)
    spread = flatten(jax.tree.map(lambda word: jnp.broadcast_to(word, shape), noise))
    view = jax.vmap(problem.view)(state)
    if each_action:
        first = i32(jnp.arange(shape[0]))[:, None]
        action = jnp.where(noise.time == 0, first, samplers[0](spread, view).reshape(shape))
    else:
        views, shared = _unflat(view, shape), take(noise, 0)
        action = jnp.stack([act(shared, take(views, b)) for b, act in enumerate(samplers)])
    outcome = jax.vmap(problem.transition)(spread, state, action.ravel())
    raised = jax.vmap(problem.faults)(view, action.ravel(), outcome[1])
    (successor, reward, terminated), raised = _unflat((outcome, raised), shape)

    moving = lanes.live & lanes.running
    live, time = lanes.live & ~(moving & terminated), lanes.time + i32(lanes.running)
    after = lanes._replace(
        state=select(moving, successor, lanes.state),
        live=live,
        total=lanes.total + jnp.where(moving, lanes.weight * reward, 0),
        running=lanes.running & live.any(0) & (time < lanes.horizon),
        time=time,
        weight=jnp.where(lanes.running, lanes.weight * f32(problem.discount), lanes.weight),
        steps=lanes.steps + i32(moving.sum(0)),
    )
    if raised is not None:
        after = after._replace(faults=lanes.faults | union(jnp.where(moving, raised, 0)))
    if merge:
        after = after._replace(intact=lanes.intact & ~(moving & terminated).any(0))
        after = after._replace(running=after.running & ~_merged(after))
    return after


def _bracket(
    problem: MDP, lanes: _Lanes, merge: bool, finite_horizon: Scalar | None
) -> tuple[jax.Array, jax.Array]:
    """Enclose each true return, and add a fault if it cannot be in the return range."""
    low, high = problem.return_bounds(finite_horizon)
    exposure = jnp.minimum(f32(lanes.time), discounted_steps(problem.discount, finite_horizon))
    slack = problem.slack(f32(exposure), finite_horizon)
    tail = jnp.where(lanes.live & (finite_horizon is None), lanes.weight, 0)
    lower, upper = lanes.total + tail * low - slack, lanes.total + tail * high + slack
    never_ran = ~lanes.live & (lanes.total == 0)
    possible = (lower <= high) & (upper >= low) | never_ran
    ends = jnp.stack([jnp.maximum(lower, low), jnp.minimum(upper, high)], axis=-1)
    if merge:
        head = jnp.stack([lanes.total - slack, lanes.total + slack], axis=-1)
        ends = jnp.where(_merged(lanes)[..., None], head, ends)
    return ends, lanes.faults | i32(~possible.all(0)) * Fault.RETURN.value


def _merged(lanes: _Lanes) -> jax.Array:
    """Whether all branches of each lane are alive and in one state."""
    live = lanes.live
    reference, lane = live.argmax(0), jnp.arange(live.shape[1])

    def agrees(leaf: jax.Array) -> jax.Array:
        return (leaf == leaf[reference, lane]).reshape(*live.shape, -1).all(-1)

    same = functools.reduce(jnp.logical_and, map(agrees, jax.tree.leaves(lanes.state)))
    return lanes.intact & (same | ~live).all(0)


def _chunk_size(policy: Policy, branches: int) -> int:
    """Lanes at work together. On a CPU, enough to hide each kernel's overhead and no more."""
    if jax.default_backend() != "cpu":
        return 2**20
    return max((1024 if isinstance(policy, TablePolicy) else 256) // branches, 32)


def _unflat(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), tree)
