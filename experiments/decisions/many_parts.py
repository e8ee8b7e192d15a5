"""Twenty parts of ten choices beside one: python -m experiments.decisions.many_parts"""

import resource
import time

import jax
import jax.numpy as jnp

import cpi_jax

BUDGET = 2e6


def shops(parts):
    def step(key, stock, order):
        left = jnp.minimum(stock + order, 20) - jax.random.randint(key, (parts,), 0, 8)
        return jnp.maximum(left, 0), jnp.maximum(left, -4 * left).mean(), False

    terms = {"num_actions": (10,) * parts, "discount": 0.9, "costs": True}
    return cpi_jax.Problem(step=step, restart=lambda key: jnp.zeros(parts, jnp.int32), **terms)


def seconds(parts):
    """Of a second run, which compiles nothing."""
    problem = shops(parts)
    cpi_jax.solve(problem, budget=BUDGET)
    began = time.process_time()
    result = cpi_jax.solve(problem, budget=BUDGET, seed=1)
    took = time.process_time() - began
    print(f"{parts} parts: {took:.1f} s, saving {result.start_gain:.1f}")
    return took


if __name__ == "__main__":
    ratio, peak = seconds(1) / seconds(20), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Speed ratio {ratio:.2f}, peak memory {peak / 1e3:.0f} MB")
