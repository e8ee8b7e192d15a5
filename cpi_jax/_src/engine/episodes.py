"""Independent episodes, for every test and estimate.

A lane holds one episode, or a branch for each possible first action, on the same random numbers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.base.kernels import HAS_KERNELS, on_cpu
from cpi_jax._src.base.noise import MAX_TIME, Noise, Seed
from cpi_jax._src.base.pytree import (
    f32,
    flatten,
    i32,
    size_of,
    take,
    without_key_type,
)
from cpi_jax._src.engine import hosted
from cpi_jax._src.engine.lanes import Jobs, run_jobs
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.stepping import advance, rules_in_turn
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Policy, Sampler
from cpi_jax._src.policies.table import for_sampling, needs_only_gathers
from cpi_jax._src.world.faults import Fault, union
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.mdp import MDP, State, View
from cpi_jax._src.world.table import TabularMDP

MOST_BYTES = 2**32  # For the lanes at work on a GPU.
CACHED_OUTCOMES = 2**16  # A larger table is not in the cache, and more lanes hide the waits for it.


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

    On an environment, an episode of unknown length may not have been paid for. It is not `whole`.
    `metrics` has one more axis, and is summed as `total` is.
    """

    state: State
    ended: jax.Array
    lower: jax.Array
    upper: jax.Array
    total: jax.Array
    tail: jax.Array
    metrics: jax.Array | None
    whole: Any = True


class _Lanes(NamedTuple):
    # [branches, lanes]
    state: State
    live: jax.Array
    total: jax.Array
    bulk: jax.Array | None  # Without a range: the sum of the running total's sizes.
    metrics: Any  # Their sums and then the reward's, and what rounding lost of each; or None.
    # [1, lanes]
    running: jax.Array
    seed: Seed
    time: jax.Array
    horizon: jax.Array
    weight: jax.Array
    steps: jax.Array
    faults: jax.Array
    intact: jax.Array  # No branch has ended.


class _Ends(NamedTuple):
    # [samples, branches]
    state: State
    live: jax.Array
    total: jax.Array
    bulk: jax.Array | None
    metrics: jax.Array | None
    # [samples, 1]
    time: jax.Array
    weight: jax.Array
    steps: jax.Array
    faults: jax.Array | None
    merged: jax.Array | None


def roll_out(
    problem: MDP,
    policy: Policy,
    launch: Callable[[Noise, jax.Array], Launch],
    meter: Meter,
    count: jax.Array,
    block: int,
    *,
    each_action: bool = False,
    merge: bool = False,
    undiscounted: jax.Array | bool = False,
    lanes: int = 1024,
    allowance: Any = 2**30,
    longest: Any = MAX_TIME,
) -> tuple[Episodes, Meter]:
    """Run `count` independent samples, in a block of fixed size, and charge the meter.

    Args:
        launch: `(noise, indices) -> Launch`.
        merge: stop a sample once its branches are in one state, and so can no longer differ.
        undiscounted: add up plain rewards. Of the returns, only `total` then means anything.
        lanes: about how many a CPU should step at once.
        allowance, longest: on an environment, the most steps of them all, and of a replay.
    """
    key, meter = meter.split()
    discount = jnp.where(undiscounted, 1, f32(problem.discount))
    if isinstance(problem, Environment):
        starts = launch(Noise.of(key, jnp.arange(block)), jnp.arange(block))
        ends, whole = _played(problem, policy, starts, count, allowance, discount, longest)
    else:
        limits = count, block, lanes
        ends = _stepped(problem, policy, launch, key, discount, *limits, each_action, merge)
        whole = True
    episodes, inside = _bracket(problem, ends)
    faults = i32(jnp.isnan(ends.total).any()) * Fault.ACTION.value
    faults |= i32(~(inside | undiscounted)) * Fault.RETURN.value
    if ends.metrics is not None:
        faults |= i32(~jnp.isfinite(ends.metrics).all()) * Fault.METRIC.value
    if ends.faults is not None:
        faults |= union(ends.faults[:, 0])
    return episodes._replace(whole=whole), meter.charged(ends.steps.sum(), faults)


def _played(
    problem: Environment, policy: Policy, starts: Launch, *limits: Any
) -> tuple[_Ends, Any]:
    """By the plain loop, which adds up in float64."""
    lengths = jnp.broadcast_to(starts.horizon, starts.state.seed.shape)
    found, faults = hosted.play(problem, policy, starts.state, lengths, *limits)
    total, time, live = found.total[:, None], found.time[:, None], found.live[:, None]
    bulk, weight = None if problem.bounded else abs(total), f32(problem.discount) ** time
    metrics = found.metrics[:, None] if problem.metrics else None
    rest = time, weight, found.steps, faults[None, None], None
    return _Ends(None, live, total, bulk, metrics, *rest), found.whole


def _stepped(
    problem: MDP,
    policy: Policy,
    launch: Callable[[Noise, jax.Array], Launch],
    key: jax.Array,
    discount: jax.Array,
    count: jax.Array,
    block: int,
    width: int,
    each_action: bool,
    merge: bool,
) -> _Ends:
    branches, policy = problem.num_actions if each_action else 1, for_sampling(problem, policy)
    sampler = policy.sampler()
    simple, checked = needs_only_gathers(problem, policy), not isinstance(problem, TabularMDP)
    rules = [] if each_action else rules_in_turn(problem, policy)

    def begin(index: jax.Array) -> _Lanes:
        noise = Noise.of(key, index)
        state, horizon, actions = launch(noise, index)
        live = jnp.ones((branches, len(index)), bool) if actions is None else actions.T
        zeros = jnp.zeros((1, len(index)), jnp.int32)
        sums = jnp.zeros((*live.shape, len(problem.metrics) + 1), jnp.float32)
        return _Lanes(
            state=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (branches, *leaf.shape)), state),
            live=live,
            total=jnp.zeros(live.shape, jnp.float32),
            bulk=None if problem.bounded else jnp.zeros(live.shape, jnp.float32),
            metrics=(sums, sums) if problem.metrics or problem._requirements else None,
            running=live.any(0, keepdims=True) & (horizon > 0),
            seed=take(noise.seed, None),
            time=zeros,
            horizon=zeros + horizon,
            weight=jnp.full(zeros.shape, problem.criterion.first_weight, jnp.float32),
            steps=zeros,
            faults=zeros,
            intact=zeros == 0,
        )

    def work(lanes: _Lanes, down_to: jax.Array) -> _Lanes:
        def step(_: Any, carry: tuple[_Lanes, Any]) -> tuple[_Lanes, Any]:
            lanes, words = carry
            noise = Noise(lanes.seed, lanes.time, *words)
            lanes = _advance(
                problem, sampler, lanes, noise, discount, each_action, merge, bool(rules)
            )
            return lanes, Noise.at(lanes.seed, lanes.time)[2:]

        start = lanes, Noise.at(lanes.seed, lanes.time)[2:]
        steps = 1 if calls_host(policy) else _stride(simple)
        stride = functools.partial(jax.lax.fori_loop, 0, steps, step)
        return jax.lax.while_loop(lambda now: now[0].running.sum() > down_to, stride, start)[0]

    def finish(lanes: _Lanes) -> _Ends:
        merged = _merged(lanes)[None] if merge else None
        faults = lanes.faults if checked else None
        total = lanes.metrics[0][..., -1] if problem._requirements else lanes.total
        sums = total, lanes.bulk, lanes.metrics[0][..., :-1] if problem.metrics else None
        ends = _Ends(
            lanes.state, lanes.live, *sums, lanes.time, lanes.weight, lanes.steps, faults, merged
        )
        return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), ends)

    for rule in rules:
        count = rule.open(count)
    chunk = 1 if rules else _chunk_size(problem, policy, simple, branches, width)
    ends = run_jobs(Jobs(begin, work, finish, simple), count, block, chunk)
    for rule in rules:
        ends = ends._replace(faults=ends.faults | rule.close(ends.steps.sum()))
    return ends


def _advance(
    problem: MDP,
    sampler: Sampler,
    lanes: _Lanes,
    noise: Noise,
    discount: jax.Array,
    each_action: bool,
    merge: bool,
    in_turn: bool,
) -> _Lanes:
    """One step of every live branch in every running lane."""
    shape, moving = lanes.live.shape, lanes.live & lanes.running

    def act(spread: Noise, view: View) -> jax.Array:
        first, later = i32(jnp.arange(shape[0]))[:, None], sampler(spread, view)
        return jnp.where(noise.time == 0, first, later.reshape(shape)).ravel()

    spread = flatten(jax.tree.map(lambda word: jnp.broadcast_to(word, shape), noise))
    acting, states = act if each_action else sampler, flatten(lanes.state)
    moved = advance(problem, acting, states, spread, spread.time, moving.ravel(), in_turn)
    state, (_, reward, terminated, raised, metrics) = _unflat(moved, shape)
    if raised is not None:
        # As on a table, a bad action spoils its own branch's return, and ends that branch.
        bad, raised = raised & Fault.ACTION.value != 0, raised & ~Fault.ACTION.value
        reward = jnp.where(bad, jnp.nan, jnp.where(raised != 0, 0, reward))
        terminated |= bad
    if problem.warm_up is not None:
        reward = jnp.where((lanes.time >= problem.warm_up) | jnp.isnan(reward), reward, 0)

    live, time = lanes.live & ~(moving & terminated), lanes.time + i32(lanes.running)
    after = lanes._replace(
        state=state,
        live=live,
        total=lanes.total + jnp.where(moving, lanes.weight * reward, 0),
        running=lanes.running & _across(jnp.logical_or, live) & (time < lanes.horizon),
        time=time,
        weight=jnp.where(lanes.running, lanes.weight * discount, lanes.weight),
        steps=lanes.steps + _across(jnp.add, i32(moving)),
    )
    if lanes.bulk is not None:
        after = after._replace(bulk=lanes.bulk + jnp.where(moving, abs(after.total), 0))
    if lanes.metrics is not None:
        counts = moving & (lanes.time >= (0 if problem.warm_up is None else problem.warm_up))
        given = (
            []
            if metrics is None
            else [jnp.where((counts & ~jnp.isnan(reward))[..., None], metrics, 0)]
        )
        added = jnp.concatenate([*given, jnp.where(moving, reward, 0)[..., None]], -1)
        after = after._replace(metrics=_kahan(lanes.metrics, lanes.weight[..., None] * added))
    if raised is not None:
        after = after._replace(faults=lanes.faults | union(jnp.where(moving, raised, 0)))
    if merge:
        after = after._replace(intact=lanes.intact & ~_across(jnp.logical_or, moving & terminated))
        after = after._replace(running=after.running & ~_merged(after))
    return after


def _kahan(sums: Any, added: jax.Array) -> tuple[jax.Array, jax.Array]:
    """So that ten steps of 0.1 are not beyond a limit of 1."""
    total, lost = sums
    after = total + (added - lost)
    return after, (after - total) - (added - lost)


def _bracket(problem: MDP, ends: _Ends) -> tuple[Episodes, jax.Array]:
    """Enclose each true return, and say whether all could be in the return range."""
    total, weight = ends.total, ends.live * ends.weight
    if ends.bulk is not None:  # With no range, only the rounding of a sum can be allowed for.
        slack = 2.0**-22 * ends.bulk  # Each step rounds a weight, a product and the total.
        found = Episodes(
            ends.state, ~ends.live, total - slack, total + slack, total, weight, ends.metrics
        )
        return found, jnp.array(True)
    exposure = f32(jnp.minimum(f32(ends.time), problem.criterion.steps))
    (low, high), slack = problem.return_bounds(), problem.slack(exposure)
    tail = weight if problem.criterion.end is None else 0
    lower, upper = total + tail * low - slack, total + tail * high + slack
    no_return = ~ends.live & (total == 0)  # It never ran, ...
    if problem.criterion.end is not None:  # ... or it is a walk that stopped on the way.
        no_return |= ends.live & (ends.time < problem.criterion.end)
    inside = ((lower <= high) & (upper >= low) | no_return | jnp.isnan(total)).all()
    lower, upper = jnp.maximum(lower, low), jnp.minimum(upper, high)
    if ends.merged is not None:
        lower = jnp.where(ends.merged, total - slack, lower)
        upper = jnp.where(ends.merged, total + slack, upper)
    return Episodes(ends.state, ~ends.live, lower, upper, total, weight, ends.metrics), inside


def _merged(lanes: _Lanes) -> jax.Array:
    """`[lanes]`: whether all branches are alive and in one state."""
    live, leaves = lanes.live, map(without_key_type, jax.tree.leaves(lanes.state))

    def agrees(leaf: jax.Array) -> jax.Array:
        mask = live.reshape(*live.shape, *(1,) * (leaf.ndim - 2))
        # Any live branch will do as the reference.
        reference = _across(jnp.maximum, jnp.where(mask, leaf, _across(jnp.minimum, leaf)))
        same = _across(jnp.logical_and, (leaf == reference) | ~mask)
        return same.reshape(live.shape[1], -1).all(-1)

    return functools.reduce(jnp.logical_and, map(agrees, leaves), lanes.intact[0])


def _across(operation: Any, branches: jax.Array) -> jax.Array:
    """A reduction over the first axis. Written out, a short one gets SIMD on a CPU."""
    return (
        functools.reduce(operation, branches) if len(branches) <= 8 else operation.reduce(branches)
    )


def _stride(simple: bool) -> int:
    """The steps between two looks at the lanes. At each look, a GPU waits for the host."""
    return 16 if not on_cpu() else 1 if simple else 4


def _chunk_size(problem: MDP, policy: Policy, simple: bool, branches: int, lanes: int) -> int:
    """Lanes at work together: on a GPU all that fit, and on a CPU what hides a kernel's cost."""
    components = policy.capacity if isinstance(policy, Mixture) else 1
    if not on_cpu():
        lane = 4 * size_of(problem.example_state()) + (64 if simple else 1024 * components)
        return max(MOST_BYTES // (branches * lane), 32)
    if simple and HAS_KERNELS and isinstance(problem, TabularMDP):
        return 64 if len(problem.reward) <= CACHED_OUTCOMES else 256
    return max((1024 if simple else lanes if branches == 1 else 256) // branches, 32)


def _unflat(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), tree)
