"""Policies stored as one row of probabilities per state."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.kernels import gather
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32, i32, numpy_for, static
from cpi_jax._src.policies.policy import Improvable, Policy, Sampler, time_in
from cpi_jax._src.world.checks import describe
from cpi_jax._src.world.mdp import MDP, View
from cpi_jax._src.world.spaces.discrete import SUM_TOLERANCE, likeliest
from cpi_jax._src.world.spaces.draws import NO_ACTION, row_sampler
from cpi_jax._src.world.table import TabularMDP

FEW_STATES = 1024


class TablePolicy(Improvable):
    """Probabilities, `[states, actions]` or `[steps, states, actions]`, by the state's position."""

    sharpens: ClassVar[bool] = True
    table: jax.Array
    timed: bool = static(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["timed"] = jnp.ndim(self.table) == 3  # `vmap` adds an axis, and keeps this.

    @property
    def is_batch(self) -> bool:
        return self.table.ndim > 2 + self.timed

    @property
    def action_count(self) -> int:
        return self.table.shape[-1]

    @property
    def own_horizon(self) -> int | None:
        return len(self.table) if self.timed else None

    def distribution(self, view: View) -> jax.Array:
        table, row = f32(self.table), _row(view, ndim=0)
        known = (row >= 0) & (row < table.shape[-2])
        if self.own_horizon is not None:
            known &= (time_in(view) >= 0) & (time_in(view) < self.own_horizon)
        return jnp.where(known, self._rows()[self._place(row, view)], jnp.nan)

    def sampler(self) -> Sampler:
        draw, last = row_sampler(self._rows()), self.table.shape[-2] - 1

        def sample(noise: Noise, view: View) -> jax.Array:
            row = _row(view, ndim=1)
            if view.position is not None:
                return draw(self._place(row, view), noise.action)
            known = jnp.clip(row, 0, last)
            return jnp.where(row == known, draw(self._place(known, view), noise.action), NO_ACTION)

        return sample

    def over(self, horizon: int | None) -> "TablePolicy":
        """With rows for each step of `horizon`, if there is one."""
        if horizon is None:
            return self
        table = self.table[:horizon] if self.own_horizon else self.table
        shape = horizon, *table.shape[-2:]
        return TablePolicy(numpy_for(table).broadcast_to(table, shape))

    def _rows(self) -> jax.Array:
        return f32(self.table).reshape(-1, self.action_count)

    def _place(self, row: jax.Array, view: View) -> jax.Array:
        """Among `_rows`. A lane that has stopped may be one step past the last."""
        if self.own_horizon is None:
            return row
        return row + self.table.shape[1] * jnp.minimum(time_in(view), self.own_horizon - 1)

    def sharpened(self, greedy: jax.Array) -> "TablePolicy":
        return TablePolicy(xp.where(greedy, likeliest(f32(self.table)), f32(self.table)))

    def normalised(self, mask: Any) -> tuple["TablePolicy", jax.Array]:
        """This policy in float32, and whether every row was a distribution on allowed actions."""
        table = f32(self.table)
        totals = table.sum(-1, keepdims=True)
        valid = jnp.where(mask, table >= 0, table == 0) & (abs(totals - 1) <= SUM_TOLERANCE)
        return TablePolicy(table / totals), valid.all()

    def mixed(self, newcomer: "TablePolicy", alpha: jax.Array) -> "TablePolicy":
        table = (1 - alpha) * self.table + alpha * newcomer.table
        return TablePolicy(table / table.sum(-1, keepdims=True))  # Or many small steps would drift.

    def has_room(self) -> jax.Array:
        return xp.array(True)

    def compressed(self, views: View) -> "TablePolicy":
        return self


def tabulate(table: TabularMDP, policy: Policy) -> jax.Array:
    """A policy's probabilities in every state of a table, and at every step if they vary."""
    if isinstance(policy, TablePolicy):
        return policy.table

    views = table.every_view()._replace(live=~jnp.asarray(table.idle))

    def at(time: jax.Array | None) -> jax.Array:
        rows = jax.vmap(lambda view: policy.distribution(view._replace(time=time)))
        return jnp.where(jnp.asarray(table.idle)[:, None], table.mask, rows(views))

    if not policy.sees_step or table.season is None:
        return at(None if table.season is None else i32(0))
    return jax.lax.map(at, jnp.arange(table.season, dtype=jnp.int32))


def for_sampling(problem: MDP, policy: Policy) -> Any:
    """`policy`, with its networks and functions evaluated ahead if the states are few."""
    if not isinstance(problem, TabularMDP):
        return policy
    if problem.num_states * ((problem.season or 1) if policy.sees_step else 1) > FEW_STATES:
        return policy
    return policy if isinstance(policy, TablePolicy) else _Unvetted(tabulate(problem, policy))


def needs_only_gathers(problem: MDP, policy: Policy) -> bool:
    """Whether steps under this policy can be part of `as_one_kernel`."""
    return isinstance(problem, TabularMDP) and isinstance(policy, TablePolicy)


class _Unvetted(TablePolicy):
    """A table that may have rows of NaN, where the policy that it came from is broken."""

    def sampler(self) -> Sampler:
        draw, sound = super().sampler(), self._rows().sum(1) > 0
        return lambda noise, view: jnp.where(
            gather(sound, self._place(_row(view, ndim=1), view)), draw(noise, view), NO_ACTION
        )


def _row(view: View, ndim: int) -> jax.Array:
    row = view.observation if view.position is None else view.position
    if getattr(row, "ndim", None) != ndim or row.dtype.kind not in "iu":
        raise InputError(
            f"A table policy needs one integer, the state's position, not {describe(row)}."
        )
    return i32(row)
