"""What a simulator and a policy do in a few seeded steps, to recognise them after an upgrade.

Saved checkpoints and sweeps hold these numbers. So their order, their keys and the random words
behind them are part of format version 1, and must stay as they are when the samplers change.
"""

from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.base.noise import LENGTH, Noise, happens, split
from cpi_jax._src.base.pytree import f32, select, without_key_type
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.world.problem import Problem

LANES, STEPS = 256, 8


@jax.jit
def behaviour(problem: Problem, policy: Policy) -> jax.Array:
    """The mean and the mean size of each array that the steps give, and of each setting."""
    first, act = Noise.of(split(jax.random.key(0))[0], jnp.arange(LANES)), policy.sampler()
    restart = jax.vmap(problem.with_restart(0.5).draw_restart)

    def step(carry: tuple[Any, jax.Array], time: jax.Array) -> Any:
        noise = first.after(time)
        state = select(carry[1], restart(noise), carry[0])
        view = problem.views(state, None if problem.season is None else noise.time)
        action = act(noise, view)
        successor, reward, ended = jax.vmap(problem.transition)(noise, state, action)
        last = ended | happens(noise.word(LENGTH), 1 - f32(problem.discount))
        seen = state, action, reward, successor, ended, last, view.observation, view.mask
        return (successor, last), seen

    start = restart(first), jnp.ones(LANES, bool)
    _, seen = jax.lax.scan(step, start, jnp.arange(STEPS, dtype=jnp.int32))
    settings = problem.discount, problem.start_share, problem.reward_range, problem.return_range
    leaves = [f32(without_key_type(x)) for x in jax.tree.leaves((seen, settings)) if jnp.size(x)]
    return jnp.nan_to_num(f32([(leaf.mean(), abs(leaf).mean()) for leaf in leaves])).ravel()
