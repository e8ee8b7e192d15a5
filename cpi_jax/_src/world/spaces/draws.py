"""Drawing an action from its probabilities, with one random word."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cpi_jax._src.base.kernels import gather
from cpi_jax._src.base.pytree import i32

SCALE = 2**30
NO_ACTION = 2**30  # What a broken policy draws. Every problem reports it as a fault.


def cumulative_shares(probabilities: jax.Array) -> jax.Array:
    """Running sums along the last axis, as integers that end at exactly `SCALE`.

    In integers an entry of probability 0 keeps a share of exactly 0, however sums are ordered.
    """
    shares = i32(jnp.round(probabilities / probabilities.sum(-1, keepdims=True) * SCALE))
    largest = jnp.arange(shares.shape[-1]) == shares.argmax(-1)[..., None]
    return i32(jnp.cumsum(shares + largest * (SCALE - shares.sum(-1, keepdims=True)), axis=-1))


def draw_from(probabilities: jax.Array, word: jax.Array) -> jax.Array:
    """One draw by inversion, or `NO_ACTION` if the probabilities are not usable."""
    drawn = (cumulative_shares(probabilities) <= i32(word >> 2)).sum()
    return i32(jnp.where(probabilities.sum() > 0, drawn, NO_ACTION))


def row_sampler(table: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`(row, word) -> column`: the same draw as `draw_from`, by bisection in a prepared table."""
    levels = (table.shape[1] - 1).bit_length()
    padding = (0, 0), (0, 2**levels - table.shape[1])
    bounds = jnp.pad(cumulative_shares(table), padding, constant_values=SCALE).ravel()

    def draw(row: jax.Array, word: jax.Array) -> jax.Array:
        position, point = row << levels, i32(word >> 2)
        for level in reversed(range(levels)):
            beyond = gather(bounds, position + (2**level - 1)) <= point
            position += i32(beyond) << level
        return position - (row << levels)

    return draw
