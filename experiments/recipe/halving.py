"""Rollout policy iteration on common random numbers, with sequential halving.

In each state that the policy visits, all actions are rolled out on the same random numbers, the
worse half is dropped, and so on. A new network learns the winners. This is the scheme of Deep
Controlled Learning, as a candidate for the default recipe.
"""

import math

import jax
import jax.numpy as jnp

import cpi_jax
from cpi_jax._src.base.pytree import i32, take
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.samples import BLOCK, sample_states
from cpi_jax._src.gradients.cloning import typical_views
from cpi_jax._src.gradients.training import fit
from cpi_jax._src.policies.scored import Greedy

MOST_STATES = 2**14


class Halving(cpi_jax.choosers.Chooser):
    rollouts: int = 8  # For each action in the first stage. Every later stage doubles them.
    horizon: int = 20

    def choose(self, problem, policy, memory, meter, effort):
        actions, network = problem.num_actions, cpi_jax.MLP()
        stages = math.ceil(math.log2(actions))
        sizes = [-(-actions // 2**stage) for stage in range(stages)]
        cost = self.rollouts * self.horizon * sum(n * 2**k for k, n in enumerate(sizes))
        views, _, meter = typical_views(problem, policy, meter)
        count = i32(jnp.minimum(0.95 * effort / (cost + 1 / (1 - problem.discount)), MOST_STATES))
        states, meter = sample_states(problem, policy, meter, count, block=MOST_STATES)
        seen, live = jax.vmap(problem.view)(states.state), states.valid & ~states.ended

        def stage(number, carry):
            sums, alive, meter = carry
            repeats = self.rollouts * 2**number

            def add_block(block, carry):
                sums, meter = carry
                owner = jnp.minimum((block * BLOCK + jnp.arange(BLOCK)) // repeats, count)

                def launch(noise, index):
                    return Launch(
                        take(states.state, owner[index]), self.horizon, alive[owner[index]]
                    )

                size = jnp.minimum(count * repeats - block * BLOCK, BLOCK)
                episodes, meter = roll_out(
                    problem, policy, launch, meter, size, BLOCK, each_action=True, merge=False
                )
                return sums.at[owner].add(episodes.total, mode="drop"), meter

            sums, meter = jax.lax.fori_loop(
                0, -(-count * repeats // BLOCK), add_block, (sums, meter)
            )
            rank = jnp.argsort(jnp.argsort(jnp.where(alive, -sums, jnp.inf)))
            return sums, alive & (rank < (alive.sum(1, keepdims=True) + 1) // 2), meter

        start = jnp.zeros(seen.mask.shape), seen.mask & live[:, None], meter
        _, winners, meter = jax.lax.fori_loop(0, stages, stage, start)

        def loss(params, batch):
            scores = jax.vmap(network.scores, (None, 0))(params, batch[0])
            return -(batch[1] * jax.nn.log_softmax(scores)).sum(1).mean()

        key, meter = meter.split()
        one, other = jax.random.split(key)
        params = network.initial_params(one, views.observation, actions)
        batches = jax.random.randint(other, (1000, 256), 0, count)
        params = fit(loss, params, (seen.observation, winners), batches, 3e-3)
        return Greedy(network, params, actions), memory, meter
