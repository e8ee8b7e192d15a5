"""From a simulator and today's rule to a certified better policy.

    python experiments/own_simulator.py

or through the command:

    cpi-jax solve experiments/own_simulator.py:workshop \\
        --init experiments/own_simulator.py:service_when_worn

A machine works through a queue of jobs and wears as it does. A worn machine breaks more often.
Today it is serviced at a fixed level of wear, however long the queue is.
"""

import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp

import cpi_jax

WAIT, WORK, SERVICE = range(3)
LONGEST_QUEUE, WAITING_COST, SERVICE_COST, BREAKDOWN_COST = 10, 0.2, 1.0, 6.0


class Workshop(NamedTuple):
    queue: jax.Array
    wear: jax.Array  # From 0, new, to 1.


def step(key, state, action):
    arrival, strain, luck = jax.random.uniform(key, (3,))
    working = action == WORK
    breaks = working & (luck < 0.6 * state.wear**2)
    queue = state.queue - (working & ~breaks) + (arrival < 0.55)
    wear = jnp.minimum(state.wear + working * 0.2 * strain, 1.0)
    wear = jnp.where(breaks | (action == SERVICE), 0.0, wear)
    cost = WAITING_COST * state.queue + SERVICE_COST * (action == SERVICE) + BREAKDOWN_COST * breaks
    return Workshop(jnp.minimum(queue, LONGEST_QUEUE), wear), -cost, False


def restart(key):
    """Anywhere that a policy might go, not only where today's rule does."""
    queue, wear = jax.random.uniform(key, (2,))
    return Workshop((queue * (LONGEST_QUEUE + 1)).astype(int), wear)


def workshop():
    return cpi_jax.Problem(
        step=step,
        restart=restart,
        start=lambda key: Workshop(jnp.array(0), jnp.array(0.0)),
        action_mask=lambda state: jnp.array([True, state.queue > 0, True]),
        num_actions=3,
        reward_range=(-WAITING_COST * LONGEST_QUEUE - BREAKDOWN_COST, 0.0),
        discount=0.95,
    )


def service_when_worn(state):
    return jnp.where(state.wear > 0.7, SERVICE, jnp.where(state.queue > 0, WORK, WAIT))


def main(budget=2e7):
    problem = workshop()
    result = cpi_jax.solve(problem, init=service_when_worn, budget=budget)
    print(result.certificate)
    print("Gain from the start state: {:.2f} to {:.2f}".format(*result.start_gain_interval))

    with tempfile.TemporaryDirectory() as folder:
        cpi_jax.save(result, folder)
        policy = cpi_jax.load(folder, code={"policy": service_when_worn}).policy
    for queue in (0, 1, 8):
        state = Workshop(jnp.array(queue), jnp.array(0.4))
        chances = policy.probabilities(state, problem.action_mask(state))
        print(f"Wear 0.4, queue {queue}: wait, work, service = {chances}")
    return result


if __name__ == "__main__":
    main()
