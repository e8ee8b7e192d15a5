"""Lost-sales inventory control, Zipkin's test bed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import check_choice, check_count, check_number
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.catalog.beds import TestBed, sampler, tuned
from cpi_jax._src.world.problem import Problem

MEAN, DEMANDS = 5, ("poisson", "geometric")
RAREST_DEMAND = 1e-9  # Larger demands are cut to the one at this tail, so that costs are bounded.


def lost_sales(
    *,
    demand: float = 5.0,
    lead_time: int = 4,
    holding_cost: float = 1.0,
    penalty: float = 4.0,
    max_order: int = 12,
    discount: float = 0.95,
) -> Problem:
    """Order stock that arrives after `lead_time` periods. Poisson demand that is not met is lost.

    The state is the stock after this period's delivery, then the orders on their way, soonest
    first. The reward is minus the cost of stock left over and of lost sales. Stock beyond
    (lead_time + 1)·max_order is turned away. Episodes start with the mean demand in every place,
    and restart with up to three times that in stock and twice that in each order.
    """
    demand = check_number("demand", demand, 0, 1000, "(]")
    lead_time = check_count("lead_time", lead_time, 1, 1000)
    holding_cost = check_number("holding_cost", holding_cost, 0)
    penalty, max_order = check_number("penalty", penalty, 0), check_count("max_order", max_order)
    from scipy.special import pdtrc  # Slow to import, and no other model needs it.

    exceeding = pdtrc(np.arange(int(10 * demand) + 30), demand)
    exceeding = exceeding[exceeding > RAREST_DEMAND]
    shelf, usual = (lead_time + 1) * max_order, min(round(demand), max_order)
    most = np.array([min(3 * usual, shelf)] + [min(2 * usual, max_order)] * (lead_time - 1))

    def step(
        key: jax.Array, state: jax.Array, order: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        after, cost = _period(state, order, sampler(exceeding)(key), holding_cost, penalty)
        return jnp.minimum(after, shelf), -cost, jnp.array(False)

    return Problem(
        step=step,
        restart=lambda key: i32(jax.random.randint(key, (lead_time,), 0, most + 1)),
        start=lambda key: jnp.full(lead_time, usual, jnp.int32),
        num_actions=max_order + 1,
        reward_range=(-max(holding_cost * shelf, penalty * len(exceeding)), 0.0),
        discount=discount,
    )


def zipkin(*, demand: str = "poisson", penalty: float = 4.0, lead_time: int = 4) -> Problem:
    """Lost sales as Zipkin (2008) states it: a long-run average cost, with no bound.

    Demand is "poisson" or "geometric", with mean 5, and a unit left over costs 1. The state is as
    in `lost_sales`. The largest order is the demand's 99th percentile, or its critical fractile if
    that is more: no optimal order is larger. The usual rule is the best base-stock level.
    """
    penalty = check_number("penalty", penalty, 0, 1e6)
    lead_time = check_count("lead_time", lead_time, 1, 100)
    from scipy.special import pdtrc

    counts, poisson = np.arange(128), check_choice("demand", demand, DEMANDS) == "poisson"
    exceeding = pdtrc(counts, MEAN) if poisson else (MEAN / (MEAN + 1)) ** (counts + 1)
    max_order, draw = int((exceeding > min(0.01, 1 / (1 + penalty))).sum()), sampler(exceeding)

    def step(key: jax.Array, state: jax.Array, order: jax.Array) -> tuple[jax.Array, ...]:
        return *_period(state, order, draw(key), 1.0, penalty), jnp.array(False)

    levels = np.arange(MEAN * (lead_time + 1) + int(max_order * (lead_time + 1) ** 0.5))
    return TestBed(
        step=step,
        restart=lambda key: jnp.full(lead_time, MEAN, jnp.int32),
        num_actions=max_order + 1,
        average=True,
        costs=True,
        rule_for=functools.partial(tuned, functools.partial(order_up_to, max_order), levels),
    )


def base_stock(level: int = 25, *, max_order: int = 12) -> Callable[[jax.Array], jax.Array]:
    """The rule that orders up to `level`, counting the stock and the orders on their way."""

    def rule(state: jax.Array) -> jax.Array:
        return order_up_to(max_order, level, state)

    return rule


def order_up_to(max_order: int, level: Any, state: jax.Array) -> jax.Array:
    return jnp.clip(level - state.sum(), 0, max_order)


def _period(
    state: jax.Array, order: jax.Array, wanted: jax.Array, holding_cost: float, penalty: float
) -> tuple[jax.Array, jax.Array]:
    """The next state, and the cost."""
    left, lost = jnp.maximum(state[0] - wanted, 0), jnp.maximum(wanted - state[0], 0)
    coming = jnp.append(state[1:], i32(order))
    return jnp.append(left + coming[0], coming[1:]), holding_cost * f32(left) + penalty * f32(lost)
