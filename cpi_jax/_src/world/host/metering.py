"""An environment's metrics: keys of `info`, or what a function of the user's returns."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.errors import InputError

FORMS = "keys of info, or a function of (info) or of (env, info) that returns a dict of numbers"


class Metering(NamedTuple):
    """One that a step does not give is 0 there. A function's `names` are learned by trying it."""

    names: tuple[str, ...] = ()
    function: Callable[..., Any] | None = None
    takes_env: bool = False

    @staticmethod
    def of(metrics: Any) -> "Metering":
        if callable(metrics):
            parameters = inspect.signature(metrics).parameters.values()
            return Metering((), metrics, sum(each.default is each.empty for each in parameters) > 1)
        names = [metrics] if isinstance(metrics, str) else metrics or ()
        if not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
            raise InputError(f"metrics must be {FORMS}, not {metrics!r}.")
        return Metering(tuple(dict.fromkeys(names)))

    @property
    def is_used(self) -> bool:
        return bool(self.names or self.function)

    def given(self, env: Any, info: dict[str, Any]) -> dict[str, float]:
        """By the step that has just been taken."""
        if self.function is None:
            return {name: _number(name, info[name]) for name in self.names if name in info}
        found = self.function(env, info) if self.takes_env else self.function(info)
        if not (isinstance(found, Mapping) and all(isinstance(name, str) for name in found)):
            raise InputError(f"metrics must be {FORMS}. This one returned {found!r}.")
        if self.names and (new := found.keys() - self.names):
            raise InputError(f"The metric {min(new)!r} came only now. Return it at every step.")
        return {name: _number(name, value) for name, value in found.items()}

    def rows(self, steps: list[dict[str, float]]) -> np.ndarray:
        """`[steps, metrics]`."""
        rows = [[step.get(name, 0.0) for name in self.names] for step in steps]
        return np.array(rows).reshape(len(steps), len(self.names))

    def confirmed(self, steps: list[dict[str, float]]) -> "Metering":
        """By some steps of the environment."""
        seen = tuple(dict.fromkeys(name for step in steps for name in step))
        for name in self.names:
            if name not in seen:
                raise InputError(
                    f"No step had {name!r} in its info. If it comes only rarely, give a function: "
                    f"metrics=lambda info: {{{name!r}: info.get({name!r}, 0)}}."
                )
        return self._replace(names=self.names or seen)


def _number(name: str, value: Any) -> float:
    try:
        number = float(value if isinstance(value, float | int) else np.asarray(value).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"The metric {name!r} must be one finite number, not {value!r}.")
    return number
