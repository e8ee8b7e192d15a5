"""Whether two problems, each with a first policy, are the same: for resuming on the right one."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.pytree import f32
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.problem.table import TabularMDP
from cpi_jax._src.sampling.meter import Meter
from cpi_jax._src.sampling.trajectories import Walkers, sample_trajectories

Digest = str | list[float]

LANES, LENGTH = 256, 8


def digest_of(problem: MDP, first: Policy) -> Digest:
    """A hash of a table. A simulator's code cannot be hashed, so a summary of what it does."""
    if not isinstance(problem, TabularMDP):
        return np.asarray(_behaviour(problem, first), np.float64).tolist()
    digest = hashlib.sha256(repr((problem.states, problem.actions)).encode())
    digest.update(np.append(problem.pair, problem.destination).astype(np.int32).tobytes())
    numbers = problem.probability, problem.reward, problem.start, problem.restart, problem.features
    for array in (*numbers, as_table(problem, first), problem.discount, problem.start_share):
        digest.update(np.asarray(0 if array is None else array, np.float32).tobytes())
    return digest.hexdigest()


def same_digest(one: Digest, other: Digest) -> bool:
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return one == other
    return np.allclose(one, other, rtol=1e-4, atol=0)  # Devices round differently.


@jax.jit
def _behaviour(problem: MDP, policy: Policy) -> jax.Array:
    meter = Meter.of(jax.random.key(0), LANES * LENGTH)
    walkers = Walkers.of(problem, LANES)
    taken = sample_trajectories(problem.with_restart(0.5), policy, walkers, meter, LANES, LENGTH)[0]
    views = jax.vmap(jax.vmap(problem.view))(taken.state)
    leaves = jax.tree.leaves((taken, views, problem))
    return jnp.stack([jnp.nan_to_num(abs(f32(leaf)).mean()) for leaf in leaves])
