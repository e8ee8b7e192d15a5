"""Whole trajectories, for learners. Their steps are correlated, so no test may use them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.freeze import calls_host
from cpi_jax._src.base.kernels import as_one_kernel
from cpi_jax._src.base.noise import ARCHIVE, LENGTH, Noise, happens
from cpi_jax._src.base.pytree import Scalar, f32, i32, select, take
from cpi_jax._src.engine import hosted
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.pricing import blank_totals, priced
from cpi_jax._src.engine.stepping import advance
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import for_sampling, needs_only_gathers
from cpi_jax._src.world.faults import union
from cpi_jax._src.world.host.copies import GOLDEN
from cpi_jax._src.world.host.environment import Environment, Sight
from cpi_jax._src.world.mdp import MDP, State


class Walkers(NamedTuple):
    """Where each lane left off, whether it restarts first, and its next step if there is a limit.

    An environment keeps its own. With requirements, `totals` are those of each episode so far.
    """

    state: State
    restarting: jax.Array
    time: jax.Array | None = None
    totals: jax.Array | None = None

    @staticmethod
    def of(problem: MDP, lanes: int) -> "Walkers":
        fresh = Walkers(None, jnp.ones(lanes, bool), totals=blank_totals(problem, lanes))
        if problem.on_host:
            return fresh
        state = jax.tree.map(
            lambda leaf: jnp.zeros((lanes, *leaf.shape), leaf.dtype), problem.example_state()
        )
        if (end := problem.horizon or problem.time_limit) is None:
            return fresh._replace(state=state)
        # First episodes are short by different amounts, or a batch would see only a few steps.
        time = np.arange(lanes) * GOLDEN % 1 * end
        return fresh._replace(state=state, time=i32(time.astype(np.int32)))


class Restarts(NamedTuple):
    """States and their steps, which take the place of μ in that `share` of a learner's restarts."""

    state: State
    time: jax.Array
    share: jax.Array

    def instead(self, noise: Noise, state: State, time: Any) -> tuple[State, Any]:
        """For a batch of draws from μ."""
        own = take(self[:2], i32(noise.word(ARCHIVE + 1) % len(self.time)))
        used = happens(noise.word(ARCHIVE), self.share)
        return select(used, (own[0], None if time is None else own[1]), (state, time))


class Trajectories(NamedTuple):
    """`[time, lanes]`. After a step that is `last`, the lane restarts."""

    state: State
    action: jax.Array
    reward: jax.Array
    successor: State
    terminated: jax.Array
    last: jax.Array
    time: jax.Array | None  # Under a horizon, the step within its episode.

    def lambda_returns(
        self, next_values: jax.Array, discount: Scalar, trace_decay: Scalar
    ) -> jax.Array:
        """TD(λ) targets, given a value for each step's successor.

        Later errors are not discounted, because a walker already gets to them only with
        probability γ a step. At λ = 1 the mean target is Q whatever the values are, but for the
        cut at the end of the trajectory.
        """

        def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, terminated, last, value = step
            target = reward + jnp.where(terminated, 0, f32(discount) * value)
            target += jnp.where(last, 0, f32(trace_decay) * (later - value))
            return target, target

        steps = self.reward, self.terminated, self.last, next_values
        return jax.lax.scan(back, next_values[-1], steps, reverse=True)[1]


def sample_trajectories(
    problem: MDP,
    policy: Policy,
    walkers: Walkers,
    meter: Meter,
    lanes: Any,
    length: int,
    in_turn: bool = False,
    found: Restarts | None = None,
) -> tuple[Trajectories, jax.Array, Walkers, Meter]:
    """`length` steps of the first `lanes` walkers, or of as many as the meter can pay for.

    A walker restarts from μ when its episode ends, and otherwise with probability 1 − γ, so that
    in the long run its states follow d_{π,μ}. Also returns how many lanes are valid.
    With `in_turn`, its one lane is for a rule in Python, and counts its steps. Restarts that were
    `found` are mixed into μ.
    """
    key, meter = meter.split()
    index = jnp.arange(len(walkers.restarting))
    lanes = meter.affordable(jnp.minimum(lanes, len(index)), length)
    if isinstance(problem, Environment):
        afresh, shape = walkers.restarting[0], (length, len(index))
        steps, faults = hosted.walk(problem, policy, key, shape, lanes, afresh, meter.left)
        walkers = walkers._replace(restarting=walkers.restarting & (lanes == 0))
        taken, walkers = _paying(problem, _from_host(problem, steps), steps.metrics, walkers)
        return taken, lanes, walkers, meter.charged(lanes * length, faults)

    policy, end = for_sampling(problem, policy), problem.horizon or problem.time_limit
    act = policy.sampler()
    live = index < lanes if calls_host(policy) else None  # Elsewhere waste is cheaper.

    # Whatever does not depend on the state is done outside the loop, in a few wide kernels.
    seed, time = Noise.of(key, index).seed, i32(jnp.arange(length))
    noises = jax.vmap(lambda now: Noise.at(seed, now + jnp.zeros_like(index)))(time)
    restarts = jax.vmap(jax.vmap(problem.draw_restart))(noises)
    cuts = happens(noises.word(LENGTH), 1 - f32(problem.discount))

    def step(walkers: Walkers, drawn: tuple[Noise, State, jax.Array]) -> tuple[Walkers, Any]:
        noise, restart, cut = drawn
        begun = restart, walkers.time
        begun = begun if found is None else found.instead(noise, *begun)
        state, time = select(walkers.restarting, begun, (walkers.state, walkers.time))
        successor, taken = advance(problem, act, state, noise, time, live, in_turn)
        last = taken.ended | cut
        if time is not None and end is not None:
            # Where policies see the step, this is a true ending. Past a time limit, life goes on.
            ended = jnp.where(time + 1 == end, problem.season is not None, taken.ended)
            taken, last = taken._replace(ended=ended), last | (time + 1 == end)
        following = None if time is None else jnp.where(last, 0, time + 1)
        after = Walkers(successor, last, following, walkers.totals)
        return after, (state, successor, taken, last, time)

    walk = functools.partial(jax.lax.scan, step, walkers, (noises, restarts, cuts))
    moved, steps = as_one_kernel(walk) if needs_only_gathers(problem, policy) else walk()
    state, successor, (action, reward, ended, raised, metrics), last, clock = steps
    taken = Trajectories(
        state, action, reward, successor, ended, last, clock if problem.season else None
    )
    faults = i32(0) if raised is None else first_faults(jnp.where(index < lanes, raised, 0))
    taken, moved = _paying(problem, taken, metrics, moved)
    walkers = select(index < lanes, moved, walkers)
    return taken, lanes, walkers, meter.charged(lanes * length, faults)


def _paying(
    problem: MDP, taken: Trajectories, metrics: Any, walkers: Walkers
) -> tuple[Trajectories, Walkers]:
    if problem._prices is None or walkers.totals is None:
        return taken, walkers
    reward, totals = priced(problem, taken.reward, metrics, taken.last, walkers.totals)
    return taken._replace(reward=reward), walkers._replace(totals=totals)


def _from_host(problem: MDP, steps: Any) -> Trajectories:
    memories = (steps.memory, steps.next_memory) if problem.memory else (None, None)
    state, successor = map(Sight, (steps.inputs, steps.next_inputs), [steps.mask] * 2, memories)
    time = steps.time if problem.season else None
    return Trajectories(
        state, steps.action, steps.reward, successor, steps.terminated, steps.last, time
    )


def first_faults(raised: jax.Array) -> jax.Array:
    """Of `[time, lanes]` flags, each lane's earliest. Later ones may only follow from those."""
    return union(jnp.take_along_axis(raised, (raised != 0).argmax(0)[None], axis=0)[0])
