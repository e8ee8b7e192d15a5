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


def slippery_grid(rows, sure=0.8, step=-1.0, corner=-1):
    """About so many outcomes. A move may slip to either side, and a corner ends it for 1."""
    side = round((rows / 12) ** 0.5)
    state, action, slip = np.indices((side**2, 4, 3)).reshape(3, -1)
    way = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])[(action + slip - 1) % 4]
    after = np.clip(np.stack(np.divmod(state, side), 1) + way, 0, side - 1) @ (side, 1)
    goal = corner % side**2
    after, reward = np.where(state == goal, goal, after), np.where(after == goal, 1, step)
    chance = np.where(slip == 1, sure, (1 - sure) / 2)
    return state, action, after, chance, np.where(state == goal, 0, reward)


def ours_on_grid(tolerance, *grid):
    table = cpi_jax.tabular(*slippery_grid(*grid), discount=0.999)

    def run():
        found = cpi_jax.exact.optimum(table, tolerance=tolerance)
        assert found.error_bound < TOLERANCE
        return 1, found.values.mean()

    return run


def quantecon_on_grid(*grid):
    from quantecon.markov import DiscreteDP

    state, action, after, chance, reward = slippery_grid(*grid)
    pair = 4 * state + action
    moves = scipy.sparse.csr_matrix((chance, (pair, after)))
    rewards = np.bincount(pair, chance * reward)
    model = DiscreteDP(rewards, moves, 0.999, *np.divmod(np.arange(len(rewards)), 4))
    return lambda: (1, model.solve("mpi", epsilon=TOLERANCE, max_iter=10**4).v.mean())
