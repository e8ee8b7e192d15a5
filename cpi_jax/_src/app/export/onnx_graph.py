"""Builds an ONNX graph, one operator at a time."""

import json
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import import_extra

OPSETS, IR_VERSION = {"": 17, "ai.onnx.ml": 2}, 8  # Runtimes lag behind the onnx package.
Name = str


class Graph:
    """An operand is the name of a value, or a constant. Python's floats count as float32."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx")
        self._parts: dict[str, list[Any]] = {"node": [], "in": [], "out": [], "constant": []}

    def __call__(self, operator: str, *operands: Any, name: Name = "", **options: Any) -> Name:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        name = name or f"{operator}_{len(self._parts['node'])}"
        self._parts["node"].append(self._onnx.helper.make_node(operator, names, [name], **options))
        return name

    def cast(self, value: Name, dtype: Any) -> Name:
        return self("Cast", value, to=self._type(dtype))

    def input(self, name: Name, dtype: Any, *shape: int) -> Name:
        if name not in [each.name for each in self._parts["in"]]:
            self._parts["in"].append(self._port(name, dtype, shape))
        return name

    def output(self, name: Name, value: Name, dtype: Any, *shape: int) -> None:
        value = self("Reshape", value, [-1, *shape], name=name)
        self._parts["out"].append(self._port(value, dtype, shape))

    def draw(self, probabilities: Name) -> Name:
        drawn = self("Multinomial", self("Log", probabilities), dtype=self._type(np.int64))
        return self("Reshape", drawn, [-1])

    def columns(self, value: Name, places: Any) -> Name:
        return self("Gather", value, np.array(places, np.int64), axis=1)

    def is_finite(self, value: Name) -> Name:
        """`[batch, 1]`."""
        return self("Equal", self("ReduceSum", self("Mul", self("Flatten", value), 0.0), [1]), 0.0)

    def file(self, facts: dict[str, Any]) -> bytes:
        helper, (nodes, inputs, outputs, constants) = self._onnx.helper, self._parts.values()
        model = helper.make_model(
            helper.make_graph(nodes, "policy", inputs, outputs, constants),
            opset_imports=[helper.make_opsetid(*each) for each in OPSETS.items()],
            ir_version=IR_VERSION,
            producer_name="cpi-jax",
        )
        helper.set_model_props(model, {name: json.dumps(fact) for name, fact in facts.items()})
        self._onnx.checker.check_model(model)
        return model.SerializeToString()

    def _constant(self, value: Any) -> Name:
        array, name = np.asarray(value), f"constant_{len(self._parts['constant'])}"
        array = array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))
        self._parts["constant"].append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _port(self, name: Name, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *shape])

    def _type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
