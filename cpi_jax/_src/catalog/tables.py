"""Built-in tables."""

import numpy as np

from cpi_jax._src.base.errors import check_count
from cpi_jax._src.world.build import Listing, Outcomes, check_size, tabular
from cpi_jax._src.world.table import TabularMDP


def chain(n: int = 50, *, discount: float = 0.99) -> TabularMDP:
    """The paper's chain: two actions go left, one goes right, and the last state pays 1 a step.

    Episodes start at the left wall, 3(2ⁿ − n − 1) uniformly random steps from the reward.
    """
    n = check_count("n", n, 2, 10**18)
    check_size(3 * n, 3 * n)
    state, action = np.divmod(np.arange(3 * n), 3)
    last = state == n - 1
    moved = np.where(last, state, np.where(action == 2, state + 1, np.maximum(state - 1, 0)))
    return tabular(state, action, moved, 1.0, last, discount=discount, start=np.arange(n) == 0)


def two_state(*, discount: float = 0.99) -> TabularMDP:
    """The paper's plateau: staying pays 1 at i and 2 at j, and switching pays nothing."""
    outcomes = [
        ("i", "stay", "i", 1, 1),
        ("i", "switch", "j", 1, 0),
        ("j", "stay", "j", 1, 2),
        ("j", "switch", "i", 1, 0),
    ]
    return tabular(*zip(*outcomes, strict=True), discount=discount, start=[0.8, 0.2])


def garnet(
    states: int = 50,
    actions: int = 4,
    branching: int = 3,
    *,
    seed: int = 0,
    features: int = 0,
    discount: float = 0.99,
) -> TabularMDP:
    """A random MDP, with `branching` successors for each state and action.

    Their probabilities split [0, 1] at uniform points. Each state pays a reward from U[0, 1], and
    episodes start uniformly. With `features`, policies see only that many U[0, 1] numbers.
    """
    states = check_count("states", states, 1, 10**18)
    actions = check_count("actions", actions, 1, 10**18)
    branching = check_count("branching", branching, 1, states)
    pairs, features = states * actions, check_count("features", features, 0)
    check_size(pairs, max(pairs * branching, states * features))
    random = np.random.default_rng(check_count("seed", seed, 0, 2**63))

    # Floyd's algorithm draws a uniform subset in every row at once.
    successors = np.empty((pairs, branching), np.int64)
    for column, top in enumerate(range(states - branching, states)):
        draw = random.integers(0, top + 1, pairs)
        taken = (successors[:, :column] == draw[:, None]).any(1)
        successors[:, column] = np.where(taken, top, draw)
    cuts = np.sort(random.random((pairs, branching - 1)), axis=1)
    probability = np.diff(cuts, prepend=0, append=1).ravel()
    state, action = np.divmod(np.repeat(np.arange(pairs), branching), actions)
    reward, never = random.random(states)[state], np.zeros(len(state), bool)
    outcomes = Outcomes(state, action, successors.ravel(), probability, reward, never)
    table = Listing(outcomes, range(states), range(actions)).build(discount)
    return table.with_features(random.random((states, features))) if features else table


def corridor(*, discount: float = 0.99) -> TabularMDP:
    """Sutton and Barto's short corridor: three states that look alike, and −1 a step.

    Action 0 goes left and action 1 right, but the second state swaps them. Only a stochastic
    policy ever arrives.
    """
    state, action = np.divmod(np.arange(6), 2)
    moved = [0, 1, 2, 0, 1, 3]
    table = tabular(state, action, moved, 1.0, -1.0, discount=discount, start=[1, 0, 0, 0])
    return table.with_features(np.ones((4, 1)))
