"""A policy as a Python module: one of the two beside this file, what that imports, and its data."""

import ast
import inspect
import sys
import textwrap
from types import ModuleType
from typing import Any

import numpy as np

from cpi_jax._src.app.export import mixture_module, table_module
from cpi_jax._src.app.export.contents import Contents

MARK = "# The policy's own data.\n"
ERRORS = "cpi_jax._src.base.errors"


def written(contents: Contents) -> bytes:
    module = table_module if "TABLES" in contents.constants else mixture_module
    imports: set[str] = set()
    bodies = _bodies(module, imports, {})
    constants = (f"{name} = {_literal(value)}\n" for name, value in contents.constants.items())
    header = f'"""{module.__doc__}"""\n\n' + "\n".join(
        sorted(imports, key=lambda x: ("from" in x, x))
    )
    parts = [header, "InputError = ValueError", *bodies.values(), MARK + "".join(constants)]
    return "\n\n\n".join(parts).encode()


def answers(file: bytes, contents: Contents) -> np.ndarray:
    """What the file says to the questions."""
    exec(compile(file, "policy.py", "exec"), module := {"__name__": __name__})
    own: Any = module
    _, plan, columns, steps, masks, memories, _, stand_ins = contents
    if plan is None:
        rows = (
            own["probabilities"](x, step=n) for x, n in zip(*columns, steps.tolist(), strict=True)
        )
        return np.array([[row.get(action, 0) for action in stand_ins["actions"]] for row in rows])
    own["RULE"] = None
    acting, found = own["Agent"](**stand_ins).plan, []
    for step, mask, memory, *arrays in zip(steps.tolist(), masks, memories, *columns, strict=True):
        seen = acting.see(plan.layout.nested(arrays), step, mask if len(mask) else None, memory)
        found.append(np.concatenate(acting.profile(seen)))
    return np.array(found)


def _bodies(module: ModuleType, imports: set[str], found: dict[str, str]) -> dict[str, str]:
    """The code of `module` and of ours that it needs. Their imports are collected apart."""
    source = inspect.getsource(module).partition(MARK)[0]
    statements = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
    for statement in statements:
        name = getattr(statement, "module", "")
        if not name.startswith("cpi_jax"):
            imports.add(ast.unparse(statement))
        elif name != ERRORS and name not in found:
            _bodies(sys.modules[name], imports, found)
    found[module.__name__] = "\n".join(source.splitlines()[statements[-1].end_lineno :]).strip()
    return found


def _literal(value: Any, indent: str = "") -> str:
    inner = indent + "    "
    if isinstance(value, np.ndarray):  # `str` gives the shortest text that is this float32.
        numbers = ", ".join(map(str, value.ravel())).replace("inf", "np.inf")
        shape = f".reshape{value.shape}" if value.ndim > 1 else ""
        lines = textwrap.fill(numbers, 100, initial_indent=inner, subsequent_indent=inner)
        body = numbers if len(numbers) < 40 else f"\n{lines}\n{indent}"
        return f"np.array([{body}], np.{value.dtype}){shape}"
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        return repr(value)
    if isinstance(value, dict):
        ends, items = "{}", [f"{key!r}: {_literal(item, inner)}" for key, item in value.items()]
    elif isinstance(value, list):
        ends, items = "[]", [_literal(item, inner) for item in value]
    else:
        return repr(value)
    if sum(map(len, items)) < 60 and not any("\n" in item for item in items):
        return ends[0] + ", ".join(items) + ends[1]
    return "\n".join([ends[0], *(f"{inner}{item}," for item in items), indent + ends[1]])
