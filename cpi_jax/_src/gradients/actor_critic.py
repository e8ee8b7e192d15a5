"""The loop that `pg`, `npg` and `ppo` share. They differ only in what they do with a batch."""

import abc
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import Scalar, f32, flatten, i32, static
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.trajectories import Restarts, Trajectories, Walkers, sample_trajectories
from cpi_jax._src.gradients.archive import explored
from cpi_jax._src.gradients.batches import Batch, exact_batch, sampled_batch
from cpi_jax._src.gradients.cloning import cloned, typical_views
from cpi_jax._src.gradients.training import CRITIC_BATCHES, Critic, adam
from cpi_jax._src.interfaces.algorithm import Algorithm, Info, Stop, stop_reason
from cpi_jax._src.policies.coerce import is_plain_table
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.policies.items import network_for
from cpi_jax._src.policies.networks import FunctionClass, Lookup, Params, seen_in
from cpi_jax._src.policies.policy import Policy, checked_rows
from cpi_jax._src.policies.scored import Actor
from cpi_jax._src.policies.table import TablePolicy, tabulate
from cpi_jax._src.world.mdp import MDP, View
from cpi_jax._src.world.table import TabularMDP, require_table

EXACT_ITERATIONS = 2000
LEAST_PROBABILITY = 1e-3  # What a softmax over a table gives an action that the first policy lacks.
UNIFORM_VARIANCE = 1 / 3
FEWEST_BATCHES = 128
RESCALING = 0.1
WARM_UP_BATCHES, WARM_UP_SHARE = 16, 0.05  # For the critic alone; at most that share of a budget.


class Sampling(NamedTuple):
    """What sampled gradients need beside the actor."""

    critic: Critic
    moments: Any
    walkers: Walkers
    restarts: Restarts | None


class GradientState(NamedTuple):
    policy: Policy
    meter: Meter
    stop: jax.Array
    actor: Actor
    moments: Any
    learner: Sampling | None
    iterations: jax.Array
    estimated_return: jax.Array
    warm_up: jax.Array  # The iterations in which only the critic learns.


class ActorCritic(Algorithm, abc.ABC, kw_only=True):
    """Gradient ascent on J_μ over softmax or Gaussian policies. Nothing is certified.

    An entry of the history covers an equal share of the budget, and so many gradient steps.
    Sampled runs learn a critic, and anneal their step linearly to 0 over the budget.

    A table of logits starts from any policy, giving 0.001 to an action that it lacks. A network
    starts from an earlier softmax result as it is, and from any other policy by behaviour cloning.
    Its inputs are scaled to the states that the first policy visits and to μ, which takes at most
    1% of the budget. After cloning, its critic learns alone for at most 5% more. Returns and
    advantages are scaled as it goes.

    Attributes:
        network: default: one logit for each state and action on a table, else `MLP()`, with
            a shared network for the rows if the observation has one for each action.
        trace_decay: λ of the advantage estimate. At 1 the critic is only a baseline.
        critic_rate: the critic's learning rate. Default: 0.03 on a table, else 0.003.
        exploration: the share of random actions that a clone of the first policy starts with.
            For quantities, their variance, in units of the rule's own size.
        lanes, length: a batch is `length` steps of each of `lanes` walkers, or of fewer if
            the budget would not pay for 128 batches.
        archive: where rewards are rare, first explore from an archive of visited states, for at
            most a tenth of the budget, and then restart in it too. The default `CPI` does so.
        exact: use a table's exact advantages and occupancy, for `iterations` steps (default 2,000).
    """

    network: FunctionClass | None = None
    trace_decay: Scalar = 0.95
    critic_rate: Scalar | None = None
    exploration: Scalar = 0.1
    lanes: int = static(default=64)
    length: int = static(default=64)
    archive: bool = static(default=False)
    exact: bool = static(default=False)
    iterations: int | None = None
    max_updates: int = static(default=100)
    _width: int | None = static(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.network, FunctionClass | None):
            raise InputError(f"network must be an MLP, Linear or Network, not {self.network!r}.")
        self._check_number("trace_decay", 0, 1)
        self._check_number("critic_rate", 0, ends="()")
        self._check_number("exploration", 0, 1, "(]")
        self._check_count("lanes", CRITIC_BATCHES, 2**16)
        self._check_count("length", 1, 2**14)
        self._check_count("iterations")
        if not isinstance(self.archive, bool):
            raise InputError(f"archive must be True or False, not {self.archive!r}.")
        if self.archive and self.exact:
            raise InputError("An archive is for sampled gradients. Exact ones see every state.")
        if self.iterations is not None and not self.exact:
            raise InputError(
                "iterations is for exact gradients. A sampled run ends with its budget."
            )

    @abc.abstractmethod
    def improve(
        self,
        problem: MDP,
        actor: Actor,
        moments: Any,
        batch: Batch,
        key: jax.Array,
        annealing: jax.Array,
    ) -> tuple[Params, Any]:
        """The actor's next parameters, and the optimiser's state."""

    def first_moments(self, params: Params) -> Any:
        return adam().init(params)

    def default_budget(self, problem: MDP) -> int:
        if problem.on_host:
            return super().default_budget(problem)
        return 10**8 if is_plain_table(problem) else 10**7

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        if self.exact:
            problem.require_discounting("The exact mode")
        if self.archive and problem.on_host:
            raise InputError("An archive holds states, and an environment's cannot be copied.")

    def _sized_for(self, steps: int) -> Self:
        """Lanes that a small budget leaves idle would cost as much time as the others."""
        used = max(
            steps / (FEWEST_BATCHES * self.length), CRITIC_BATCHES, getattr(self, "minibatches", 1)
        )
        width = 2 ** math.ceil(math.log2(used))
        return self._replace(_width=width if width < self.lanes else None)

    def _looks_up(self, problem: MDP) -> bool:
        return self.network is None and is_plain_table(problem)

    def _continues(self, problem: MDP, policy: Policy) -> bool:
        fits = isinstance(policy, Actor) and (policy.horizon, policy.memory) == (
            problem.season,
            problem.memory,
        )
        return fits and self.network is None

    def first_state(self, problem: MDP, policy: Policy, meter: Meter) -> GradientState:
        problem, profiles, restarts = problem.for_learning(), None, None
        if self.archive and not problem._dense:
            restarts, meter = explored(problem, meter)
        if self.exact:
            views = require_table(problem, "The exact mode").every_view()
        elif self._looks_up(problem):
            views = problem.restart_views(meter.key, 1)  # A table of logits needs no scaling.
        else:
            views, profiles, meter = typical_views(problem, policy, meter, restarts)
        actor, meter = self._first_actor(problem, policy, views, profiles, meter)
        learner, warm_up = None, i32(0)
        if not self.exact:
            key, meter = meter.split()
            critic = Critic.beside(actor.network, key, seen_in(views))
            walkers = Walkers.of(problem, self._width or self.lanes)
            learner = Sampling(critic, adam().init(critic.params), walkers, restarts)
            if not isinstance(policy, UniformPolicy) and not isinstance(actor.network, Lookup):
                affordable = WARM_UP_SHARE * meter.left / (self._lanes(meter) * self.length)
                warm_up = i32(jnp.minimum(affordable, WARM_UP_BATCHES))
        return GradientState(
            policy=_acting(problem, actor),
            meter=meter,
            stop=i32(Stop.RUNNING),
            actor=actor,
            moments=self.first_moments(actor.params),
            learner=learner,
            iterations=i32(0),
            estimated_return=f32(jnp.nan),
            warm_up=warm_up,
        )

    def step(self, problem: MDP, state: GradientState) -> tuple[GradientState, Info]:
        # For an average, a return per restart is about its mean per step over 1 − γ.
        unit = 1 - problem.for_learning().discount if problem.average else 1
        problem = problem.frozen().for_learning()
        total = i32(EXACT_ITERATIONS if self.iterations is None else self.iterations)
        if not self.exact:
            batches = jnp.ceil(
                state.meter.limit.rounded() / (self._lanes(state.meter) * self.length)
            )
            total = i32(jnp.minimum(batches, 2.0**30))
        each, longer = jnp.divmod(total, self.max_updates)
        until = state.iterations + jnp.maximum(each + (state.iterations < longer * (each + 1)), 1)

        def able(now: GradientState) -> jax.Array:
            if self.exact:
                return now.iterations < total
            return now.meter.affordable(1, self.length) > 0

        def going(carry: tuple[GradientState, Any]) -> jax.Array:
            return (state.stop == Stop.RUNNING) & able(carry[0]) & (carry[0].iterations < until)

        def iterate(carry: tuple[GradientState, Any]) -> tuple[GradientState, Any]:
            now = carry[0]
            annealing = f32(1) if self.exact else now.meter.left / now.meter.limit.rounded()
            batch, now = self.next_batch(problem, now, annealing)
            key, meter = now.meter.split()
            annealing *= now.iterations >= now.warm_up
            params, moments = self.improve(problem, now.actor, now.moments, batch, key, annealing)
            actor = now.actor._replace(params=params)
            after = now._replace(
                policy=_acting(problem, actor),
                meter=meter,
                actor=actor,
                moments=moments,
                iterations=now.iterations + 1,
            )
            moved = functools.partial(batch.movement, now.actor, actor)
            return after, jax.lax.cond(going((after, None)), lambda: carry[1], moved)

        after, (entropy, kl) = jax.lax.while_loop(going, iterate, (state, (f32(jnp.nan),) * 2))
        stop = stop_reason(
            state.stop, after.meter, {Stop.ITERATIONS if self.exact else Stop.BUDGET: ~able(after)}
        )
        updated = after.iterations > state.iterations
        info = Info(updated, estimated_return=unit * after.estimated_return, entropy=entropy, kl=kl)
        return after._replace(stop=stop), info

    def next_batch(
        self, problem: MDP, state: GradientState, annealing: Scalar = 1.0
    ) -> tuple[Batch, GradientState]:
        """A batch from the present actor. Sampling one also trains the critic."""
        if state.learner is None:
            batch, value = exact_batch(require_table(problem, "The exact mode"), state.actor)
            return batch, state._replace(estimated_return=value)
        critic, moments, walkers, restarts = state.learner
        size = self._lanes(state.meter), self.length
        taken, lanes, walkers, meter = sample_trajectories(
            problem, state.policy, walkers, state.meter, *size, found=restarts
        )
        targets = critic.targets(problem, taken, self.trace_decay)
        critic = critic.rescaled(targets, lanes, jnp.maximum(RESCALING, 1 / (state.iterations + 1)))
        usual = 0.03 if isinstance(critic.network, Lookup) else 0.003
        rate = (usual if self.critic_rate is None else self.critic_rate) * jnp.sqrt(annealing)
        valid = jnp.broadcast_to(jnp.arange(targets.shape[1]) < lanes, targets.shape)
        data = flatten((taken.state, taken.time, targets, valid))
        critic, moments, values = critic.trained(problem, moments, data, rate)
        batch = sampled_batch(problem, taken, valid, targets - values.reshape(targets.shape))
        learner = Sampling(critic, moments, walkers, restarts)
        value = self._estimated_return(problem, state, taken, valid)
        return batch, state._replace(meter=meter, learner=learner, estimated_return=value)

    def _lanes(self, meter: Meter) -> jax.Array:
        return i32(
            jnp.clip(
                meter.limit.rounded() / (FEWEST_BATCHES * self.length), 1, self._width or self.lanes
            )
        )

    def _estimated_return(
        self, problem: MDP, state: GradientState, taken: Trajectories, valid: jax.Array
    ) -> jax.Array:
        """Reward per restart, smoothed. Restarting at the rate 1 − γ does the discounting."""
        # The mean number of restarts by chance: a batch may well have none.
        restarts = jnp.where(taken.terminated, 1, 1 - f32(problem.discount)).sum(where=valid)
        recent = taken.reward.sum(where=valid) / jnp.where(restarts > 0, restarts, jnp.nan)
        smoothed = state.estimated_return + 0.2 * (recent - state.estimated_return)
        known = jnp.fmax(recent, state.estimated_return)  # If one of them is NaN, the other.
        return f32(jnp.where(jnp.isnan(smoothed), known, smoothed))

    def _first_actor(
        self, problem: MDP, policy: Policy, views: View, profiles: Any, meter: Meter
    ) -> tuple[Actor, Meter]:
        space, sizes = problem.space, {"horizon": problem.season, "memory": problem.memory}
        if isinstance(policy, TablePolicy) and self._looks_up(problem):
            rows = f32(policy.table)
            logits = jnp.log(jnp.where(rows > 0, rows, LEAST_PROBABILITY))
            return Actor(Lookup(rows.shape[:-1]), logits, space, horizon=problem.season), meter
        if isinstance(policy, Actor) and self._continues(problem, policy):
            return policy._replace(greedy=None), meter
        network, (key, meter) = self.network or network_for(problem), meter.split()
        uniform = isinstance(policy, UniformPolicy)
        variance = UNIFORM_VARIANCE if uniform else self.exploration
        actor = Actor.of(network, key, views, space, variance, **sizes).frozen(
            problem.example_view()
        )
        if uniform:
            return actor, meter
        profiles = checked_rows(policy, views) if profiles is None else profiles
        return cloned(actor, views, profiles, self.exploration, meter)


def _acting(problem: MDP, actor: Actor) -> Policy:
    if isinstance(problem, TabularMDP) and is_plain_table(problem):
        return TablePolicy(tabulate(problem, actor))
    return actor
