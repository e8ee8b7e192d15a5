"""Default runs with integer vectors, items and memory, on two steps of few outcomes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax._src.policies.plans import plan_of

STATES, ACTIONS = 3, 4
RANDOM = np.random.default_rng(0)
ROWS = np.float32(RANDOM.normal(size=(STATES, ACTIONS, 2)))
# Of a reward, by the first state.
CHANCES = np.float32(RANDOM.uniform(0.2, 0.8, (STATES, ACTIONS)))
PROBLEMS = {
    "vector": {"num_actions": (2, 2), "observe": lambda s: jax.nn.one_hot(s[0], STATES)},
    "items": {"num_actions": ACTIONS, "observe": lambda s: jnp.asarray(ROWS)[s[0]]},
    "memory": {
        "num_actions": ACTIONS,
        "observe": lambda s: jnp.float32([s[0] * s[1], s[1]]),
        "memory": 2,
    },
}


def step(key, state, action):
    action = 2 * action[0] + action[1] if action.ndim else action
    paid = jax.random.uniform(key) < jnp.asarray(CHANCES)[state[0], action]
    return state.at[1].set(0), jnp.float32(paid), False


def restart(key):
    return jnp.array([jax.random.randint(key, (), 0, STATES), 1])


@functools.cache
def problem_of(kind):
    return cpi_jax.Problem(
        step=step, restart=restart, horizon=2, reward_range=(0, 1), **PROBLEMS[kind]
    )


def exact_return(kind, policy):
    """From each member's probabilities in NumPy, which share no code with the sampler in JAX."""
    plan, total = plan_of(policy, problem_of(kind).layout), 0.0

    def chances(state, time, memory):
        observation = np.asarray(PROBLEMS[kind]["observe"](np.array([state, 1 - time])))
        seen = plan.see(observation, time, None, memory)
        lists = [(m["weight"], plan.chances(m, seen).listed) for m in plan.members]
        return seen, sum(w * functools.reduce(np.outer, each).ravel() for w, each in lists)

    for state, action in itertools.product(range(STATES), range(ACTIONS)):
        memory = np.zeros((2, 3 + ACTIONS), np.float32)
        seen, first = chances(state, 0, memory)
        memory = (
            plan.remembering(memory, seen.inputs, np.array([action])) if plan.memory else memory
        )
        later = chances(state, 1, memory)[1] @ CHANCES[state]
        total += first[action] * (CHANCES[state, action] + later) / STATES
    return total


def one_run(kind, family, seed, delta):
    """Whether it is false, and claims a gain. An odd seed starts with little left to gain."""
    problem, cpi = problem_of(kind), cpi_jax.CPI(delta=delta)
    seed += 1000 * sum(map(ord, family))
    first = _trained(kind) if seed % 2 else None
    result = cpi_jax.solve(problem, cpi, init=first, budget=6e4, seed=seed)
    before = exact_return(kind, first) if first else 2 * CHANCES.mean()
    gain = exact_return(kind, result.policy) - before
    return not result.certificate.gain_at_least <= gain + 1e-6, result.certificate.updates > 0


@functools.cache
def _trained(kind):
    return cpi_jax.solve(problem_of(kind), budget=6e4).policy
