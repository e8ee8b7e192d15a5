"""Dense ReLU layers."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.base.kernels import on_cpu
from cpi_jax._src.base.noise import hashed

Layers = list[dict[str, Any]]

EXACT = "highest"  # In TF32 the policy that is tested could differ from the one that is used.
WIDEST = 1024  # Columns. A CPU would share a wider product among threads, which costs more time.


def random_layers(key: jax.Array, widths: list[int], last_gain: float = 0.01) -> Layers:
    shapes = list(itertools.pairwise(widths))
    # One draw for all layers: each use of the generator adds to the compile time.
    sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in shapes]
    noise = jax.random.uniform(hashed(key), (sum(sizes),), jnp.float32, -1, 1)
    pieces = jnp.split(noise, list(itertools.accumulate(sizes[:-1])))
    layers = []
    for depth, ((fan_in, fan_out), piece) in enumerate(zip(shapes, pieces, strict=True), 1):
        gain = last_gain if depth == len(shapes) else 1.0
        block = gain * piece.reshape(fan_in + 1, fan_out) / fan_in**0.5
        layers.append({"weights": 6**0.5 * block[:-1], "bias": block[-1]})
    return layers


def dense(layers: Layers, values: jax.Array) -> jax.Array:
    for depth, layer in enumerate(layers):
        values = jax.nn.relu(values) if depth else values
        values = jnp.dot(values, layer["weights"], precision=EXACT) + layer["bias"]
    return values


def dense_columns(layers: Layers, values: jax.Array) -> jax.Array:
    """`dense` for each column of `[inputs, batch]`. On a CPU it trains twice as fast as `vmap`."""
    inputs, batch = values.shape
    if on_cpu() and batch > WIDEST and batch % WIDEST == 0:
        parts = values.reshape(inputs, -1, WIDEST).swapaxes(0, 1)
        found = jax.lax.map(lambda part: dense_columns(layers, part), parts)
        return found.swapaxes(0, 1).reshape(-1, batch)
    values = _apart(values)
    for depth, layer in enumerate(layers):
        values = jnp.where(values < 0, 0, values) if depth else values  # `maximum` is slower.
        values = _affine(layer["weights"], layer["bias"], values)
    return _apart(values)


# Left alone, XLA folds transposes into products, and then leaves those to its slower library.
_apart = jax.lax.optimization_barrier


@jax.custom_jvp
def _affine(weights: jax.Array, bias: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.dot(_apart(weights.T), values, precision=EXACT) + bias[:, None]


@_affine.defjvp
def _affine_change(given: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    """Written so that each of the three gradients is one plain product."""
    (weights, _, values), ones = given, jnp.ones_like(given[2][:1])
    pairs = (_apart(changes[0].T).T, values), (changes[1][None], ones), (weights, changes[2])
    change = sum(jnp.einsum("io,ib->ob", *pair, precision=EXACT) for pair in pairs)
    return _affine(*given), _apart(change)
