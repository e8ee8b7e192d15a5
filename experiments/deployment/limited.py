"""Three small problems with a limit each, as simulators and as the tables behind them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.stats

import cpi_jax


class Limited(NamedTuple):
    """`outcome(state, action, event)` is a step. `slack` of its metrics must sum to `least`."""

    outcome: Callable
    chances: np.ndarray
    states: int
    actions: int
    horizon: int
    rule: Callable
    require: str
    slack: Callable
    least: float

    def problem(self):
        def step(key, state, action):
            event = (jax.random.uniform(key) >= np.float32(self.chances.cumsum()[:-1])).sum()
            return self.outcome(state, action, event)

        terms = {"num_actions": self.actions, "horizon": self.horizon}
        return cpi_jax.Problem(step=step, restart=lambda key: 0, **terms)

    def tables(self):
        """`[states, actions, ...]`: where an episode goes on to, the reward and the slack."""
        grid = np.indices((self.states, self.actions, len(self.chances))).reshape(3, -1)
        after, reward, ended, metrics = jax.vmap(self.outcome)(*grid)
        shape = self.states, self.actions, -1
        moves = np.eye(self.states)[after] * ~np.array(ended)[:, None]
        moves = np.einsum("saet,e->sat", moves.reshape(*shape, self.states), self.chances)
        means = (np.reshape(x, shape) @ self.chances for x in (reward, self.slack(metrics)))
        return moves, *means

    def exactly(self, rows):
        """The return and the slack of a policy with these `[steps, states, actions]` chances."""
        (moves, reward, slack), at, totals = self.tables(), np.eye(self.states)[0], np.zeros(2)
        for row in rows:
            taken = at[:, None] * row
            totals += [(taken * reward).sum(), (taken * slack).sum()]
            at = np.einsum("sa,sat->t", taken, moves)
        return totals[0], totals[1] - self.least

    def rows_of(self, policy):
        def at(step):
            return jax.vmap(lambda x: policy.probabilities(x, step=step))(jnp.arange(self.states))

        return np.float64(jax.jit(jax.vmap(at))(jnp.arange(self.horizon)))

    def first_rows(self):
        return [np.eye(self.actions)[jax.vmap(self.rule)(jnp.arange(self.states))]] * self.horizon

    def optimum(self):
        """By a linear program in the chance of each step, state and action."""
        (moves, reward, slack), steps = self.tables(), self.horizon
        leaving = scipy.sparse.kron(np.eye(steps * self.states), np.ones((1, self.actions)))
        arriving = scipy.sparse.kron(np.eye(steps, k=-1), moves.reshape(-1, self.states).T)
        objective, limit = (-np.tile(each.ravel(), steps) for each in (reward, slack))
        start = np.eye(1, steps * self.states)[0]
        return -scipy.optimize.linprog(
            objective, [limit], [-self.least], leaving - arriving, start
        ).fun


def shop(stock, order, demand):
    stock = jnp.minimum(stock + order, 20)
    served = jnp.minimum(stock, demand)
    profit = served - 6.0 * (order > 0) - 0.4 * (stock - served)
    return stock - served, profit, jnp.array(False), {"served": served, "demand": demand}


def desk(waiting, overtime, event):
    """Up to three jobs come. One is done, and one more for each unit of overtime."""
    waiting = jnp.clip(waiting + event - 1 - overtime, 0, 15)
    return waiting, -1.0 * waiting, jnp.array(False), {"overtime": overtime}


def press(wear, action, event):
    """It is serviced, or runs slowly or fast. A failure ends the episode."""
    fails = (action > 0) & (event < wear + action - 4)
    worn = jnp.minimum(wear + action * (event % 2), 11)
    output = jnp.array([-2.0, 1.0, 1.6])[action]
    return jnp.where(action == 0, 0, worn), output, fails, {"failures": fails}


PROBLEMS = {
    "shop": Limited(
        *(shop, scipy.stats.binom.pmf(range(9), 8, 0.4), 21, 16, 20),
        rule=lambda stock: jnp.where(stock < 6, 9 - stock, 0),
        require="served / demand >= 0.95",
        slack=lambda metrics: metrics["served"] - 0.95 * metrics["demand"],
        least=0,
    ),
    "desk": Limited(
        *(desk, np.array([0.25, 0.35, 0.25, 0.15]), 16, 3, 30),
        rule=lambda waiting: jnp.where(waiting > 7, 1, 0),
        require="overtime <= 8",
        slack=lambda metrics: -metrics["overtime"],
        least=-8,
    ),
    "press": Limited(
        *(press, np.full(100, 0.01), 12, 3, 30),
        rule=lambda wear: jnp.where(wear > 2, 0, 1),
        require="P(failures > 0) <= 0.05",
        slack=lambda metrics: -1.0 * metrics["failures"],
        least=-0.05,
    ),
}
