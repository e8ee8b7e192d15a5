"""A user's rule whose own parameters are an array, which a search can change without compiling."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Code, Frozen, source_of
from cpi_jax._src.base.pytree import static
from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.policies.parameters import AS_WRITTEN, Parameters
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.python_rule import PythonRule
from cpi_jax._src.runtime.parameters import with_parameters
from cpi_jax._src.world.mdp import View
from cpi_jax._src.world.spaces.space import Space


class Tuned(FunctionPolicy):
    """The rule with its `parameters` at `point`."""

    parameters: Parameters = static(default=Parameters())
    point: Any = None

    def __init__(self, rule: Any, space: Space, parameters: Parameters, point: Any = None) -> None:
        point = np.full(parameters.size, AS_WRITTEN) if point is None else point
        super().__init__(rule, space)
        vars(self).update(parameters=parameters, point=point)

    @staticmethod
    def of(rule: Any, space: Space, bounds: Any) -> "Tuned":
        """As it was written."""
        if isinstance(rule, Policy) or not callable(rule):
            raise InputError("tune needs your rule as init: a function, or an object to call.")
        return Tuned(rule, space, Parameters.of(rule, bounds))

    @property
    def source(self) -> Any:
        found = source_of(self.function)
        return found.rule if isinstance(found, _AtPoint) else found

    @property
    def values(self) -> dict[str, Any] | None:
        return self.parameters.values(self.point)

    @property
    def _leading(self) -> tuple[Any, ...]:
        return (jnp.asarray(self.point),)

    def in_python(self) -> FunctionPolicy:
        return self._replace(function=PythonRule(self.source, self.space, self.parameters))

    def _traced(self, view: View) -> Code | None:
        """A rule that remembers would do so unseen, in the copy that gets its attributes."""
        is_pure = isinstance(self.function, Frozen) or FunctionPolicy(
            self.source, self.space
        )._traced(view)
        return super()._traced(view) if is_pure else None

    def _callable(self) -> Any:
        is_frozen = isinstance(self.function, Frozen)
        return self.function if is_frozen else _AtPoint(self.source, self.parameters)


@dataclasses.dataclass(frozen=True)
class _AtPoint:
    rule: Any
    parameters: Parameters

    def __call__(self, point: Any, *arguments: Any) -> Any:
        """As written it is the untouched rule: 0.6 * 50 is 30 in Python, but not in float32."""
        values = self.parameters.traced_values(point)
        tuned = jnp.asarray(with_parameters(self.rule, values)(*arguments))
        written = jnp.asarray(self.rule(*arguments)).reshape(tuned.shape)
        return jnp.where((point == AS_WRITTEN).all(), written, tuned)
