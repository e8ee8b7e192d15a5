"""Models, and a dense NumPy solver that shares no code with the package."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax._src.app.runs.storage import code_in
from cpi_jax._src.engine.returns import Draw, Source, sample_returns
from cpi_jax._src.policies.coerce import as_policy
from cpi_jax._src.policies.mixture import Mixture

SAVED = Path(__file__).parent / "saved" / "v1"


def from_dense(transitions, rewards, discount, **options):
    """A table from P[s, a, s′] and r[s, a]."""
    state, action, successor = np.nonzero(transitions)
    probability, reward = transitions[state, action, successor], rewards[state, action]
    return cpi_jax.tabular(
        state, action, successor, probability, reward, discount=discount, **options
    )


def random_dense(seed, states=6, actions=3):
    random = np.random.default_rng(seed)
    transitions = random.dirichlet(np.full(states, 0.5), (states, actions))
    policy = random.dirichlet(np.ones(actions), states)
    return transitions, random.uniform(-1, 2, (states, actions)), policy


def dense_truth(transitions, rewards, policy, discount, restart):
    """V, Q and d."""
    system = np.eye(len(policy)) - discount * np.einsum("sa,sat->st", policy, transitions)
    values = np.linalg.solve(system, (policy * rewards).sum(1))
    occupancy = (1 - discount) * np.linalg.solve(system.T, restart)
    return values, rewards + discount * transitions @ values, occupancy


def awkward_table(discount=0.8):
    """Masks, rewards of both signs, transitions that end, and a state that is only a successor."""
    outcomes = [
        ("a", "go", "b", 0.5, 1.0, False),
        ("a", "go", "b", 0.2, -2.0, False),
        ("a", "go", "c", 0.3, 0.0, False),
        ("a", "rest", "a", 1.0, -0.1, False),
        ("b", "go", "c", 0.9, 0.5, False),
        ("b", "go", "end", 0.1, -3.0, False),
        ("b", "quit", "a", 1.0, 0.4, True),
        ("c", "go", "a", 1.0, 0.0, False),
        ("c", "quit", "end", 1.0, 2.0, False),
        ("c", "rest", "c", 1.0, 0.7, False),
    ]
    return cpi_jax.tabular(*zip(*outcomes, strict=True), discount=discount, start=[1, 0, 0, 0])


def score(table, policy):
    """0 for the uniform policy and 1 for an optimal one, from the start distribution."""
    values = cpi_jax.exact.values(table, None), cpi_jax.exact.optimum(table).values
    uniform, best = (table.start @ each for each in values)
    return (table.start @ cpi_jax.exact.values(table, policy) - uniform) / (best - uniform)


def restart_return(table, policy):
    return table.restart_distribution() @ cpi_jax.exact.values(table, policy)


def sample(problem, policy, count, length, limit=10**9, averaged=False, key=None):
    """One block of returns from μ."""
    key, problem = jax.random.key(0) if key is None else key, problem.frozen()
    draw = Draw(Source(problem.start_share), key, 0, count, limit, length, averaged)
    policy = as_policy(problem, policy)
    return jax.jit(lambda: sample_returns(problem, policy, draw, 4096, 128))()


def holds(estimate, truth):
    return bool(np.all((estimate.low <= truth) & (truth <= estimate.high)))


def constant(action, observation):
    return action


def always(action, actions=2):
    return cpi_jax.FunctionPolicy(constant, actions, jnp.int32(action))


def mixture(first, steps, capacity=3):
    policy = Mixture.of(first, always(0, first.action_count), capacity)
    for action, alpha in steps:
        policy = policy.mixed(always(action, first.action_count), jnp.float32(alpha))
    return policy


def walk_step(key, state, action):
    """A slippery walk on 0..5 that pays 1 for reaching 5. `walk_table` is the same process."""
    move = jnp.where(jax.random.bernoulli(key, 0.8), 1, -1) * (2 * action - 1)
    position = jnp.clip(state["position"] + move, 0, 5)
    return {"position": position}, jnp.where(position == 5, 1.0, -0.05), position == 5


def walk_restart(key):
    return {"position": jax.random.randint(key, (), 0, 5)}


def walk_start(key):
    return {"position": 0}


def walk(**changes):
    options = {"step": walk_step, "restart": walk_restart, "start": walk_start}
    options |= {"num_actions": 2, "reward_range": (-0.05, 1), "discount": 0.9, "start_share": 0}
    return cpi_jax.Problem(**options | changes)


def walk_table():
    outcomes = [
        (state, action, after, chance, 1.0 if after == 5 else -0.05)
        for state in range(5)
        for action in (0, 1)
        for sign, chance in [(1, 0.8), (-1, 0.2)]
        for after in [max(state + sign * (2 * action - 1), 0)]
    ]
    return cpi_jax.tabular(*zip(*outcomes, strict=True), discount=0.9, start=np.eye(6)[0])


def on_walk_table(policy):
    return np.array([policy.probabilities({"position": state}) for state in range(6)])


def mostly_left(state):
    return jnp.array([0.7, 0.3])


def load_saved(name):
    return cpi_jax.load(SAVED / name, code=dict.fromkeys(code_in(SAVED / name), mostly_left))


def shops(**changes):
    """Three shops each order what they see is wanted. The last cannot order more than that."""

    def step(key, wanted, orders):
        return restart(key), -abs(orders - wanted).sum() / 10, False

    def restart(key):
        return jax.random.randint(key, (3,), 0, jnp.array([5, 40, 3]))

    def allowed(wanted):
        return jnp.ones(5, bool), jnp.ones(40, bool), jnp.arange(3) <= wanted[2]

    terms = {"num_actions": (5, 40, 3), "horizon": 4, "reward_range": (-4.5, 0)}
    return cpi_jax.Problem(step=step, restart=restart, action_mask=allowed, **terms | changes)


def packing(items=12, **changes):
    """Take three items. Each is worth the product of its two numbers."""

    def step(key, state, item):
        after = state | {"left": state["left"].at[item].set(False)}
        return after, state["items"][item].prod(), False

    def restart(key):
        return {"items": jax.random.uniform(key, (items, 2)), "left": jnp.ones(items, bool)}

    terms = {"num_actions": items, "horizon": 3, "reward_range": (0, 1)}
    return cpi_jax.Problem(
        step=step, restart=restart, action_mask=lambda state: state["left"], **terms | changes
    )
