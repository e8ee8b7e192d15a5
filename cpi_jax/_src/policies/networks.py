"""Function classes that score actions, and the policies that act on their scores."""

import abc
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.base.freeze import freeze
from cpi_jax._src.base.noise import hashed
from cpi_jax._src.base.pytree import Pytree, f32, i32, static, take
from cpi_jax._src.policies.policy import Policy, Sampler, likeliest, time_in
from cpi_jax._src.world.checks import describe
from cpi_jax._src.world.mdp import View

Params = Any


class Timed(NamedTuple):
    """What a network sees under a horizon, in place of the observation."""

    observation: Any
    step: jax.Array


def seen_in(view: View) -> Any:
    return view.observation if view.time is None else Timed(view.observation, view.time)


class FunctionClass(Pytree, abc.ABC):
    @abc.abstractmethod
    def initial_params(self, key: jax.Array, observations: Any, outputs: int) -> Params:
        """Parameters for `outputs` scores, given a batch of typical observations."""

    @abc.abstractmethod
    def scores(self, params: Params, observation: Any) -> jax.Array: ...

    def frozen(self, params: Params, observation: Any) -> "FunctionClass":
        """With any code of the user's fixed as it is now."""
        return self


class MLP(FunctionClass):
    """A ReLU network on standardised inputs. The scaling is fixed at the start and is saved.

    Attributes:
        hidden: the widths of the hidden layers.
        features: `observation -> array`, the network's input. Default: the flat observation.
            Under a horizon, the step is one more input.
    """

    hidden: tuple[int, ...] = static(default=(64, 64))
    features: Callable[[Any], Any] | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list):
            raise InputError(f"hidden must be widths such as (64, 64), not {self.hidden!r}.")
        vars(self)["hidden"] = tuple(check_count("A layer's width", n) for n in self.hidden)

    def initial_params(self, key: jax.Array, observations: Any, outputs: int) -> Params:
        inputs = jax.vmap(self._inputs)(observations)
        shift, spread = inputs.mean(0), inputs.std(0)
        widths = [inputs.shape[1], *self.hidden, outputs]
        shapes = list(itertools.pairwise(widths))
        # One draw for all layers: each use of the generator adds to the compile time.
        sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in shapes]
        noise = jax.random.uniform(hashed(key), (sum(sizes),), jnp.float32, -1, 1)
        pieces = jnp.split(noise, list(itertools.accumulate(sizes[:-1])))
        layers = []
        for depth, ((fan_in, fan_out), piece) in enumerate(zip(shapes, pieces, strict=True)):
            gain = 0.01 if depth == len(self.hidden) else 1.0
            block = gain * piece.reshape(fan_in + 1, fan_out) / fan_in**0.5
            layers.append({"weights": 6**0.5 * block[:-1], "bias": block[-1]})
        varies = spread > 1e-6 * abs(shift)
        return {"shift": shift, "scale": jnp.where(varies, 1 / spread, 1), "layers": layers}

    def scores(self, params: Params, observation: Any) -> jax.Array:
        shift, scale = jax.lax.stop_gradient((params["shift"], params["scale"]))
        values = self._inputs(observation)
        if values.shape != shift.shape:
            raise InputError(
                f"This network takes {len(shift)} inputs, but got {len(values)}. For a batch of "
                "observations, use jax.vmap."
            )
        values = (values - shift) * scale
        for depth, layer in enumerate(params["layers"]):
            values = jax.nn.relu(values) if depth else values
            # In TF32 the policy that is tested could differ from the one that is used.
            values = jnp.dot(values, layer["weights"], precision="highest") + layer["bias"]
        return values

    def frozen(self, params: Params, observation: Any) -> FunctionClass:
        observation = observation.observation if isinstance(observation, Timed) else observation
        features = self.features and freeze("features", self.features, observation)
        return self._replace(features=features)

    def _inputs(self, observation: Any) -> jax.Array:
        if isinstance(observation, Timed):
            return jnp.append(self._inputs(observation.observation), f32(observation.step))
        leaves = jax.tree.leaves(self.features(observation) if self.features else observation)
        return jnp.concatenate([f32(leaf).ravel() for leaf in leaves])


class Linear(MLP):
    """Scores that are linear in `features(observation)`, or in the flat observation."""

    def __init__(self, *, features: Callable[[Any], Any] | None = None) -> None:
        vars(self).update(hidden=(), features=features)


class Lookup(FunctionClass):
    """One score for each state and action of a table, and under a horizon for each step."""

    rows: tuple[int, ...] = static()

    def initial_params(self, key: jax.Array, observations: Any, outputs: int) -> Params:
        return jnp.zeros((*self.rows, outputs), jnp.float32)

    def scores(self, params: Params, observation: Any) -> jax.Array:
        return params[self.place(observation)]

    @staticmethod
    def place(observation: Any) -> Any:
        return observation[::-1] if isinstance(observation, Timed) else observation


class Network(FunctionClass):
    """Any network, as a pair of functions of one observation, such as a Flax module's.

    Attributes:
        init: `(key, observation) -> params`, a pytree of float arrays.
        apply: `(params, observation) -> scores`, one per action.

    Under a horizon, both get the pair (observation, step) in place of the observation.
    """

    init: Callable[[jax.Array, Any], Params] = static()
    apply: Callable[[Params, Any], jax.Array] = static()

    def initial_params(self, key: jax.Array, observations: Any, outputs: int) -> Params:
        observation = take(observations, 0)
        params = self.init(key, observation)
        scores = jax.eval_shape(self.apply, params, observation)
        if getattr(scores, "shape", None) != (outputs,):
            raise InputError(f"`apply` must return {outputs} scores, not {describe(scores)}.")
        return params

    def scores(self, params: Params, observation: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return f32(self.apply(params, observation))

    def frozen(self, params: Params, observation: Any) -> FunctionClass:
        return self._replace(apply=freeze("apply", self.apply, params, observation))


class Scored(Policy, abc.ABC):
    """A policy that acts on a network's scores. With a `horizon`, that sees the step too."""

    network: FunctionClass
    params: Params
    num_actions: int = static()
    horizon: int | None = static(default=None, kw_only=True)

    @property
    def action_count(self) -> int:
        return self.num_actions

    @property
    def own_horizon(self) -> int | None:
        return self.horizon

    @property
    def is_batch(self) -> bool:
        return isinstance(self.network, MLP) and jnp.ndim(self._weights["shift"]) > 1

    def frozen(self, view: View) -> Self:
        return self._replace(network=self.network.frozen(self._weights, self._seen(view)))

    @property
    def _weights(self) -> Params:
        """The network's part of the parameters."""
        return self.params

    def _scores(self, view: View) -> jax.Array:
        return self.network.scores(self._weights, self._seen(view))

    def _seen(self, view: View) -> Any:
        return view.observation if self.horizon is None else Timed(view.observation, time_in(view))


class Actor(Scored, abc.ABC):
    """A policy that gradients can train. They work with its `heads` in a batch of views.

    With `greedy` true it takes its likeliest action. That is traced, so a mixture can stack both
    kinds.
    """

    sharpens: ClassVar[bool] = True
    greedy: jax.Array | None = None

    def sharpened(self, greedy: jax.Array) -> Self:
        return self._replace(greedy=greedy)

    @abc.abstractmethod
    def heads(self, view: View) -> jax.Array:
        """The parameters of its distribution in one view."""

    @abc.abstractmethod
    def log_likelihoods(self, heads: jax.Array, actions: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def entropies(self, heads: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def information(self, heads: jax.Array, masks: jax.Array) -> jax.Array:
        """The diagonal of the Fisher matrix in terms of the heads."""


class Softmax(Actor):
    """Takes each allowed action with a probability in proportion to exp(score)."""

    def heads(self, view: View) -> jax.Array:
        """ln π, and 0 where not allowed."""
        return jnp.where(view.mask, self.log_probabilities(view), 0)

    def log_likelihoods(self, heads: jax.Array, actions: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(self.num_actions) == actions[:, None], heads, 0).sum(1)

    def entropies(self, heads: jax.Array) -> jax.Array:
        return -(jnp.exp(heads) * heads).sum(1)

    def information(self, heads: jax.Array, masks: jax.Array) -> jax.Array:
        return jnp.where(masks, jnp.exp(heads), 0)

    def distribution(self, view: View) -> jax.Array:
        probabilities = jnp.exp(self.log_probabilities(view))
        if self.greedy is None:
            return probabilities
        return jnp.where(self.greedy, likeliest(probabilities), probabilities)

    def log_probabilities(self, view: View) -> jax.Array:
        scores = jnp.where(view.mask, self._scores(view), -jnp.inf)
        scores -= jax.lax.stop_gradient(scores).max()
        return scores - jnp.log(jnp.exp(scores).sum())


class Greedy(Scored):
    """Takes the allowed action with the highest score."""

    def distribution(self, view: View) -> jax.Array:
        return f32(jnp.arange(self.num_actions) == self._best(view))

    def sampler(self) -> Sampler:
        return lambda noise, view: jax.vmap(self._best)(view)

    def _best(self, view: View) -> jax.Array:
        # Even a network that has diverged must give an allowed action, for the test to reject.
        scores = jnp.nan_to_num(self._scores(view))
        return i32(jnp.argmax(jnp.where(view.mask, scores, -jnp.inf)))
