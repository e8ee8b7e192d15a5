"""Supply chains, where several orders are placed at once."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import check_number
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.catalog.beds import TestBed, sampler, tuned
from cpi_jax._src.world.problem import Problem

LARGEST_ORDER, PLAUSIBLE_LEVELS = 15.0, (6.0, 12.0, 23.4)
RETAILERS, MOST_BOUGHT, MOST_SHIPPED, LARGEST_DEMAND = 3, 24, 9, 24


def serial_chain() -> Problem:
    """Three stages in series, each of which orders from the next (Clark and Scarf, 1960).

    This is Example 6.1 of Snyder and Shen, whose least cost is 47.65 a period. From the customer
    upwards, a unit costs 7, 4 and 2 to hold, and an order takes 1, 1 and 2 periods. Demand is
    normal with mean 5 and deviation 1, and costs 37.12 for each period that it waits. An order is
    capped by the supplier's stock. The state is each stage's net stock, then the last one's order
    on its way. The usual rule orders up to the echelon levels 6, 12 and 23.4, and costs 48.84.
    """

    def step(key: jax.Array, state: jax.Array, order: jax.Array) -> tuple[jax.Array, ...]:
        shipped, demand = jnp.minimum(order[:2], state[1:3]), 5 + jax.random.normal(key)
        arriving, leaving = jnp.append(shipped, state[3]), jnp.append(demand, shipped)
        stock = state[:3] + arriving - leaving
        cost = jnp.maximum(7 * stock[0], -37.12 * stock[0]) + 4 * stock[1] + 2 * stock[2]
        return f32(jnp.append(stock, order[2])), cost, jnp.array(False)

    return TestBed(
        step=step,
        restart=lambda key: f32([1, 6, 6, 5]),
        action_range=(np.zeros(3), LARGEST_ORDER),
        average=True,
        costs=True,
        rule_for=lambda problem: functools.partial(echelon_base_stock, PLAUSIBLE_LEVELS),
    )


def echelon_base_stock(levels: tuple[float, ...], state: jax.Array) -> jax.Array:
    positions = jnp.cumsum(state)[np.array([0, 1, 3])]
    return jnp.clip(f32(levels) - positions, 0, LARGEST_ORDER)


def warehouse(*, emergency_share: float = 0.8) -> Problem:
    """A warehouse and three retailers, for 100 periods (Kaynov et al., 2024).

    Each retailer's demand is Poisson with mean 3. A customer who finds no stock asks, with the
    probability `emergency_share`, for a unit from the warehouse. A sale that is lost costs 9, and a
    unit costs 1 to hold at a retailer and 0.5 at the warehouse. An action is the warehouse's order
    of up to 24, which takes 2 periods, and each retailer's of up to 9, which takes 1. If stock is
    short, it is shared in proportion. The state is the warehouse's stock, its order on the way, and
    each retailer's stock. The usual rule is the best echelon base-stock rule.
    """
    emergency_share = check_number("emergency_share", emergency_share, 0, 1)
    from scipy.special import pdtrc  # Slow to import.

    demand = jax.vmap(sampler(pdtrc(np.arange(LARGEST_DEMAND), 3)))

    def step(key: jax.Array, state: jax.Array, order: jax.Array) -> tuple[jax.Array, ...]:
        keys, held, asked = jax.random.split(key, RETAILERS + 1), state[0], order[1:]
        shipped = jnp.where(asked.sum() > held, asked * held // jnp.maximum(asked.sum(), 1), asked)
        left = state[2:] - demand(keys[1:])
        unmet, left = jnp.maximum(-left, 0).sum(), jnp.maximum(left, 0)
        willing = jax.random.uniform(keys[0], (LARGEST_DEMAND,)) < emergency_share
        rushed = jnp.minimum(
            (willing & (jnp.arange(LARGEST_DEMAND) < unmet)).sum(), held - shipped.sum()
        )
        held = held - shipped.sum() - rushed
        cost = 0.5 * held + left.sum() + 9.0 * (unmet - rushed)
        after = jnp.concatenate([jnp.stack([held + state[1], order[0]]), left + shipped])
        return i32(after), cost, jnp.array(False)

    def base_stock(levels: jax.Array, state: jax.Array) -> jax.Array:
        own = jnp.clip(levels[0] - state.sum(), 0, MOST_BOUGHT)
        return jnp.append(own, jnp.clip(levels[1] - state[2:], 0, MOST_SHIPPED))

    grid = list(itertools.product(range(34, 50), range(4, 11)))
    return TestBed(
        step=step,
        restart=lambda key: i32([12, 9, 5, 5, 5]),
        num_actions=(MOST_BOUGHT + 1, *[MOST_SHIPPED + 1] * RETAILERS),
        horizon=100,
        costs=True,
        rule_for=functools.partial(tuned, base_stock, grid),
    )
