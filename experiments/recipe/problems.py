"""Small simulators of stock, queues and maintenance, each with a rule and an exact table.

Each rule is the best of a family that people use. `TUNING` is for choosing the default recipe,
and `HELD_OUT` only for reporting on it. `python -m experiments.recipe.problems` lists them.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import cpi_jax


@dataclass(frozen=True)
class Small:
    """States are integer vectors below `shape`, and a step meets one of finitely many events."""

    shape: tuple[int, ...]
    actions: int
    chances: np.ndarray  # Of each event. With several axes, the event is one index for each.
    dynamics: Callable  # (state, action, event) -> (state, cost)
    family: Callable  # (setting, state) -> action
    settings: list
    start: tuple[int, ...]
    discount: float

    def outcome(self, state, action, event):
        after, cost = self.dynamics(state, action, jnp.unravel_index(event, self.chances.shape))
        return jnp.asarray(after, jnp.int32), -jnp.float32(cost)

    @functools.cached_property
    def states(self):
        return np.indices(self.shape, np.int32).reshape(len(self.shape), -1).T

    @functools.cached_property
    def table(self):
        sizes = len(self.states), self.actions, self.chances.size
        state, action, event = np.indices(sizes).reshape(3, -1)
        after, reward = jax.jit(jax.vmap(self.outcome))(self.states[state], action, event)
        after = np.ravel_multi_index(np.asarray(after).T, self.shape)
        start = (self.states == self.start).all(1)
        columns = state, action, after, self.chances.ravel()[event], reward
        return cpi_jax.tabular(*columns, discount=self.discount, start=start).with_restart("mixed")

    @functools.cached_property
    def problem(self):
        edges = np.round(self.chances.cumsum()[:-1] * (2**32 - 1)).astype(np.uint32)

        def step(key, state, action):
            event = (jax.random.bits(key, dtype=jnp.uint32) > edges).sum()
            return *self.outcome(state, action, event), False

        return cpi_jax.Problem(
            step=step,
            restart=lambda key: jax.random.randint(
                key, (len(self.shape),), 0, np.array(self.shape)
            ),
            start=lambda key: jnp.array(self.start, jnp.int32),
            num_actions=self.actions,
            reward_range=(np.nanmin(self.table.reward), np.nanmax(self.table.reward)),
            discount=self.discount,
        ).with_restart("mixed")

    @functools.cached_property
    def rule(self):
        def value(setting):
            actions = jax.vmap(functools.partial(self.family, setting))(self.states)
            return self.returns(np.eye(self.actions)[np.asarray(actions, int)])[0]

        best = max(self.settings, key=value)
        return lambda state: jnp.int32(self.family(best, state))

    @functools.cached_property
    def optimum(self):
        return self.returns(cpi_jax.exact.optimum(self.table).policy)

    def returns(self, policy):
        """The exact J_μ and J_D of a rule, a `Policy` or a table of probabilities."""
        if callable(policy):
            policy = cpi_jax.FunctionPolicy(policy, self.actions)
        if isinstance(policy, cpi_jax.Policy):
            policy = np.asarray(jax.vmap(policy.probabilities)(self.states))
        values = cpi_jax.exact.values(self.table, policy)
        return np.array([self.table.restart_distribution() @ values, self.table.start @ values])


def poisson(mean, most):
    return np.diff(stats.poisson.cdf(np.arange(most), mean), prepend=0, append=1)


def coins(*chances):
    return functools.reduce(np.multiply.outer, [np.array([1 - p, p]) for p in chances])


def grid(*axes):
    return list(itertools.product(*axes))


def batch_ordering():
    """Stock with backlog and a fixed cost for each order, which takes a period. Rule: (r, Q)."""

    def dynamics(state, order, event):
        net = jnp.clip(state[0] - 8 + state[1] - event[0], -8, 19)
        return [net + 8, order], jnp.maximum(net, -5 * net) + 8 * (order > 0)

    def family(setting, state):
        return setting[1] * (state.sum() - 8 <= setting[0])

    settings = grid(range(2, 9), range(4, 11))
    return Small((28, 11), 11, poisson(3, 10), dynamics, family, settings, (14, 0), 0.95)


def admission():
    """A link takes cheap and dear calls, which end at different rates. Rule: trunk reservation."""

    def dynamics(state, admit, event):
        calls = state - (event[1] < state * np.array([1, 3]))
        taken = (jnp.arange(2) == event[0]) & jnp.array([admit, 1], bool) & (calls.sum() < 8)
        return calls + taken, -(taken * np.array([2.0, 3.0])).sum() + 0.04 * calls[0] ** 2

    chances = np.outer([0.45, 0.5, 0.05], np.full(30, 1 / 30))
    return Small((9, 9), 2, chances, dynamics, lambda n, s: s.sum() < n, range(9), (0, 0), 0.98)


def routing():
    """Jobs go to one of three servers of unequal speed. Rule: the shortest queue, with offsets."""

    def dynamics(state, server, event):
        queues = state + event[0] * (jnp.arange(3) == server)
        lost = (queues > 7).sum()
        queues = jnp.maximum(jnp.minimum(queues, 7) - jnp.array(event[1:]), 0)
        return queues, queues.sum() + 10 * lost

    def family(setting, state):
        return (state + np.array([0, *setting])).argmin()

    chances, settings = coins(0.8, 0.55, 0.25, 0.1), grid(range(2), range(2))
    return Small((8, 8, 8), 3, chances, dynamics, family, settings, (0, 0, 0), 0.97)


def shared_setup():
    """Three parts wear, and one visit can replace several. Rule: each at a level of wear."""

    def dynamics(wear, choice, event):
        replaced = (choice >> jnp.arange(3)) & 1
        after = jnp.minimum(wear * (1 - replaced) + jnp.array(event), 6)
        return after, 6 * (choice > 0) + 2 * replaced.sum() + 12 * (after == 6).any()

    def family(level, wear):
        return ((wear >= level) << jnp.arange(3)).sum()

    return Small((7, 7, 7), 8, coins(0.5, 0.4, 0.3), dynamics, family, range(7), (0, 0, 0), 0.95)


def perishable():
    """Stock keeps for three periods, and the freshest sells first. Rule: base stock."""

    def dynamics(stock, order, event):
        shelf = jnp.array([order, *stock])  # Freshest first.
        left = jnp.clip(shelf.cumsum() - event[0], 0, shelf)
        short = jnp.maximum(event[0] - shelf.sum(), 0)
        return left[:2], 2 * order + 7 * short + 3 * left[2] + 0.3 * left[:2].sum()

    def family(level, stock):
        return jnp.clip(level - stock.sum(), 0, 8)

    return Small((9, 9), 9, poisson(4, 11), dynamics, family, range(3, 12), (0, 0), 0.95)


def joint_orders():
    """Two products share the cost of a delivery. Rule: an (s, S) rule for each."""

    def dynamics(stock, choice, event):
        order = 3 * jnp.array(jnp.divmod(choice, 3))
        net = jnp.minimum(stock + order, 11) - jnp.array(event)
        delivery = 7 * (choice > 0) + (order > 0).sum()
        return jnp.maximum(net, 0), delivery + jnp.maximum(0.5 * net, -6 * net).sum()

    def family(setting, stock):
        packs = jnp.clip((setting[2] - stock) // 3, 0, 2) * (stock <= np.array(setting[:2]))
        return 3 * packs[0] + packs[1]

    chances, settings = np.outer(poisson(2, 6), poisson(1.2, 5)), grid(range(4), range(3), (6, 9))
    return Small((12, 12), 9, chances, dynamics, family, settings, (6, 6), 0.95)


def polling():
    """One server tends two queues, and loses a period by moving. Rule: empty one, then move."""

    def dynamics(state, place, event):
        served = (jnp.arange(2) == place) * (place == state[2]) * event[2]
        queues = jnp.maximum(state[:2] - served, 0) + jnp.array(event[:2])
        lost, queues = (queues > 9).sum(), jnp.minimum(queues, 9)
        return [*queues, place], (queues * np.array([2, 1])).sum() + 8 * lost

    def family(waiting, state):
        here, there = state[state[2]], state[1 - state[2]]
        return state[2] ^ ((here == 0) & (there >= waiting))

    chances = coins(0.25, 0.3, 0.85)
    return Small((10, 10, 2), 2, chances, dynamics, family, range(1, 4), (0, 0, 0), 0.97)


def tandem():
    """Two stations in a line, each slow or, at a price, fast. Rule: fast above a queue length."""

    def dynamics(queues, choice, event):
        fast = jnp.array(jnp.divmod(choice, 2))
        done = (jnp.array(event[1:]) <= fast) & (queues > 0)
        moved = done[0] & (queues[1] < 9)
        first = queues[0] - moved + event[0]
        after = jnp.array([jnp.minimum(first, 9), queues[1] + moved - done[1]])
        return after, 0.3 * after[0] + 0.9 * after[1] + 2 * fast.sum() + 6 * (first > 9)

    def family(length, queues):
        return 2 * (queues[0] >= length) + (queues[1] >= length)

    speeds = np.array([0.35, 0.4, 0.25])  # Done either way, only if fast, or not at all.
    chances = np.einsum("a,b,c->abc", [0.55, 0.45], speeds, speeds)
    return Small((10, 10), 4, chances, dynamics, family, range(1, 9), (0, 0), 0.95)


def buffered_machine():
    """A machine wears as it fills a buffer, and repairs take time. Rule: repair at a wear."""

    def dynamics(state, action, event):  # Rest, make or repair. A wear of 7 is broken, 8 in repair.
        wear, stock = state
        making, mending = (action == 1) & (wear < 7), (action == 2) | (wear == 8)
        net = jnp.minimum(stock + 2 * making, 12) - event[0]
        worn = jnp.where(mending, 8 * (1 - event[2]), wear + making * event[1])
        cost = jnp.maximum(0.2 * net, -6 * net) + (mending & (wear < 8)) * (3 + 7 * (wear == 7))
        return [worn, jnp.maximum(net, 0)], cost

    def family(setting, state):
        return jnp.where(state[0] >= setting[0], 2, state[1] < setting[1])

    chances = np.multiply.outer([0.2, 0.5, 0.3], coins(0.5, 0.4))
    settings = grid(range(3, 8), range(3, 12))
    return Small((9, 13), 3, chances, dynamics, family, settings, (0, 4), 0.97)


def furnace():
    """Fast work heats a furnace, and a hot one may, rarely, burn down. Rule: rest above a heat."""

    def dynamics(heat, speed, event):
        after = jnp.clip(heat[0] + speed + event[0] - 2, 0, 9)
        fire = (after >= 8) * event[1]
        return [after * (1 - fire)], 30_000 * fire - speed

    def family(limit, heat):
        return 2 * (heat[0] < limit)

    chances = np.multiply.outer([0.2, 0.6, 0.2], coins(1e-4))
    return Small((10,), 3, chances, dynamics, family, range(1, 9), (0,), 0.95)


TUNING = {make.__name__: make for make in (batch_ordering, admission, routing, shared_setup)}
HELD_OUT = {
    make.__name__: make for make in (perishable, joint_orders, polling, tandem, buffered_machine)
}

if __name__ == "__main__":
    for name, make in (TUNING | HELD_OUT).items():
        small = make()
        rule, uniform = small.returns(small.rule), small.returns(None)
        width = float(small.problem.return_width())
        print(f"{name}: uniform {uniform}, rule {rule}, optimum {small.optimum}, range {width:.0f}")
