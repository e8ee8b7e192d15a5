"""Perishable inventory and dual sourcing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import check_choice, check_count, check_number
from cpi_jax._src.base.pytree import i32
from cpi_jax._src.catalog.beds import TestBed, sampler, tuned
from cpi_jax._src.catalog.inventory import order_up_to
from cpi_jax._src.world.problem import Problem

MOST_FRESH, LARGEST_DEMAND = 10, 100
MOST_SOURCED = 4  # The largest demand, and the largest order from each supplier.


def perishable(
    *, life: int = 2, lead_time: int = 1, waste_cost: float = 7.0, issue: str = "fifo"
) -> Problem:
    """Order up to 10 units a day of stock that keeps for `life` days (De Moor et al., 2022).

    Demand is gamma with mean 4 and deviation 2, rounded, and is lost if it is not met. It takes the
    oldest units first, or with "lifo" the newest. A unit costs 3 to order, 5 if it is short and 1
    to hold overnight. The state is the stock, oldest first, then the orders on their way. Episodes
    start empty, and the discount is 0.99. The usual rule is the best base-stock level.
    """
    life, lead_time = check_count("life", life, 1, 100), check_count("lead_time", lead_time, 1, 100)
    waste_cost = check_number("waste_cost", waste_cost, 0)
    direction = 1 if check_choice("issue", issue, ["fifo", "lifo"]) == "fifo" else -1
    from scipy.special import gammaincc  # Slow to import.

    demand = sampler(gammaincc(4, np.arange(LARGEST_DEMAND) + 0.5))

    def step(key: jax.Array, state: jax.Array, order: jax.Array) -> tuple[jax.Array, ...]:
        wanted, queue = demand(key), state[:life][::direction]
        left = jnp.clip(jnp.cumsum(queue) - wanted, 0, queue)[::direction]
        short = jnp.maximum(wanted - queue.sum(), 0)
        cost = 3.0 * order + 5.0 * short + waste_cost * left[0] + left[1:].sum()
        return i32(jnp.concatenate([left[1:], state[life:], order[None]])), cost, jnp.array(False)

    levels = np.arange(MOST_FRESH * (lead_time + 1))
    return TestBed(
        step=step,
        restart=lambda key: jnp.zeros(life + lead_time - 1, jnp.int32),
        num_actions=MOST_FRESH + 1,
        discount=0.99,
        costs=True,
        rule_for=functools.partial(tuned, functools.partial(order_up_to, MOST_FRESH), levels),
    )


def dual_sourcing(*, lead_time: int = 2, express_cost: float = 105.0) -> Problem:
    """Buy at 100 with a lead time, or at `express_cost` at once (Gijsbrechts et al., 2022).

    Demand is uniform from 0 to 4, and waits if it is not met. Each period a unit costs 5 to hold
    and 495 to owe. An action is 5·regular + express, with up to 4 of each. The state is the net
    stock, then the orders on their way. The usual rule is the best capped dual index.
    """
    lead_time = check_count("lead_time", lead_time, 1, 100)
    express_cost, sizes = check_number("express_cost", express_cost, 0), MOST_SOURCED + 1
    demand = sampler(1 - np.arange(1, sizes) / sizes)

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        regular, express = jnp.divmod(action, sizes)
        net, coming = state[0] + express - demand(key), jnp.append(state[1:], regular)
        cost = 100.0 * regular + express_cost * express + jnp.maximum(5.0 * net, -495.0 * net)
        return i32(coming.at[0].add(net)), cost, jnp.array(False)

    def capped_dual_index(levels: jax.Array, state: jax.Array) -> jax.Array:
        express = jnp.clip(levels[0] - state[0], 0, MOST_SOURCED)
        return sizes * jnp.clip(levels[1] - state.sum() - express, 0, levels[2]) + express

    totals = range(sizes - 1, sizes + 3 * lead_time + 1)
    grid = list(itertools.product([3, 4], totals, range(1, sizes)))
    return TestBed(
        step=step,
        restart=lambda key: jnp.full(lead_time, 2, jnp.int32),
        num_actions=sizes**2,
        average=True,
        costs=True,
        rule_for=functools.partial(tuned, capped_dual_index, grid),
    )
