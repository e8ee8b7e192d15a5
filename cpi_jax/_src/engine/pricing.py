"""How requirements reach a learner: as payments, added to the rewards of its trajectories."""

from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.engine.returns import parts_of
from cpi_jax._src.world.mdp import MDP


def blank_totals(problem: MDP, lanes: int) -> jax.Array | None:
    """`[lanes, metrics + 1]`: the sums so far in each episode, the reward's last."""
    shape = lanes, len(problem.metrics) + 1
    return jnp.zeros(shape, jnp.float32) if problem._requirements else None


def priced(
    problem: MDP, reward: jax.Array, metrics: jax.Array | None, last: jax.Array, totals: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`[time, lanes]` rewards with their payments, and the totals that follow.

    A step is paid for the change that it makes to its episode's excess, so that the step which
    makes an episode a bad one pays for that at once.
    """
    assert problem._prices is not None
    price, level, weight = problem._prices

    def worth(totals: jax.Array) -> jax.Array:
        parts = parts_of(problem, totals[:, :-1].T, totals[:, -1])
        each = zip(problem._requirements, parts, level, strict=True)
        return price @ jnp.stack([one.excess(own, limit) for one, own, limit in each])

    def step(before: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        after = before + weight * now[0]
        return jnp.where(now[1][:, None], 0, after), (worth(after) - worth(before)) / weight

    added = reward[..., None] if metrics is None else jnp.dstack([metrics, reward])
    totals, payments = jax.lax.scan(step, totals, (added, last))
    return reward + payments, totals
