"""What the samplers need from a problem, be it a simulator or a table."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError, check_choice, check_count, check_number
from cpi_jax._src.base.noise import CASE, LENGTH, MAX_TIME, START_SHARE, Noise, happens, uniform
from cpi_jax._src.base.pytree import (
    Pytree,
    Scalar,
    f32,
    i32,
    is_traced,
    numpy_for,
    select,
    static,
    take,
)
from cpi_jax._src.base.scenarios import Cases, Split
from cpi_jax._src.runtime.layout import Field, Layout
from cpi_jax._src.world.criterion import DEFAULT_WINDOW, Criterion
from cpi_jax._src.world.requirements import Requirement
from cpi_jax._src.world.spaces.discrete import Discrete
from cpi_jax._src.world.spaces.space import Space

State = Any

START_SHARES = {"mixed": 0.25, "uniform": 0.0, "start": 1.0}
MAX_SAMPLED_DISCOUNT = 0.99999
LEAST_REWARD = 1e-25  # Weighted by a discount, smaller ones would be flushed to 0.
ROUNDING = 2.0**-22  # For each step: four roundings of a float32.
FEWEST_AHEAD = 50  # Steps that a learner looks ahead, under a time limit.
AVERAGE_OR_HORIZON = (
    "An average has no horizon: it is taken over `window` steps, after `warm_up` steps. "
    "Give an average or a horizon, not both."
)


class Encoded(Pytree):
    """It marks an environment's view, where the observation is only a network's inputs."""

    layout: Layout = static()


class View(NamedTuple):
    """What a policy sees of a state.

    Attributes:
        mask: a flag for each value that an action may list. With continuous actions it is empty.
        position, time: the state itself on a table, and the step under a horizon; else None.
        memory: under `with_memory`, a row for each earlier step, the latest first.
        live: where it is False, no answer is needed.
        episode: its step and a seed, where a rule in Python is taken through whole episodes.
    """

    observation: Any
    mask: jax.Array
    position: jax.Array | None = None
    time: jax.Array | None = None
    memory: jax.Array | None = None
    encoded: Encoded | None = None
    live: jax.Array | None = None
    episode: Any = None


class Sample(NamedTuple):
    """Steps of one episode under random actions. A view is an observation and a mask."""

    views: list[tuple[Any, Any]]
    actions: Any
    rewards: Any
    metrics: Any = None


class Step(NamedTuple):
    """`faults` has each lane's `Fault` flags, or is None if steps need no check.

    `metrics` is `[lanes, metrics]`, or None if the problem has none.
    """

    action: jax.Array
    reward: jax.Array
    ended: jax.Array
    faults: jax.Array | None
    metrics: jax.Array | None


class Prices(NamedTuple):
    """A learner is paid `price` for each requirement's excess over its `level`.

    `weight` is that of one step in an episode's totals.
    """

    price: jax.Array
    level: jax.Array
    weight: jax.Array


class MDP(Pytree, abc.ABC, kw_only=True):
    """A decision process that can be restarted, and what to maximise. Methods act on one state.

    Attributes:
        discount: γ. It is 1 for an average.
        start_share: β. Training restarts from μ = (1 − β)·restart + β·start.
        costs: the user counts in costs. Rewards are their negatives, and reports turn those back.
        horizon: episodes are cut after this many steps, and policies may depend on the step.
        time_limit: the simulator's own. A horizon that comes from it is not seen by policies.
        average: the mean per step counts, over `window` steps that follow `warm_up` steps.
        floored: bounds ignore the range of rewards, even if there is one.
        metrics: the names of the other numbers that a step gives.
    """

    on_host: ClassVar[bool] = False  # Its steps are slow, and its states cannot be copied.
    discount: Scalar
    start_share: Scalar = 0.0
    costs: bool = static(default=False)
    horizon: int | None = static(default=None)
    time_limit: int | None = static(default=None)
    average: bool = static(default=False)
    warm_up: int | None = static(default=None)
    window: int | None = static(default=None)
    floored: bool = static(default=False)
    metrics: tuple[str, ...] = static(default=(), init=False)
    _requirements: tuple[Requirement, ...] = static(default=(), init=False, repr=False)
    _split: Split | None = static(default=None, init=False, repr=False)
    _cases: Cases | None = dataclasses.field(default=None, init=False, repr=False)
    _prices: Prices | None = dataclasses.field(default=None, init=False, repr=False)

    if TYPE_CHECKING:
        memory: int
        _itemised: bool
        _dense: bool

        @property
        def num_actions(self) -> Any: ...

    else:
        memory, _itemised, _dense = 0, False, False

    @property
    def space(self) -> Space:
        return Discrete(self.num_actions)

    @property
    def has_masks(self) -> bool:
        return False

    @property
    def layout(self) -> Layout:
        leaves = jax.tree.leaves_with_path(self.example_view().observation)
        fields = (Field(path_of(keys), leaf.shape, str(leaf.dtype)) for keys, leaf in leaves)
        return Layout(tuple(fields), self.space.slots, self.has_masks)

    @property
    def season(self) -> int | None:
        """The horizon, if policies see the step."""
        return self.horizon if self.time_limit is None else None

    @property
    def counts_whole_episodes(self) -> bool:
        """Whether the simulator decides where a return ends, and not the user."""
        return self.horizon is not None and self.time_limit is not None

    @property
    def bounded(self) -> bool:
        """Whether bounds rest on a range of rewards."""
        return not self.floored

    @property
    def longest_episode(self) -> int:
        return MAX_TIME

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
            return self._restated(horizon=None)._replace(time_limit=None)
        if self.average:
            raise InputError(AVERAGE_OR_HORIZON)
        steps = _steps("horizon", horizon, 1, MAX_TIME)
        return self._restated(horizon=steps)._replace(time_limit=None)

    def with_time_limit(self, steps: int | None) -> Self:
        """`with_horizon`, but policies do not see the step, and learn as if life went on."""
        cut = self.with_horizon(steps)
        return cut._replace(time_limit=cut.horizon)

    def with_memory(self, steps: int) -> Self:
        """The same problem, where networks also see the last `steps` observations and actions."""
        raise InputError(
            "with_memory is for simulators and environments. A table's state is known."
        )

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

    def _requiring(self, require: Any) -> Self:
        if require:
            raise InputError("require is for a simulator or an environment, and not for a table.")
        return self

    def draw_case(self, noise: Noise) -> jax.Array:
        """The place of a scenario. Unless others were asked for, it is one to learn on."""
        assert self._split is not None
        first, size, _ = self._cases or self._split.learning
        return i32(first + i32(noise.word(CASE) >> 1) % size)

    def for_learning(self) -> Self:
        """An average or a time limit, as a discount that looks about as far ahead."""
        if self.counts_whole_episodes:
            far = min(1 - 1 / max(2 * self.criterion.end, FEWEST_AHEAD), MAX_SAMPLED_DISCOUNT)
            discount = numpy_for(self.discount).minimum(self.discount, far)
            return self._restated(discount=discount, horizon=None)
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

    def acting_in(self, space: Space) -> Self:
        """The same problem, for a policy with this space, if it can be read so."""
        return self

    def checking_steps(self, steps: Any, length: Any) -> Any:
        """The most that go to checking a block of `steps`, whose episodes have this `length`."""
        return 0

    def close(self) -> None:
        """Give back whatever was opened to run it."""

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.close()
        with contextlib.closing(self):
            yield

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

    def measured(self, noise: Noise, state: State, action: jax.Array) -> tuple[Any, ...]:
        """`transition`, and then the step's metrics as a vector, or None."""
        return *self.transition(noise, state, action), None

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
        low, high = self.return_bounds() if self._prices is None else f32([-jnp.inf, jnp.inf])
        return (low, high) if self.horizon is None else (jnp.minimum(low, 0), jnp.maximum(high, 0))

    def return_width(self) -> jax.Array:
        low, high = self.return_bounds()
        return high - low

    def restart_states(self, key: jax.Array, count: int) -> State:
        """A batch of states from μ. It costs no simulator step."""
        return jax.vmap(self.draw_restart)(Noise.of(key, jnp.arange(count)))

    def restart_times(self, key: jax.Array, count: int) -> jax.Array | None:
        """Under a horizon, a step for each of `restart_states`, drawn uniformly."""
        if self.season is None:
            return None
        share = uniform(Noise.of(key, jnp.arange(count)).word(LENGTH))
        return jnp.minimum(i32(share * self.season), self.season - 1)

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
        return view if self.season is None else view._replace(time=step)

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
            kind = "an average" if self.average else "a horizon or a time limit"
            raise InputError(f"{user} is for discounted problems, and does not apply to {kind}.")

    def require_each_action(self, user: str) -> None:
        """Refuse a problem where rollouts cannot branch on every action from one state."""
        why = f"these are {self.space}" if not self.space.count else ""
        why = "it cannot use with_memory" if self.memory else why
        if why := "an environment's states cannot be copied" if self.on_host else why:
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
