"""jumanji environments, as problems."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.world.problem import Problem

# Those without a `time_limit` whose episodes cannot outlast a known number of steps.
LONGEST: dict[str, Callable[[Any], int]] = {
    "BinPack": lambda env: env.generator.max_num_items,
    "CVRP": lambda env: 2 * env.num_nodes,
    "FlatPack": lambda env: env.num_blocks,
    "GraphColoring": lambda env: env.num_nodes,
    "Knapsack": lambda env: env.num_items,
    "Minesweeper": lambda env: env.num_rows * env.num_cols,
    "Sudoku": lambda env: 81,
    "TSP": lambda env: env.num_cities,
}


def from_jumanji(
    name: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    reward_range: tuple[float, float] | None = None,
    **options: Any,
) -> Problem:
    """A jumanji environment, as a problem whose state is the pair (jumanji state, observation).

    Several agents act as one, for the sum of their rewards. Where a mask is over the combinations
    of an action's parts, an action is one integer: a position in the flattened mask.

    Args:
        name: an id, or an environment.
        discount, horizon: what counts. By default, whole episodes.
        reward_range: without one, evidence is floored.
        options: for `jumanji.make`, with an id.

    Returns:
        A problem whose policies see the observation, and keep to its `action_mask`.
    """
    env = _made(name, options)
    spec, first = env.action_spec, jax.eval_shape(env.reset, jax.random.PRNGKey(0))[1]
    mask = getattr(first.observation, "action_mask", None)
    counts = np.ravel(getattr(spec, "num_values", ())).astype(int).tolist()
    is_joint = mask is not None and len(counts) > 1 and list(mask.shape) == counts
    actions: dict[str, Any] = {
        "num_actions": math.prod(counts) if is_joint or not spec.shape else counts
    }
    if not counts:
        actions = {
            "action_range": [np.broadcast_to(x, spec.shape) for x in (spec.minimum, spec.maximum)]
        }

    def start(key: jax.Array) -> Any:
        state, seen = env.reset(jax.random.key_data(key))
        return jax.tree.map(
            lambda x, like: jnp.asarray(x, like.dtype), (state, seen.observation), like
        )

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        action = jnp.stack(jnp.unravel_index(action, counts)) if is_joint else action
        inner, seen = env.step(state[0], action.reshape(spec.shape).astype(spec.dtype))
        return (inner, seen.observation), jnp.sum(seen.reward), seen.last()

    def allowed(state: Any) -> jax.Array:
        """Where it allows nothing, the environment still expects an action."""
        flags = jnp.asarray(state[1].action_mask, bool).reshape(1 if is_joint else len(counts), -1)
        return flags | ~flags.any(1, keepdims=True)

    def one_step() -> Any:
        state, seen = env.step(env.reset(jax.random.PRNGKey(0))[0], spec.generate_value())
        return state, seen.observation

    like, core = jax.eval_shape(one_step), env.unwrapped
    limit = getattr(core, "time_limit", None) or LONGEST.get(type(core).__name__, lambda _: None)(
        core
    )
    by_limit = horizon is None and discount in (None, 1)
    return Problem(
        step=step,
        restart=start,
        observe=lambda state: state[1],
        action_mask=None if mask is None or not counts else allowed,
        reward_range=reward_range,
        discount=discount,  # type: ignore[arg-type]
        horizon=limit if by_limit else horizon,
        time_limit=limit if by_limit else None,
        **actions,
    )


def _made(given: Any, options: dict[str, Any]) -> Any:
    jumanji = import_extra("jumanji")
    try:
        env = jumanji.make(given, **options) if isinstance(given, str) else given
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"jumanji cannot make {given!r}: {error}") from error
    if not isinstance(env, jumanji.Environment) or (options and env is given):
        raise InputError(f"Give a jumanji environment, or an id with any options, not {given!r}.")
    return env
