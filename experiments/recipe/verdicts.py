"""The steps that `certify` takes to tell base-stock 25 from the optimal lost-sales policy.

python -m experiments.recipe.verdicts
"""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import cpi_jax
from cpi_jax import catalog

SHELF, ORDERS, DISCOUNT = 61, 13, 0.95


def optimal_orders():
    """By value iteration in NumPy, over the stock and the three orders on their way."""
    stock, demand = np.arange(SHELF)[:, None], np.arange(40)
    chance, left = stats.poisson.pmf(demand, 5), np.maximum(stock - demand, 0)
    cost = (left + 4 * np.maximum(demand - stock, 0)) @ chance
    moves = np.zeros((SHELF, ORDERS, SHELF))
    for arriving in range(ORDERS):
        np.add.at(moves[:, arriving], (stock, np.minimum(left + arriving, SHELF - 1)), chance)
    values = np.zeros((SHELF, ORDERS, ORDERS, ORDERS))
    for _ in range(300):
        costs = cost[:, None, None, None, None] + DISCOUNT * np.tensordot(moves, values, 1)
        values = costs.min(-1)
    return costs.argmin(-1)


if __name__ == "__main__":
    orders, problem = jnp.asarray(optimal_orders()), catalog.lost_sales().with_restart("mixed")
    policies = (lambda state: orders[tuple(state)]), catalog.base_stock(25)
    for candidate, baseline in (policies, policies[::-1]):
        found = [cpi_jax.certify(problem, candidate, baseline=baseline, seed=n) for n in range(10)]
        steps = [each.simulator_steps for each in found]
        print({each.verdict for each in found}, f"in {min(steps):,} to {max(steps):,} steps")
