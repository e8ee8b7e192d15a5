"""Exact solves of Garnets at discount 0.99, to 1e-6. Each answers with the mean optimal value."""

import numpy as np
import scipy.sparse

import cpi_jax

TOLERANCE = 1e-6


def garnets(states, count):
    return [cpi_jax.catalog.garnet(states, 10, 5, seed=seed) for seed in range(count)]


def arrays(table):
    """Successors and probabilities by state, action and branch; rewards by state and action."""
    real = table.probability > 0
    successors, chances, rewards = (
        column[real].reshape(*table.mask.shape, 5)
        for column in (table.destination, table.probability, table.reward)
    )
    return successors, chances, rewards[..., 0]


def ours(states, count=1):
    tables = garnets(states, count)

    def run():
        found = cpi_jax.exact.optimum(tables, tolerance=TOLERANCE)
        assert all(each.converged for each in found)
        return count, np.mean([each.values for each in found])

    return run


def quantecon(states, count=1, method="modified_policy_iteration"):
    from quantecon.markov import DiscreteDP

    def model(table):
        successors, chances, rewards = arrays(table)
        entries = chances.ravel(), successors.ravel(), np.arange(0, chances.size + 1, 5)
        moves = scipy.sparse.csr_matrix(entries, (rewards.size, states))
        if method == "policy_iteration":  # Its dense form is the faster for small models.
            return DiscreteDP(rewards, moves.toarray().reshape(states, 10, states), 0.99)
        return DiscreteDP(rewards.ravel(), moves, 0.99, *np.divmod(np.arange(rewards.size), 10))

    models = list(map(model, garnets(states, count)))
    return lambda: (count, np.mean([m.solve(method, epsilon=TOLERANCE).v for m in models]))
