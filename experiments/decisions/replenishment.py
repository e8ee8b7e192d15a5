"""Two products on one truck, with an order of 0 to 7 for each. It can be solved exactly."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import cpi_jax

SHELF, ORDERS, DEMANDS, MEANS, DISCOUNT = 12, 8, 9, (2.0, 1.2), 0.95
STOCKS, ACTIONS, WANTS = (
    np.array([*itertools.product(range(n), repeat=2)]) for n in (SHELF, ORDERS, DEMANDS)
)
CHANCES = [np.diff([0, *scipy.stats.poisson.cdf(range(DEMANDS - 1), mean), 1]) for mean in MEANS]


def day(stock, order, demand, xp=np):
    """A truck costs 9, each product on it 1, a unit left over 0.5, and a lost sale 6."""
    left = xp.minimum(stock + order, SHELF - 1) - demand
    each = (order > 0) + xp.maximum(0.5 * left, -6.0 * left)
    return xp.maximum(left, 0), 9.0 * (order.sum(-1) > 0) + each.sum(-1)


@functools.cache
def table():
    after, cost = day(STOCKS[:, None, None], ACTIONS[:, None], WANTS)
    places = np.indices(cost.shape).reshape(3, -1)
    chances, start = np.outer(*CHANCES).ravel()[places[2]], np.arange(len(STOCKS)) == 0
    columns = *places[:2], (after @ [SHELF, 1]).ravel(), chances, cost.ravel()
    return cpi_jax.tabular(*columns, discount=DISCOUNT, start=start, costs=True)


def own_levels(levels, stock, xp=np):
    """An (s, S) rule for each product."""
    low, high = xp.asarray(levels[:2]), xp.asarray(levels[2:])
    return xp.where(stock <= low, xp.clip(high - stock, 0, ORDERS - 1), 0)


def cost_of(actions):
    return cpi_jax.evaluate(table(), actions).start_return


def rows_of(levels):
    return np.eye(len(ACTIONS))[own_levels(levels, STOCKS) @ [ORDERS, 1]]


@functools.cache
def best_levels():
    grid = itertools.product(range(3), range(2), range(6, 10), range(4, 8))
    return min(grid, key=lambda levels: cost_of(rows_of(levels)))


def task(flat):
    def step(key, stock, action):
        order = jnp.stack(jnp.divmod(action, ORDERS)) if flat else action
        demand = (jax.random.uniform(key, (2, 1)) > np.cumsum(CHANCES, 1)[:, :-1]).sum(1)
        return *day(stock, order, demand, jnp), False

    def rule(stock):
        order = own_levels(best_levels(), stock, jnp)
        return ORDERS * order[0] + order[1] if flat else order

    best_levels()
    return cpi_jax.Problem(
        step=step,
        restart=lambda key: jax.random.randint(key, (2,), 0, SHELF),
        start=lambda key: jnp.zeros(2, jnp.int32),
        num_actions=ORDERS**2 if flat else (ORDERS, ORDERS),
        discount=DISCOUNT,
        costs=True,
        reward_range=(0, 107),
    ), rule


def costs(result, rule):
    """The result's is that of its actions in 200 draws from each state. Mostly they all agree."""
    agent, rows = result.agent(seed=0), np.zeros((len(STOCKS), len(ACTIONS)))
    for (place, stock), _ in itertools.product(enumerate(np.int32(STOCKS)), range(200)):
        action = agent.act(stock)
        rows[place, action @ [ORDERS, 1] if np.ndim(action) else action] += 1 / 200
    return (
        cost_of(rows_of(best_levels())),
        cost_of(rows),
        cpi_jax.solve(table(), cpi_jax.Exact()).start_return,
    )
