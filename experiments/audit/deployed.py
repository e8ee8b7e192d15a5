"""Requirements that a candidate just misses, and scenarios on which it only seems to gain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax

# The candidate pays more. Each figure of its two steps lies just on the wrong side of the limit.
MISSED = (
    "late <= 0.599",
    "late <= baseline + 0.399",
    "on_time / jobs >= 0.8501",
    "on_time / jobs >= baseline - 0.0499",
    "P(late > 0) <= 0.509",
    "P(late > 0) <= baseline + 0.319",
)
MET = "on_time / jobs >= 0.8"


def careful(observation):
    return 0


def hasty(observation):
    return 1


@functools.cache
def desk():
    """Haste takes on two jobs for one, and makes one of them late with the chance 0.3, for 0.1."""

    def step(key, state, action):
        late, jobs = jax.random.bernoulli(key, jnp.array([0.1, 0.3])[action]), 1 + action
        return state, 1.0 * action, False, {"late": late, "jobs": jobs, "on_time": jobs - late}

    return cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=2, horizon=2)


def required(family, seed, delta):
    """Whether it is false, and claims anything. One run in seven has a limit that is met."""
    text = (*MISSED, MET)[seed // 3 % 7]  # Each change of limit compiles again.
    terms = {"budget": 2e4, "delta": delta, "seed": seed + 1000 * sum(map(ord, family))}
    found = cpi_jax.certify(desk(), hasty, baseline=careful, require=text, **terms)
    (limit,) = found.certificate.requirements
    return limit.after.verdict == ("broken" if text == MET else "met"), found.verdict == "better"


@functools.cache
def market(count):
    def step(key, day, action):
        return day, action * jnp.clip(day + 0.1 * jax.random.normal(key), -3, 3), True

    terms = {"num_actions": 2, "horizon": 1, "scenarios": np.zeros(count, np.float32)}
    return cpi_jax.Problem(step=step, restart=lambda key, day: day, **terms)


def held_out(family, seed, delta):
    """New days are ±1 about a mean of 0, or in one run of three, of 2. An odd seed has few."""
    count, mean = (600, 90)[seed % 2], 2 * (seed % 3 == 0)
    days = mean + np.random.default_rng([seed, *map(ord, family)]).uniform(-1, 1, count)
    problem = market(count)._replace(scenarios=np.float32(days))
    found = cpi_jax.certify(problem, hasty, baseline=careful, budget=1e5, delta=delta, seed=seed)
    gain, won = found.certificate.gain_at_least, found.certificate.share_won_at_least or 0
    return gain > mean or won > (1 if mean else 0.5), gain > 0 or won > 0.5
