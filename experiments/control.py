"""The default recipe on well-known tasks: python -m experiments.control [NAME ...]"""

import sys

import numpy as np

import cpi_jax
from cpi_jax import catalog


def control(name, horizon, seeds=1):
    problem = cpi_jax.from_gymnax(name, discount=0.99).with_restart("mixed")
    return problem, None, 1e7, seeds, {"horizon": horizon, "rollouts": 1000}, 1


# The problem, first policy, budget, seeds, how it is evaluated, and what that is divided by.
TASKS = {
    "mountain-car": lambda: control("MountainCar-v0", 200, seeds=5),
    "cart-pole": lambda: control("CartPole-v1", 500),
    "acrobot": lambda: control("Acrobot-v1", 500),
    "lost-sales": lambda: (
        *(catalog.lost_sales().with_restart("mixed"), catalog.base_stock(25), 5e7, 1),
        *({"horizon": 5000, "rollouts": 1000}, -5000),
    ),
    "corridor": lambda: (
        *(catalog.corridor().with_restart("start"), np.array([[0.95, 0.05]] * 4), 1e7, 1),
        *({}, 1),
    ),
}

if __name__ == "__main__":
    print("| Problem | Seed | Steps | Result | Certified gain |\n" + "|---" * 5 + "|")
    for name in sys.argv[1:] or TASKS:
        problem, first, budget, seeds, judging, scale = TASKS[name]()
        for seed in range(seeds):
            result = cpi_jax.solve(problem, init=first, budget=budget, seed=seed)
            judged = problem.with_discount(1) if judging else problem
            value = cpi_jax.evaluate(judged, result.policy, **judging).start_return / scale
            proved = result.certificate.gain_at_least
            print(f"| {name} | {seed} | {budget:.0e} | {value:.3f} | {proved:.2f} |", flush=True)
