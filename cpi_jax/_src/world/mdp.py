"""What the samplers need from a problem, be it a simulator or a table."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError, check_choice, check_count, check_number
from cpi_jax._src.base.noise import LENGTH, MAX_TIME, START_SHARE, Noise, happens, uniform
from cpi_jax._src.base.pytree import Pytree, Scalar, f32, i32, is_traced, select, static, take
from cpi_jax._src.world.actions import Box
from cpi_jax._src.world.criterion import DEFAULT_WINDOW, Criterion
from cpi_jax._src.world.layout import Field, Layout

State = Any

START_SHARES = {"mixed": 0.25, "uniform": 0.0, "start": 1.0}
MAX_SAMPLED_DISCOUNT = 0.99999
LEAST_REWARD = 1e-25  # Weighted by a discount, smaller ones would be flushed to 0.
ROUNDING = 2.0**-22  # For each step: four roundings of a float32.
NO_ACTION = 2**30  # What a broken policy draws. Every problem reports it as a fault.
AVERAGE_OR_HORIZON = (
    "An average has no horizon: it is taken over `window` steps, after `warm_up` steps. "
    "Give an average or a horizon, not both."
)


class Original(Pytree):
    """An environment's observation with all of its bits, for a rule that runs on the host."""

    words: jax.Array
    layout: Layout = static()


class View(NamedTuple):
    """What a policy sees of a state.

    `position` is the state itself on a table, and `time` the step under a horizon; else None.
    With continuous actions `mask` is empty. Where `live` is False, no answer is needed.
    """

    observation: Any
    mask: jax.Array
    position: jax.Array | None = None
    time: jax.Array | None = None
    original: Original | None = None
    live: jax.Array | None = None


class Step(NamedTuple):
    """`faults` has each lane's `Fault` flags, or is None if steps need no check.

    A lane that is `truncated` cannot go on, although its episode has not ended.
    """

    action: jax.Array
    reward: jax.Array
    ended: jax.Array
    faults: jax.Array | None
    truncated: jax.Array | None = None


class MDP(Pytree, abc.ABC, kw_only=True):
    """A decision process that can be restarted, and what to maximise. Methods act on one state.

    Attributes:
        discount: γ. It is 1 for an average.
        start_share: β. Training restarts from μ = (1 − β)·restart + β·start.
        costs: the user counts in costs. Rewards are their negatives, and reports turn those back.
        horizon: episodes are cut after this many steps, and policies may depend on the step.
        average: the mean per step counts, over `window` steps that follow `warm_up` steps.
        floored: bounds ignore the range of rewards, even if there is one.
    """

    on_host: ClassVar[bool] = False  # Its steps are slow, and its states cannot be copied.
    discount: Scalar
    start_share: Scalar = 0.0
    costs: bool = static(default=False)
    horizon: int | None = static(default=None)
    average: bool = static(default=False)
    warm_up: int | None = static(default=None)
    window: int | None = static(default=None)
    floored: bool = static(default=False)

    if TYPE_CHECKING:

        @property
        def num_actions(self) -> int: ...

    @property
    def box(self) -> Box | None:
        """Where actions lie, if they are continuous."""
        return None

    @property
    def has_masks(self) -> bool:
        return False

    @property
    def layout(self) -> Layout:
        leaves = jax.tree.leaves_with_path(self.example_view().observation)
        fields = (Field(path_of(keys), leaf.shape, str(leaf.dtype)) for keys, leaf in leaves)
        return Layout(tuple(fields), self.has_masks)

    @property
    def remarks(self) -> tuple[str, ...]:
        """What every report on it must warn of."""
        return ()

    @property
    def bounded(self) -> bool:
        """Whether bounds rest on a range of rewards."""
        return not self.floored

    @property
    def longest_episode(self) -> int:
        return MAX_TIME

    @property
    def can_try_each_action(self) -> bool:
        return not (self.on_host or self.box)

    @property
    def criterion(self) -> Criterion:
        if self.warm_up is None or self.window is None:
            return Criterion(self.discount, self.horizon)
        return Criterion(self.discount, self.warm_up + self.window, self.warm_up)

    @property
    def is_as_in_the_paper(self) -> bool:
        """Discounted for ever, and bounded. Only then is there a bound on the first-order gain."""
        return self.criterion.end is None and self.bounded

    def with_discount(self, discount: Scalar) -> Self:
        """The same problem at another discount, which takes the place of an average."""
        if discount is None:
            raise InputError("discount must be a number in [0, 1], not None.")
        changed = self._restated(discount=discount, average=False, warm_up=None, window=None)
        changed._check_number("discount", 0, 1)
        return changed

    def with_horizon(self, horizon: int | None) -> Self:
        """The same problem at the same discount, cut after `horizon` steps, or never for None."""
        if horizon is None:
            return self._restated(horizon=None)
        if self.average:
            raise InputError(AVERAGE_OR_HORIZON)
        return self._restated(horizon=_steps("horizon", horizon, 1, MAX_TIME))

    def with_average(self, *, warm_up: int | None = None, window: int | None = None) -> Self:
        """The same problem, judged by its mean per step over `window` steps after `warm_up`.

        Each defaults to the problem's own, or else to the other, or else to 250.
        """
        if self.horizon is not None:
            raise InputError(AVERAGE_OR_HORIZON)
        warm_up = self.warm_up if warm_up is None else _steps("warm_up", warm_up, 0, MAX_TIME // 32)
        window = self.window if window is None else _steps("window", window, 1, MAX_TIME // 32)
        window = window or warm_up or DEFAULT_WINDOW
        warm_up = window if warm_up is None else warm_up
        return self._restated(discount=1.0, average=True, warm_up=warm_up, window=window)

    def with_floored_evidence(self) -> Self:
        """The same problem, with the bounds that it would have without a range."""
        return self._replace(floored=True)

    def for_learning(self) -> Self:
        """An average, as a discounted problem whose episodes matter for as long as its window."""
        if not self.average:
            return self
        return self.with_discount(min(1 - 1 / self.criterion.end, MAX_SAMPLED_DISCOUNT))

    def _restated(self, **criterion: Any) -> Self:
        return self._replace(**criterion)

    def with_restart(self, restart: str | Scalar) -> Self:
        """The same problem with `"mixed"`, `"uniform"` or `"start"` restarts, or a share β."""
        if isinstance(restart, str):
            restart = START_SHARES[check_choice("restart", restart, START_SHARES)]
        elif not is_traced(restart):
            restart = check_number("The share of start states", restart, 0, 1)
        return self._replace(start_share=restart)

    def frozen(self) -> Self:
        """The same problem, with the user's functions fixed as they are now."""
        return self

    def sealed(self) -> Self:
        """The same problem, for a user's learner, which cannot step it without a meter."""
        return self

    def draw_restart(self, noise: Noise) -> State:
        """A state from μ."""
        from_start = happens(noise.word(START_SHARE), self.start_share)
        return select(from_start, self.draw_start(noise), self.draw_wide(noise))

    @abc.abstractmethod
    def draw_start(self, noise: Noise) -> State:
        """A state from D."""

    @abc.abstractmethod
    def draw_wide(self, noise: Noise) -> State:
        """A state from the problem's own restart distribution, with no share of D."""

    @abc.abstractmethod
    def transition(
        self, noise: Noise, state: State, action: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        """The next state, the float32 reward and whether the episode ended."""

    @abc.abstractmethod
    def view(self, state: State) -> View: ...

    @abc.abstractmethod
    def faults(
        self, state: State, view: View, action: jax.Array, reward: jax.Array
    ) -> jax.Array | None:
        """The `Fault` flags that a step raises, or None if steps need no check."""

    @abc.abstractmethod
    def return_limits(self) -> tuple[jax.Array, jax.Array]:
        """The range of the return from any state and action. It is infinite if none is known."""

    @abc.abstractmethod
    def reward_limits(self) -> tuple[Any, Any]:
        """The range of one step's reward, with the 0 that follows if an episode can end."""

    @abc.abstractmethod
    def reward_size(self) -> Any:
        """The largest absolute reward, or 0 if that is not known."""

    @abc.abstractmethod
    def restarts_at_start(self) -> jax.Array:
        """Whether μ is known to be D."""

    def sampling_error(self, steps: jax.Array) -> jax.Array:
        """How far a sampled episode can stray from the true process, as a share of the range.

        It covers float32 and the resolution of the samplers, for a discounted number of steps.
        """
        return ROUNDING * steps

    def slack(self, steps: jax.Array) -> jax.Array:
        """`sampling_error` in units of the return."""
        return self.sampling_error(steps) * magnitude(*map(f32, self.return_limits()))

    def return_bounds(self) -> tuple[jax.Array, jax.Array]:
        """`return_limits` in float32, widened so that clipping a sample never removes its slack."""
        low, high = map(f32, self.return_limits())
        error = self.sampling_error(f32(self.criterion.steps))
        room = 2 * error * magnitude(low, high)
        return low - room, high + room

    def value_bounds(self) -> tuple[jax.Array, jax.Array]:
        """On the return from any step on. Near a horizon, that is near 0."""
        low, high = self.return_bounds()
        return (low, high) if self.horizon is None else (jnp.minimum(low, 0), jnp.maximum(high, 0))

    def return_width(self) -> jax.Array:
        low, high = self.return_bounds()
        return high - low

    def restart_states(self, key: jax.Array, count: int) -> State:
        """A batch of states from μ. It costs no simulator step."""
        return jax.vmap(self.draw_restart)(Noise.of(key, jnp.arange(count)))

    def restart_times(self, key: jax.Array, count: int) -> jax.Array | None:
        """Under a horizon, a step for each of `restart_states`, drawn uniformly."""
        if self.horizon is None:
            return None
        share = uniform(Noise.of(key, jnp.arange(count)).word(LENGTH))
        return jnp.minimum(i32(share * self.horizon), self.horizon - 1)

    def restart_views(self, key: jax.Array, count: int) -> View:
        return self.views(self.restart_states(key, count), self.restart_times(key, count))

    def views(self, states: State, time: jax.Array | None = None) -> View:
        return jax.vmap(self.view)(states)._replace(time=time)

    def distinct_views(
        self, states: State, time: jax.Array | None = None
    ) -> tuple[View, jax.Array | None]:
        """Views for a batch of states, and each state's place among them; None if in order."""
        return self.views(states, time), None

    def example_state(self) -> State:
        """The shapes and dtypes of one state."""
        return jax.eval_shape(lambda: take(self.restart_states(jax.random.key(0), 1), 0))

    def example_view(self) -> View:
        """The shapes and dtypes of one view."""
        view = jax.eval_shape(lambda state: self.view(state), self.example_state())
        step = jax.ShapeDtypeStruct((), jnp.int32)
        return view if self.horizon is None else view._replace(time=step)

    def require_samplable(self) -> None:
        """Refuse rewards that float32 would lose, and rollouts that could not be cut."""
        if 0 < (size := self.reward_size()) < LEAST_REWARD:
            raise InputError(
                f"Rewards of size {size:.2g} would be lost in float32 sampling, which needs at "
                f"least {LEAST_REWARD:g}. Give them in other units."
            )
        if self.criterion.end is not None or is_traced(self.discount):
            return
        if float(self.discount) > MAX_SAMPLED_DISCOUNT + 1e-7:
            raise InputError(
                f"Sampling needs a discount of at most {MAX_SAMPLED_DISCOUNT}, not "
                f"{self.discount}, or a horizon. If episodes end by themselves, give a horizon "
                "that few of them reach. A table can also be solved at discount 1 by the exact "
                "method."
            )

    def require_discounting(self, user: str) -> None:
        """Refuse any criterion but the paper's: a discounted sum with no end."""
        if self.criterion.end is not None:
            kind = "an average" if self.average else "a horizon"
            raise InputError(f"{user} is for discounted problems, and does not apply to {kind}.")

    def require_each_action(self, user: str) -> None:
        """Refuse a problem where rollouts cannot branch on every action from one state."""
        if not self.can_try_each_action:
            why = (
                "an environment's states cannot be copied"
                if self.on_host
                else "these are continuous"
            )
            raise InputError(
                f"{user} must list the actions and try each from one state, but {why}. The default "
                "`cpi`, and `ppo`, `npg` and `pg`, do not."
            )

    def require_range(self, user: str) -> None:
        """Refuse floored evidence too."""
        self.require_discounting(user)
        if not self.bounded:
            raise InputError(
                f"{user} needs a reward_range, and does not apply to floored evidence."
            )


def path_of(keys: tuple[Any, ...]) -> tuple[str | int, ...]:
    """JAX's path to a leaf, as plain keys."""
    found = (getattr(key, "key", getattr(key, "name", getattr(key, "idx", None))) for key in keys)
    return tuple(key if isinstance(key, int) else str(key) for key in found)


def magnitude(low: jax.Array, high: jax.Array) -> jax.Array:
    """The width of a range that is stretched to hold 0."""
    return xp.maximum(high, 0) - xp.minimum(low, 0)


def _steps(name: str, steps: Any, low: int, high: int) -> int:
    if is_traced(steps):
        raise InputError(f"{name} is a size, so it cannot be traced. Make it a static argument.")
    return check_count(name, steps, low, high)
