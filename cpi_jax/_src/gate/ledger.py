"""How δ is shared among the bounds of a run.

Each bound's share is set before its samples are drawn, and the shares never sum to more than δ. So
all the bounds hold at once with probability 1 − δ.
"""

from typing import Any

from cpi_jax._src.base.pytree import Scalar, f32

SCHEDULE_OFFSET = 16


def unspent(delta: Scalar, bounds: Any) -> Any:
    """What is left of δ after so many bounds."""
    return delta * SCHEDULE_OFFSET / (f32(bounds) + SCHEDULE_OFFSET)


def share_of(delta: Scalar, index: Any) -> Any:
    """The part of δ for bound number `index`, from 0: the fall in `unspent`."""
    return unspent(delta, index) / (f32(index) + SCHEDULE_OFFSET + 1)
