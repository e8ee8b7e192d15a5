"""Notices a simulator that needs 64 bits, as with a timestamp. JAX cuts those to 32 in silence."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Frozen, thawed
from cpi_jax._src.base.pytree import is_key

LARGE = 2**20  # From here on, float32 holds nothing finer than eighths.
TOLERANCE, STANDARD_ERRORS = 0.1, 8

Walk = Callable[[Any], tuple[Any, ...]]


def check_precision(problem: Any, walk: Walk) -> None:
    """If a frozen `Problem` has a large constant, it must walk alike in 32 and in 64 bits."""
    if jax.enable_x64.value or not (wide := _walk_in_64_bits(problem, walk)):
        return
    (reward, states), (true_reward, true_states) = _walked(problem, walk), wide
    causes = ["its rewards"] * _differ(reward, true_reward)
    for path, true in true_states.items():
        large = np.abs(true[0]).mean(0) >= LARGE
        narrow, true = states[path][..., large], true[..., large]
        if _differ(narrow, true) or _differ(narrow - narrow[0], true - true[0]):
            causes.append(f"state{path}")
    if causes:
        raise InputError(
            "This simulator has a number too large for JAX's 32 bits, such as a timestamp: in 64 "
            f"bits, {causes[-1]} would be different. Count from 0, as in seconds since the "
            "episode began, or use larger units, and convert in NumPy outside these functions."
        )


def _walk_in_64_bits(problem: Any, walk: Walk) -> Any:
    """None if there is no large constant, or if the code is written for 32 bits alone."""
    source, functions = thawed(problem), [f for f in vars(problem).values() if type(f) is Frozen]

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        after, *rest = source.step(key, state, action)  # An explicit float32 stays one.
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state), *rest

    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        try:
            traced = (Frozen(function.source, function.takes) for function in functions)
            if any(_is_large(constant) for each in traced for constant in each.constants):
                return _walked(source._replace(step=step).frozen(), walk)
        except (TypeError, ValueError, OverflowError):
            pass
    return None


def _is_large(constant: Any) -> bool:
    """Unsigned numbers are random words, and the very largest stand for infinity."""
    if is_key(constant) or (values := np.asarray(constant)).dtype.kind not in "if":
        return False
    return bool(((abs(values) >= LARGE) & (abs(values) < 2.0**62)).any())


def _walked(problem: Any, walk: Walk) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Rewards and states, `[steps, episodes, entries]`. An ended episode stays as it began."""
    live, *_, reward, views = jax.jit(lambda: walk(problem._replace(observe=None)))()

    def rows(leaf: Any) -> np.ndarray:
        values = np.asarray(leaf, np.float64).reshape(*live.shape, -1)
        values = np.where(np.isfinite(values), values, 0)
        return np.where(np.asarray(live)[..., None], values, values[0])

    leaves = jax.tree.leaves_with_path(views.observation)
    return rows(reward), {jax.tree_util.keystr(p): rows(x) for p, x in leaves if not is_key(x)}


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    """In their means. The two walks are not paired, since 64 bits draw other random numbers."""
    error = np.sqrt((one.var(1) + other.var(1)) / one.shape[1])
    excess = np.maximum(abs(one.mean(1) - other.mean(1)) - STANDARD_ERRORS * error, 0)
    return bool((excess.mean(0) > TOLERANCE * abs(other).mean((0, 1))).any())
