"""A small builder for the one ONNX dialect that every Unity inference engine reads."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from simherd.version import __version__

OPSET = 9
IR_VERSION = 4
BATCH = "batch"


class Graph:
    """Values are known by their names. Every method returns the name of its result."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def input(self, name: str, *shape: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape]))
        return name

    def constant(self, values: Tensor | float | Sequence[Any]) -> str:
        array = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
        name = f"constant_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array, np.float32), name))
        return name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, results: int, *inputs: str, **attributes: Any) -> list[str]:
        names = [f"{kind.lower()}_{next(self._numbers)}" for _ in range(results)]
        self._nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names

    def reshape(self, values: str, *shape: int) -> str:
        """To [batch, *shape]."""
        name = f"shape_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(np.array([-1, *shape], np.int64), name))
        return self.op("Reshape", values, name)

    def as_float(self, values: str) -> str:
        return self.op("Cast", values, to=TensorProto.FLOAT)

    def output(self, name: str, value: str, *shape: int, integer: bool = False) -> None:
        """Renames `value`, which must be the latest result and have no other use."""
        assert self._nodes[-1].output[0] == value
        self._nodes[-1].output[0] = name
        kind = TensorProto.INT64 if integer else TensorProto.FLOAT
        self._outputs.append(helper.make_tensor_value_info(name, kind, [BATCH, *shape]))

    def constant_output(self, name: str, values: Sequence[Any]) -> None:
        """Older engines look such a value up among the constants; newer ones run the model."""
        self._nodes.append(helper.make_node("Identity", [self.constant(values)], [name], name))
        self._outputs.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, np.shape(values))
        )

    def serialize(self, metadata: Mapping[str, str]) -> bytes:
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="simherd",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        onnx.checker.check_model(model)
        return bytes(model.SerializeToString())
