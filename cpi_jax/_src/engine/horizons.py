"""How many steps a discounted rollout takes."""

from typing import Any

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.noise import MAX_TIME
from cpi_jax._src.base.pytree import Scalar, f32, i32
from cpi_jax._src.world.mdp import MDP


def horizon_for(problem: MDP, tail: Scalar) -> Any:
    """The least H with γᴴ ≤ `tail`."""
    return i32(xp.clip(xp.ceil(xp.log(f32(tail)) / xp.log(f32(problem.discount))), 1, MAX_TIME))


def horizon_after(problem: MDP, samples: Any) -> Any:
    """No bound from n samples is narrower than about 10/n of the range; cut well below that."""
    return horizon_for(problem, xp.maximum(0.25 / xp.maximum(f32(samples), 1), 1e-7))
