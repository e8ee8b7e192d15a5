"""A clone of a rule, beside a correction to it: python -m experiments.tuning.corrections

For the correction, the rule is made part of the simulator: the network sees the rule's action, and
its own is added to that. Both are default runs. The tanks need target-gym.
"""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax import catalog
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "corrections.csv"
REACH = 0.1  # Of the range of actions: the largest correction.


def supply():
    problem = catalog.serial_chain()
    rule = catalog.usual_rule(problem)
    return problem, rule, lambda seen, memory: (rule(seen), memory), ()


def tanks():
    from target_gym.experts.pid import pid_update

    from experiments.environments.plants import plant

    def loop(pid, seen, memory):
        error = seen[pid.setpoint_index] - seen[pid.state_index]
        gains = pid.Kp, pid.Ki, pid.Kd, pid.dt, pid.action_min, pid.action_max
        action, *memory = pid_update(error, *memory, *gains, jnp)
        return action, jnp.stack(memory)

    def traced(seen, memory):
        each = zip((rule.pid1, rule.pid2), [seen] * 2, memory, strict=True)
        return tuple(map(jnp.stack, zip(*(loop(*x) for x in each), strict=True)))

    problem, rule = plant("four_tank")
    return problem, rule, traced, jnp.zeros((2, 2))


def corrected(problem, rule, memory):
    """Its state is the problem's, the rule's action there, and the rule's memory after that."""
    observe, (low, high) = problem.observe or (lambda x: x), np.array(problem.action_range)

    def asked(state, memory):
        return state, *rule(observe(state), memory)

    def step(key, state, correction):
        action = jnp.clip(state[1] + correction * REACH * (high - low), low, high)
        after, reward, terminated = problem.step(key, state[0], action)
        return asked(after, state[2]), reward, terminated

    terms = "average", "costs", "horizon", "time_limit"
    return cpi_jax.Problem(
        step=step,
        restart=lambda key: asked(problem.restart(key), memory),
        observe=lambda state: (observe(state[0]), state[1]),
        action_range=(-np.ones_like(low), 1),
        **{name: getattr(problem, name) for name in terms},
    )


def one_run(make, budget, start):
    problem, rule, traced, memory = make()
    if start == "correction":
        problem = corrected(problem, traced, memory)
        rule = lambda seen: jnp.zeros_like(seen[1])  # noqa: E731
    result = cpi_jax.solve(problem, init=rule, budget=budget, seed=10)
    return {"gain": result.start_gain, "bound": result.certificate.gain_at_least}


if __name__ == "__main__":
    for make, budget in ((tanks, 5e6), (supply, 3e7)):
        for start in ("correction", "clone"):
            key = {"task": make.__name__, "start": start}
            record(RESULTS, key, functools.partial(one_run, make, budget, start))
