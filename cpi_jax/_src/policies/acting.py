"""A policy's answer for one observation, as a user gives it. Outside `jit` it is compiled once."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.base.purity import is_users
from cpi_jax._src.base.pytree import is_key, is_traced, numpy_for
from cpi_jax._src.runtime.layout import MASK_KEY, Layout
from cpi_jax._src.world.faults import forget, raise_caught
from cpi_jax._src.world.mdp import Encoded, View, path_of

Question = Callable[[Any, Any, View], tuple[jax.Array, jax.Array]]  # The answer, and if it is void.

_ready: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def answer(
    policy: Any, question: Question, key: Any, observation: Any, mask: Any, step: Any
) -> jax.Array:
    require_single(policy)
    view = _view_of(policy, observation, mask, step)
    if is_users(policy) or is_traced((policy, view)):
        found, void = question(policy.pruned(), key, jax.tree.map(jnp.asarray, view))
    else:
        forget()
        found, void = _asked(question, _frozen(policy, view), key, view)
    if not is_traced(void) and np.asarray(void):
        raise_caught()
        raise InputError(f"The policy has no valid action for the observation {observation}.")
    return found


def require_single(policy: Any) -> None:
    if policy.is_batch:
        raise InputError(
            "This is a batch of policies. Use it under jax.vmap, or take one of them, as in "
            "jax.tree.map(lambda array: array[0], policy)."
        )


def _ask(question: Question, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return question(*arguments)


_asked = jax.jit(_ask, static_argnums=0)


def _frozen(policy: Any, view: View) -> Any:
    """The user's code in it is fixed at its first use."""
    leaves, structure = jax.tree.flatten(view)
    kinds, known = (structure, *((x.shape, x.dtype) for x in leaves)), _ready.setdefault(policy, {})
    if kinds not in known:
        frozen = policy.pruned()._replace(_layout=None).frozen(view)
        with jax.ensure_compile_time_eval():
            known[kinds] = jax.device_put(frozen)
    return known[kinds]


def _view_of(policy: Any, observation: Any, mask: Any, step: Any) -> View:
    layout, count, encoded = policy._layout, policy.space.mask_size, None
    if mask is None and layout and layout.mask_field:
        mask = (
            observation[MASK_KEY] if isinstance(observation, Mapping) else observation.action_mask
        )
    if mask is not None and count and not is_traced(mask):
        mask = (layout or Layout((), policy.space.slots)).mask(mask)
    mask = np.ones(count, bool) if mask is None else numpy_for(mask).asarray(mask, bool).ravel()
    if mask.shape != (count,):
        raise InputError(f"mask must have shape ({count},), not {mask.shape}.")
    if layout and layout.of_gymnasium:
        observation, encoded = _encoded(layout, observation), Encoded(layout)
    else:
        observation = as_arrays(layout, observation)
    for leaf in jax.tree.leaves(observation):
        if not (is_traced(leaf) or is_key(leaf)) and np.isnan(leaf).any():
            raise InputError(f"The observation holds NaN: {observation}.")
    if step is not None and not is_traced(step):
        step = check_count("step", step, 0, (policy.own_horizon or 2**31) - 1)
    time = None if step is None else numpy_for(step).asarray(step, np.int32)
    return View(observation, mask, time=time, encoded=encoded)


def _encoded(layout: Layout, observation: Any) -> Any:
    if not is_traced(observation):
        return layout.inputs(observation)
    return layout.encoded([jnp.asarray(f.within(observation))[None] for f in layout.fields], jnp)[0]


def as_arrays(layout: Layout | None, observation: Any) -> Any:
    if isinstance(observation, str):
        raise InputError(f"Give the state's position, or ask result.actions_at({observation!r}).")
    if isinstance(observation, list) and all(map(jnp.isscalar, observation)):
        observation = numpy_for(observation).asarray(observation)
    if layout and layout.fields and isinstance(observation, Mapping) and layout.fields[0].path:
        observation = _in_order(layout, observation)
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), observation)


def _in_order(layout: Layout, observation: Mapping[Any, Any]) -> Any:
    """A network takes the entries in one order, so other keys would silently swap its inputs."""
    wanted = [field.path for field in layout.fields]
    for form in (observation, dict(observation)):
        if [path_of(keys) for keys, _ in jax.tree.leaves_with_path(form)] == wanted:
            return form
    names = ", ".join(field.name for field in layout.fields)
    raise InputError(f"The policy takes {names}, not {observation}.")
