"""Small random models whose values are known exactly, as tables and as simulators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax._src.exact import finite
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.world.table import successor

STATES, ACTIONS, FORBIDDEN = 8, 3, 3
TERMS = "costs", "horizon", "average", "warm_up", "window", "start_share"
FAMILIES = ("random", "ending", "tied", "barely worse", "rare disaster")


def as_simulator(table):
    """The same process, drawn by `jax.random` and not by the table's samplers."""
    firsts = jnp.searchsorted(table.pair, jnp.arange(STATES * ACTIONS))
    paid = -table.reward if table.costs else table.reward

    def step(key, state, action):
        first = firsts[state * ACTIONS + action]
        outcome = first + (jax.random.uniform(key) >= table.probability[first])
        after = table.destination[outcome]
        return successor(after), paid[outcome], after < 0

    return cpi_jax.Problem(
        step=step,
        restart=lambda key: jax.random.choice(key, STATES, p=table.restart),
        start=lambda key: jax.random.choice(key, STATES, p=table.start),
        action_mask=lambda state: table.mask[state],
        num_actions=ACTIONS,
        reward_range=None if table.floored else (jnp.nanmin(paid), jnp.nanmax(paid)),
        discount=None if table.average else table.discount,
        **{name: getattr(table, name) for name in TERMS},
    )


def model(family, seed):
    """A table with masks and rewards of both signs, and a first policy. All have one shape."""
    random = np.random.default_rng([FAMILIES.index(family), seed])
    pairs = np.delete(np.arange(STATES * ACTIONS), ACTIONS * np.arange(FORBIDDEN) + 1)
    state, action = np.divmod(np.repeat(pairs, 2), ACTIONS)
    chance = random.uniform(0.1, 0.9, len(pairs))
    reward = random.uniform(-1, 1, (len(pairs), 2))
    if family in ("tied", "barely worse"):
        # Each action is a bet with mean 0, or just below 0 for all but the first.
        reward = np.stack([1 - chance, -chance], axis=1) * random.uniform(0.2, 1, (len(pairs), 1))
        reward -= 0.002 * (family == "barely worse") * (pairs % ACTIONS > 0)[:, None]
    if family == "rare disaster":
        # The last action looks best until its rare outcome is seen.
        risky = pairs % ACTIONS == ACTIONS - 1
        chance[risky], reward[risky] = 0.995, (0.1, -25)
        reward[~risky] *= 0.2
    table = cpi_jax.tabular(
        state,
        action,
        random.integers(0, STATES, len(state)),
        np.stack([chance, 1 - chance], axis=1).ravel(),
        reward.ravel(),
        random.random(len(state)) < (0.2 if family == "ending" else 0),
        discount=random.choice([0.5, 0.7, 0.8, 0.9]),
        restart=random.dirichlet(np.ones(STATES)),
    )
    if family == "barely worse":
        return table, np.eye(ACTIONS)[np.zeros(STATES, int)]
    worst = np.where(table.mask, cpi_jax.exact.analyse(table).action_values, np.inf).argmin(1)
    return table, np.eye(ACTIONS)[worst]


@jax.jit
def probabilities(table, policy):
    """`[steps, states, actions]`, with one step if there is no horizon."""

    def at(step):
        rows = functools.partial(policy.probabilities, step=step)
        return jax.vmap(rows)(jnp.arange(STATES), table.mask)

    return jax.vmap(at)(jnp.arange(table.horizon or 1))


def truth(table, policy):
    """J_μ, J_D and the first-order gain, in float64. That is 0 where no run can bound it."""
    steps = np.float64(probabilities(table, policy))
    if table.horizon or table.average:
        values = (
            finite.window_values(table, as_table(table, steps[0]))
            if table.average
            else cpi_jax.exact.values(table, steps)
        )
        return np.array([table.restart_distribution() @ values, table.start @ values, 0])
    rows = steps[0]
    with jax.enable_x64():
        found = cpi_jax.exact.analyse(table, rows)
        return np.float64([found.restart_return, found.start_return, found.first_order_gain])
