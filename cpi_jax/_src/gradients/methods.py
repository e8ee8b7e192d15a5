"""The policy gradient, the natural policy gradient and PPO."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError, check_choice
from cpi_jax._src.base.noise import hashed
from cpi_jax._src.base.pytree import Scalar, f32, i32, is_traced, static
from cpi_jax._src.gradients.actor_critic import ActorCritic
from cpi_jax._src.gradients.batches import Batch
from cpi_jax._src.gradients.training import adam, descend, optax
from cpi_jax._src.policies.networks import Lookup, Params, seen_in
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.scored import Actor
from cpi_jax._src.world.mdp import MDP

LARGEST_LOG_CHANGE = 4.0  # The KL divergence barely notices what happens to a rare action.
LARGEST_KL = 0.05
FISHER_STRIDE = 5  # A network's curvature is taken from every fifth step, at a fifth of the cost.


class PG(ActorCritic, kw_only=True):
    """The softmax policy gradient, with a learned baseline.

    Attributes:
        learning_rate: default: 0.1 on a table, else 0.003.
        optimiser: "adam", on advantages scaled to unit size, or "sgd", on the gradient of J_μ.
        entropy: adds this times the mean entropy under d_{π,μ} to the objective.
        log_barrier: adds this times the mean of ln π over actions and states. With exact
            gradients those are all states alike; otherwise, those that were visited.
    """

    name: ClassVar[str] = "pg"
    learning_rate: Scalar | None = None
    optimiser: str = static(default="adam")
    entropy: Scalar = 0.0
    log_barrier: Scalar = 0.0
    trace_decay: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("optimiser", self.optimiser, ["adam", "sgd"])
        self._check_number("learning_rate", 0, ends="()")
        self._check_number("entropy", 0)
        self._check_number("log_barrier", 0)

    def objective(self, actor: Actor, batch: Batch) -> jax.Array:
        """A surrogate whose gradient is that of J_μ and of the two extra terms."""
        heads = batch.heads(actor)
        extras = self.entropy * batch.entropy(actor, heads)
        if actor.space.count:
            shares = 1.0 if self.exact else batch.by_view(batch.shares())[:, None]
            counted = batch.views.mask * shares
            extras += self.log_barrier * (counted * heads).sum() / counted.sum()
        return (batch.weight * batch.advantage * batch.taken(actor, heads)).sum() + extras

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        super().preflight(problem, policy, budget)
        if not is_traced(self.log_barrier) and self.log_barrier:
            problem.space.require_list("log_barrier")

    def improve(
        self,
        problem: MDP,
        actor: Actor,
        moments: Any,
        batch: Batch,
        key: jax.Array,
        annealing: jax.Array,
    ) -> tuple[Params, Any]:
        plain = self.optimiser == "sgd"
        scale = 1 if plain else batch.weight.sum() * batch.spread()

        def loss(params: Params, _: jax.Array) -> jax.Array:
            return -self.objective(actor._replace(params=params), batch) / scale

        optimiser = optax().identity() if plain else adam()
        rate = _or_default(self.learning_rate, actor, 0.1, 0.003) * annealing
        return descend(optimiser, loss, actor.params, moments, jnp.zeros(1), rate)


class NPG(ActorCritic, kw_only=True):
    """The natural policy gradient. On a table, π ∝ π·exp(ηA/(1 − γ)).

    Attributes:
        learning_rate: η, for exact gradients only. Default: 0.1.
        step_kl: sampled steps are instead sized to change the policy by this KL divergence.
        damping: added to the Fisher matrix of a network, which is taken from a fifth of a batch.
        solver_steps: conjugate-gradient steps on that matrix.
    """

    name: ClassVar[str] = "npg"
    learning_rate: Scalar | None = None
    step_kl: Scalar = 0.01
    damping: Scalar = 0.01
    solver_steps: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("learning_rate", "step_kl", "damping"):
            self._check_number(name, 0, ends="()")
        self._check_count("solver_steps")
        if self.learning_rate is not None and not self.exact:
            raise InputError("Sampled npg sizes its steps by step_kl, not by a learning rate.")

    def first_moments(self, params: Params) -> None:
        return None

    def improve(
        self,
        problem: MDP,
        actor: Actor,
        moments: None,
        batch: Batch,
        key: jax.Array,
        annealing: jax.Array,
    ) -> tuple[Params, None]:
        def surrogate(params: Params) -> jax.Array:
            heads = batch.heads(actor._replace(params=params))
            return batch.mean(batch.advantage * batch.taken(actor, heads))

        gradient, part = jax.grad(surrogate)(actor.params), batch
        if batch.place is None and not isinstance(actor.network, Lookup):
            part = batch.rows(jnp.arange(0, len(batch.weight), FISHER_STRIDE))

        # F = E Σₐ π ∇ln π ∇ln πᵀ, applied through the Jacobian of the heads.
        every, forward = jax.linearize(
            lambda params: part.heads(actor._replace(params=params)), actor.params
        )
        backward = jax.linear_transpose(forward, actor.params)
        metric = part.by_view(part.shares())[:, None] * part.information(actor, every)

        def damped_fisher(vector: Params) -> Params:
            (product,) = backward(metric * forward(vector))
            return optax().tree.add_scale(product, self.damping, vector)

        if not isinstance(actor.network, Lookup):
            # A saturated softmax has a gradient whose square underflows, which would give 0/0.
            size = optax().tree.norm(gradient, jnp.inf) + 1e-30
            unit = optax().tree.scale(1 / size, gradient)
            direction, _ = jax.scipy.sparse.linalg.cg(
                damped_fisher, unit, maxiter=self.solver_steps
            )
            direction = optax().tree.scale(size, direction)
        elif self.exact:
            direction = batch.advantage.reshape(gradient.shape)
        else:
            # F is diagonal up to a constant in each state. One extra visit damps rare actions.
            visits = jnp.zeros_like(gradient).at[Lookup.place(seen_in(batch.views))].add(metric)
            direction = gradient / (visits + 1 / len(batch.weight))

        if self.exact:
            step = _or_default(self.learning_rate, actor, 0.1, 0.1) / (1 - f32(problem.discount))
        else:
            change = forward(direction)
            trusted = jnp.sqrt(2 * self.step_kl / ((metric * change**2).sum() + 1e-30))
            step = annealing * jnp.minimum(
                trusted, LARGEST_LOG_CHANGE / (abs(change).max() + 1e-30)
            )
        return optax().tree.add_scale(actor.params, step, direction), None


class PPO(ActorCritic, kw_only=True):
    """Proximal policy optimisation, with the clipped objective and normalised advantages.

    Where actions are quantities, a batch's step is cut to a KL divergence of about 0.05.

    Attributes:
        learning_rate: default: 0.01 on a table, else 0.001.
        clip: how far the probability ratio may move from 1.
        entropy: the weight of the entropy bonus.
        early_entropy: more of that weight, which fades out by four fifths of the budget.
        epochs, minibatches: the passes over each batch, and the parts that it is cut into.
    """

    name: ClassVar[str] = "ppo"
    learning_rate: Scalar | None = None
    clip: Scalar = 0.2
    entropy: Scalar = 0.01
    early_entropy: Scalar = 0.0
    epochs: int = 4
    minibatches: int = static(default=4)
    exact: bool = static(default=False, init=False)
    iterations: int | None = static(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("learning_rate", 0, ends="()")
        self._check_number("clip", 0, ends="()")
        self._check_number("entropy", 0)
        self._check_number("early_entropy", 0)
        self._check_count("epochs")
        self._check_count("minibatches", 1, self.lanes)

    def improve(
        self,
        problem: MDP,
        actor: Actor,
        moments: Any,
        batch: Batch,
        key: jax.Array,
        annealing: jax.Array,
    ) -> tuple[Params, Any]:
        batch = batch._replace(advantage=batch.advantage - batch.mean(batch.advantage))
        batch = batch._replace(advantage=batch.advantage / batch.spread())

        heads = batch.heads(actor)
        before = batch.taken(actor, heads)
        bonus = self.entropy + self.early_entropy * jnp.maximum((annealing - 0.2) / 0.8, 0) ** 2

        def loss(params: Params, rows: jax.Array) -> jax.Array:
            part = batch.rows(rows)
            every = part.heads(actor._replace(params=params))
            ratio = jnp.exp(part.taken(actor, every) - before[rows])
            clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
            gain = jnp.minimum(ratio * part.advantage, clipped * part.advantage)
            return -part.mean(gain) - bonus * part.entropy(actor, every)

        rate = _or_default(self.learning_rate, actor, 0.01, 0.001) * annealing

        width = len(batch.weight) // self.length

        def one_pass(epoch: jax.Array, learned: tuple[Params, Any]) -> tuple[Params, Any]:
            # Shuffling whole lanes is as random as shuffling steps, and far cheaper.
            lanes = jax.random.permutation(jax.random.fold_in(hashed(key), epoch), width)
            lanes = lanes[: width // self.minibatches * self.minibatches]
            rows = lanes[:, None] + width * jnp.arange(self.length)
            return descend(adam(), loss, *learned, rows.reshape(self.minibatches, -1), rate)

        learned = actor.params, moments
        params, moments = jax.lax.fori_loop(i32(0), i32(self.epochs), one_pass, learned)
        return _shortened(
            actor, heads, params, batch
        ) if actor.space.quantities else params, moments


def _shortened(actor: Actor, before: jax.Array, params: Params, batch: Batch) -> Params:
    """Clipping does not hold back a narrow Gaussian, whose mean can leap by many spreads."""
    change = batch.heads(actor._replace(params=params)) - before
    squares = (batch.information(actor, before) * change**2).sum(1)
    share = jnp.minimum(1, jnp.sqrt(2 * LARGEST_KL / batch.mean(squares)))
    return optax().incremental_update(params, actor.params, share)


def _or_default(rate: Scalar | None, actor: Actor, on_table: float, otherwise: float) -> Scalar:
    if rate is not None:
        return rate
    return on_table if isinstance(actor.network, Lookup) else otherwise
