"""What every simulator has, whether JAX runs it or the host does: actions, ranges and checks."""

import abc
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError, check_count, check_number
from cpi_jax._src.base.pytree import Scalar, i32, is_traced, numpy_for, static
from cpi_jax._src.world.checks import widened
from cpi_jax._src.world.faults import Fault
from cpi_jax._src.world.mdp import MDP, START_SHARES, State, View
from cpi_jax._src.world.requirements import parsed
from cpi_jax._src.world.spaces.product import space_of
from cpi_jax._src.world.spaces.space import Space

MAX_MAGNITUDE = 1e30  # Returns are summed in float32.
LONGEST_MEMORY = 1024


class Simulator(MDP, abc.ABC, kw_only=True):
    """`Problem` documents the attributes. With continuous actions, `num_actions` is 0."""

    num_actions: Any = static(default=0)
    action_range: Any = static(default=None)
    memory: int = static(default=0)
    _itemised: bool = static(default=True, init=False, repr=False)  # See `network_for`.
    _dense: bool = static(default=False, init=False, repr=False)  # No reward needs finding.
    discount: Scalar = None  # type: ignore[assignment]
    start_share: Scalar = START_SHARES["mixed"]
    reward_range: tuple[Scalar, Scalar] | None = None
    return_range: tuple[Scalar, Scalar] | None = None

    def __post_init__(self) -> None:
        space: Any = space_of(self.num_actions, self.action_range)
        if self.action_range is not None:  # In hashable form.
            vars(self).update(num_actions=0, action_range=(space.low, space.high))
        elif not isinstance(self.num_actions, Space):
            vars(self)["num_actions"] = space.count or space.counts
        vars(self).update(vars(self.with_memory(self.memory)))
        for name in ("costs", "average", "floored"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        vars(self).update(vars(self._with_checked_criterion()), return_range=self.return_range)
        self._check_number("start_share", 0, 1)
        if self.reward_range is None and self.return_range is not None:
            raise InputError("return_range tightens a reward_range. Give both, or neither.")
        for name in ("reward_range", "return_range"):
            if getattr(self, name) is not None:
                vars(self)[name] = _check_range(name, getattr(self, name))

    @property
    def space(self) -> Space:
        return space_of(self.num_actions, self.action_range)

    @property
    def bounded(self) -> bool:
        return self.reward_range is not None and not self.floored

    def _with_checked_criterion(self) -> Self:
        if self.average:
            if self.discount is not None and (is_traced(self.discount) or self.discount != 1):
                raise InputError("An average has no discount: learning chooses its own.")
            return self.with_average(warm_up=self.warm_up, window=self.window)
        if (self.warm_up, self.window) != (None, None):
            raise InputError("warm_up and window are for average=True.")
        if self.discount is None and self.horizon is None and not self.on_host:
            raise InputError(
                "Say what counts: a discount such as discount=0.99, a number of steps such as "
                "horizon=52, or the mean per step, average=True."
            )
        discounted = self.with_discount(1.0 if self.discount is None else self.discount)
        if self.time_limit is not None and self.horizon in (None, self.time_limit):
            return discounted.with_horizon(self.horizon)._replace(time_limit=self.time_limit)
        return discounted.with_horizon(self.horizon)

    def with_memory(self, steps: int) -> Self:
        return self._replace(memory=check_count("The steps of memory", steps, 0, LONGEST_MEMORY))

    def _requiring(self, require: Any) -> Self:
        return self._replace(_requirements=parsed(require or (), self.metrics, self.costs))

    def memory_width(self, inputs: int) -> int:
        """Of one remembered step: the observation's inputs, a 1, and the action."""
        return inputs + 1 + (self.space.count or self.space.like.size)

    def blank_memory(self, inputs: int) -> jax.Array | None:
        shape = self.memory, self.memory_width(inputs)
        return jnp.zeros(shape, jnp.float32) if self.memory else None

    def _restated(self, **criterion: Any) -> Self:
        """Without `return_range`, which was for the criterion as it stood."""
        changed = self._replace(**criterion)
        given = [(getattr(self, name), value) for name, value in criterion.items()]
        same = not is_traced(given) and all(old == new for old, new in given)
        return changed if same else changed._replace(return_range=None)

    def tolerated_rewards(self) -> tuple[Any, Any]:
        return widened(*self._in_rewards(self.reward_range, MAX_MAGNITUDE))

    def faults(self, state: State, view: View, action: jax.Array, reward: jax.Array) -> jax.Array:
        low, high = self.tolerated_rewards()
        allowed = self.space.holds(action, view.mask if self.has_masks else None)
        leaves = {id(x): x for x in jax.tree.leaves((state, view.observation))}.values()
        nans = (jnp.isnan(x).any() for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact))
        return (
            i32(allowed & ~((reward >= low) & (reward <= high))) * Fault.REWARD.value
            | i32(~allowed) * Fault.ACTION.value
            | i32(self.has_masks and ~self.space.allows_any(view.mask)) * Fault.MASK.value
            | i32(functools.reduce(jnp.logical_or, nans, jnp.array(False))) * Fault.STATE.value
        )

    def reward_limits(self) -> tuple[Any, Any]:
        low, high = self._in_rewards(self.reward_range)
        return xp.minimum(low, 0), xp.maximum(high, 0)

    def reward_size(self) -> Any:
        unknown = self.reward_range is None or is_traced(self.reward_range)
        return 0 if unknown else np.abs(np.asarray(self.reward_range)).max()

    def return_limits(self) -> tuple[jax.Array, jax.Array]:
        if self.return_range is not None:
            low, high = self._in_rewards(self.return_range)
        else:
            weight = self.criterion.total_weight
            low, high = (end * weight for end in self._in_rewards(self.reward_range))
        # Nothing shows that a simulator's episodes never end, so 0 is always included.
        arrays = numpy_for(low, high)
        return arrays.minimum(low, 0), arrays.maximum(high, 0)

    def _in_rewards(self, ends: tuple[Any, Any] | None, far: float = math.inf) -> tuple[Any, Any]:
        if ends is None:
            return -far, far
        return (0 - ends[1], 0 - ends[0]) if self.costs else ends


def _check_range(name: str, ends: Any) -> tuple[Scalar, Scalar]:
    try:
        low, high = ends
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair (low, high), not {ends!r}.") from None
    if is_traced(ends):
        return low, high
    low = check_number(f"The low end of {name}", low, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    return low, check_number(f"The high end of {name}", high, low, MAX_MAGNITUDE)
