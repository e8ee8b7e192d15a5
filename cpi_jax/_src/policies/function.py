"""Policies given by a rule: the uniform policy, and a user's function."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import f32, is_key, is_traced, static
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.build import SUM_TOLERANCE
from cpi_jax._src.problem.checks import describe
from cpi_jax._src.problem.mdp import View


class UniformPolicy(Policy):
    """Every allowed action with equal probability."""

    num_actions: int = static()

    @property
    def action_count(self) -> int:
        return self.num_actions

    def distribution(self, view: View) -> jax.Array:
        return f32(view.mask) / f32(view.mask.sum())


class FunctionPolicy(Policy):
    """A pure JAX function that returns an integer action, or a probability for each action.

    It is called as `function(observation)`, or as `function(params, observation)` if there are
    `params`. Those are traced, so that a chooser can return new ones in every round.
    """

    function: Callable[..., Any] = static()
    num_actions: int = static()
    params: Any = None

    @property
    def action_count(self) -> int:
        return self.num_actions

    def distribution(self, view: View) -> jax.Array:
        arguments = () if self.params is None else (jax.tree.map(jnp.asarray, self.params),)
        answer = jnp.asarray(self.function(*arguments, view.observation))
        if answer.shape == () and answer.dtype.kind in "iub":
            answer = jnp.arange(self.num_actions) == answer
        elif answer.shape != (self.num_actions,):
            raise InputError(
                f"A policy must return an integer action or {self.num_actions} probabilities, "
                f"not {describe(answer)}. For an action, add `.astype(int)`."
            )
        answer = f32(answer)
        valid = jnp.where(view.mask, answer >= 0, answer == 0).all()
        valid &= abs(answer.sum() - 1) <= SUM_TOLERANCE
        return jnp.where(valid, answer / answer.sum(), jnp.nan)

    def arrays(self, view: View) -> list[Any]:
        # A function may close over weights that an earlier run selected.
        traced = jax.make_jaxpr(self.distribution)(view)
        constants = list(constants_of(traced))
        scalars = [float(c) for c in constants if not is_traced(c) and _is_number(c)]
        return [
            np.array(scalars, np.float32),
            *(c for c in constants if is_traced(c) or not _is_number(c)),
        ]


def constants_of(program: Any) -> Iterator[Any]:
    """The constants and literals of a traced program and of those that it calls."""
    if isinstance(program, tuple | list):
        for item in program:
            yield from constants_of(item)
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        yield from (value.val for value in equation.invars if hasattr(value, "val"))
        yield from constants_of(list(equation.params.values()))


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and not is_key(value)
