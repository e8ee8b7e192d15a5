"""Runs a traced program that calls the host, as compiled pieces with those calls in between.

JAX caches no program that has a callback, and Ctrl-C cannot reach one. So the loops and branches
that hold a call run in Python, and each stretch of equations between them is compiled on its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

Piece = Callable[..., Sequence[Any]]
Compile = Callable[[Piece, list[Any]], Piece]  # Given a function and its arguments' shapes.


def staged(closed: Any, compiling: Compile) -> Piece:
    """A function from the flat arguments of a closed jaxpr to its flat results."""
    program, steps = closed.jaxpr, list[tuple[Any, Any, Piece]]()
    groups = [
        (hosted, list(group)) for hosted, group in itertools.groupby(program.eqns, _is_hosted)
    ]
    needed = set(_variables(program.outvars))
    for hosted, equations in reversed(groups):
        if hosted:
            steps += [(e.invars, e.outvars, _in_python(e, compiling)) for e in reversed(equations)]
        elif gives := [v for e in equations for v in e.outvars if v in needed]:
            steps.append(_compiled(program, equations, gives, compiling))
        needed.update(v for e in equations for v in _variables(e.invars))

    def run(*arguments: Any) -> list[Any]:
        given = [*program.constvars, *program.invars], [*closed.consts, *arguments]
        values = dict(zip(*given, strict=True))

        def read(atoms: Any) -> list[Any]:
            return [_constant(x) if isinstance(x, Literal) else values[x] for x in atoms]

        for takes, gives, piece in reversed(steps):
            values.update(zip(gives, piece(*read(takes)), strict=True))
        return read(program.outvars)

    return run


def _compiled(program: Any, equations: list[Any], gives: list[Any], compiling: Compile) -> Any:
    own = {variable for equation in equations for variable in equation.outvars}
    used = (v for equation in equations for v in _variables(equation.invars) if v not in own)
    takes = list(dict.fromkeys(used))
    part = program.replace(constvars=[], invars=takes, outvars=gives, eqns=equations)
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in takes]

    def piece(*arguments: Any) -> Any:
        return jax.core.eval_jaxpr(part, [], *arguments)

    return takes, gives, compiling(piece, shapes)


def _is_hosted(equation: Any) -> bool:
    """A call within a `scan` stays a callback."""
    known = equation.primitive.name in ("io_callback", "jit", "cond", "while")
    return known and bool(equation.effects)


def _in_python(equation: Any, compiling: Compile) -> Piece:
    name = equation.primitive.name
    params = equation.params
    inner = functools.partial(staged, compiling=compiling)
    if name == "io_callback":
        return params["callback"]
    if name == "jit":
        return inner(params["jaxpr"])
    if name == "cond":
        branches = list(map(inner, params["branches"]))
        return lambda index, *operands: branches[int(index)](*operands)
    going, body = inner(params["cond_jaxpr"]), inner(params["body_jaxpr"])
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def loop(*arguments: Any) -> Sequence[Any]:
        carry: Sequence[Any] = arguments[second:]
        while going(*arguments[:first], *carry)[0]:
            carry = body(*arguments[first:second], *carry)
        return carry

    return loop


def _constant(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
