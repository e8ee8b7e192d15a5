"""Keeps a traced program to what its author wrote, where JAX would let the two part.

A program holds the user's NumPy arrays themselves, and so would follow a later `levels += 5`. And
XLA divides by a shared number through its reciprocal, which makes `ceil(21 / 7)` equal 4.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


def faithful(program: Any) -> Any:
    """A closed jaxpr with arrays of its own and exact divisions, also in all that it calls."""
    seen: dict[int, Any] = {}  # A function that is called twice is still compiled once.

    def rebuilt(part: Any) -> Any:
        if isinstance(part, Jaxpr | ClosedJaxpr):
            if id(part) not in seen:
                seen[id(part)] = rebuilt_program(part)
            return seen[id(part)]
        return tuple(map(rebuilt, part)) if type(part) is tuple else part

    def rebuilt_program(part: Any) -> Any:
        body = part.jaxpr if isinstance(part, ClosedJaxpr) else part
        equations = list(map(rebuilt_equation, body.eqns))
        body = body.replace(eqns=equations, outvars=list(map(_own_atom, body.outvars)))
        if isinstance(part, ClosedJaxpr):
            return ClosedJaxpr(body, list(map(_own, part.consts)))
        return body

    def rebuilt_equation(equation: Any) -> Any:
        params = {name: rebuilt(value) for name, value in equation.params.items()}
        equation = equation.replace(invars=list(map(_own_atom, equation.invars)), params=params)
        return _exactly(equation) if _divides_floats(equation) else equation

    return rebuilt(program)


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _own_atom(atom: Any) -> Any:
    return Literal(_own(atom.val), atom.aval) if isinstance(atom, Literal) else atom


def _divides_floats(equation: Any) -> bool:
    is_division = equation.primitive is lax.div_p
    return is_division and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)


def _exactly(division: Any) -> Any:
    (call,) = jax.make_jaxpr(_quotient)(*(atom.aval for atom in division.invars)).eqns
    return call.replace(invars=division.invars, outvars=division.outvars)


@jax.jit
def _quotient(above: jax.Array, below: jax.Array) -> jax.Array:
    """Only a NaN's divisor changes, but now no two entries are known to share one."""
    return lax.div(above, jnp.where(jnp.isnan(above), above, below))
