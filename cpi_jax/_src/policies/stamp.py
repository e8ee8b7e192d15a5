"""Ties a compiled program to what a user's functions do now.

JAX knows a function by its identity. If `step` reads a global that has since changed, a cached
program would certify a policy for the simulator of before.
"""

import functools
import hashlib
import re
import uuid
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import is_traced, without_key_type
from cpi_jax._src.policies.function import constants_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import needs_only_gathers
from cpi_jax._src.problem.mdp import MDP

P = TypeVar("P", bound=MDP)
F = TypeVar("F", bound=Callable[..., Any])

# Part of the key of JAX's tracing caches, so that it reaches under a user's own `jit` or `cond`.
_edition: Any = jax.make_user_context("")


def stamped(problem: P, *policies: Policy) -> P:
    """`problem`, with a static hash of its own code and of these policies', if they have any.

    Hashing takes about 0.1 s and leaves 0.3 MB in JAX's caches. So a run keeps its stamp for its
    report: only our own code ever holds a stamped problem.
    """
    if problem.stamp or needs_only_gathers(problem, *policies):
        return problem
    return problem._replace(stamp=hash_of_code(problem, *policies))


def by_stamp(function: F) -> F:
    """`function(problem, …)`, which then reuses nothing that was traced for another stamp."""

    @functools.wraps(function)
    def traced(problem: MDP, *arguments: Any, **options: Any) -> Any:
        with _edition(problem.stamp):
            return function(problem, *arguments, **options)

    return cast(F, traced)


def hash_of_code(problem: MDP, *policies: Policy) -> str:
    """Of the traced programs and what they close over, but not of the arguments' own arrays."""

    def everything(problem: MDP, policies: tuple[Policy, ...], key: jax.Array, action: Any) -> Any:
        noise = Noise.of(key, action)
        state = problem.draw_restart(noise)
        view, outcome = problem.view(state), problem.transition(noise, state, action)
        return view, outcome, [policy.distribution(view) for policy in policies]

    # The same values may come as Python numbers, NumPy arrays or tracers, and must trace alike.
    shapes = jax.tree.map(_shape_of, (problem, policies))
    key = jax.eval_shape(jax.random.key, 0)
    with _edition(uuid.uuid4().hex):
        traced = jax.make_jaxpr(everything)(*shapes, key, np.int32(0))
    digest = hashlib.sha256(re.sub(r" at 0x\w+| at \S+:\d+", "", str(traced)).encode())
    for constant in constants_of(traced):
        if not is_traced(constant):
            digest.update(np.asarray(without_key_type(constant)).tobytes())
    return digest.hexdigest()


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    known = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(known.shape, known.dtype)
