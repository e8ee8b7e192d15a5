"""A rule's own parameters: keywords of its call, or else attributes of its object."""

import copy
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any


def with_parameters(rule: Any, values: Mapping[str, Any] | None) -> Any:
    """A rule that has those values. The user's own is not changed."""
    if not values:
        return rule
    values, signature = copy.deepcopy(dict(values)), parameters_of(rule)
    keywords = {name: values.pop(name) for name in signature.keys() & values.keys()}
    rule = _with_attributes(rule, values) if values else rule
    return functools.partial(rule, **keywords) if keywords else rule


def written_values(rule: Any) -> dict[str, Any]:
    """All that could be tuned, as it is now."""
    owner, signature = owner_of(rule), list(parameters_of(rule).values())[1:]
    names = [] if inspect.isroutine(owner) else [n for n in dir(owner) if not n.startswith("__")]
    attributes = {name: inspect.getattr_static(owner, name, None) for name in names}
    slots = {n: getattr(owner, n, None) for n in names if inspect.ismemberdescriptor(attributes[n])}
    return attributes | slots | {each.name: each.default for each in signature}


def owner_of(rule: Any) -> Any:
    """The rule, or the object whose method it is."""
    inner = rule.func if isinstance(rule, functools.partial) else rule
    return getattr(inner, "__self__", inner)


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _with_attributes(rule: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(rule, functools.partial):
        return functools.partial(_with_attributes(rule.func, values), *rule.args, **rule.keywords)
    if inspect.ismethod(rule):
        return types.MethodType(rule.__func__, _with_attributes(rule.__self__, values))
    changed = copy.copy(rule)
    for name, value in values.items():
        object.__setattr__(changed, name, value)  # It may be a frozen dataclass.
    return changed
