"""Writes a network as the .onnx that Unity runs.

The graph is built node by node, in opset 9 and in the patterns of ML-Agents' own exports, because
that is the one dialect which every Unity inference engine reads.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from simherd.version import __version__

OPSET = 9
IR_VERSION = 4
BATCH = "batch"


def export_onnx(actor: nn.Module, metadata: Mapping[str, str] | None = None) -> bytes:
    graph = Graph()
    graph.add(actor)
    return graph.serialize(metadata or {})


class Graph:
    """An ONNX graph that is being built. Methods take and return the names of values."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def add(self, module: nn.Module, *inputs: Any, **options: Any) -> str:
        """Adds a module by its `to_onnx`, unless that would compute something else than it does."""
        if add_layer := _TORCH_LAYERS.get(type(module)):
            return add_layer(self, module, *inputs)
        _require_own_onnx_form(type(module))
        result: str = module.to_onnx(self, *inputs, **options)  # type: ignore[operator]
        return result

    def input(self, name: str, *shape: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape]))
        return name

    def constant(self, values: Tensor | float | Sequence[Any]) -> str:
        array = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
        name = f"constant_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array, np.float32), name))
        return name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, inputs, **attributes)[0]

    def ops(self, kind: str, results: int, inputs: Sequence[str], **attributes: Any) -> list[str]:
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

    def concat(self, parts: Sequence[str], axis: int = 1) -> str:
        return self.op("Concat", *parts, axis=axis)

    def swish(self, values: str) -> str:
        return self.op("Mul", values, self.op("Sigmoid", values))

    def one_minus(self, values: str) -> str:
        """Barracuda is said to mishandle a constant minus a tensor."""
        return self.op("Add", self.op("Mul", values, self.constant(-1.0)), self.constant(1.0))

    def normal_like(self, values: str) -> str:
        return self.op("RandomNormalLike", values, dtype=TensorProto.FLOAT)

    def multinomial(self, log_probs: str) -> str:
        return self.op("Multinomial", log_probs, dtype=TensorProto.INT64, sample_size=1)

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


def _require_own_onnx_form(module_type: type[nn.Module]) -> None:
    """An inherited `to_onnx` describes the base class, so a subclass must override nothing else."""
    base = next((each for each in module_type.__mro__ if "to_onnx" in vars(each)), None)
    if base is None:
        raise NotImplementedError(
            f"{module_type.__name__} has no ONNX form. Wrap it in a module that has a to_onnx "
            f"method, or use one of {', '.join(each.__name__ for each in _TORCH_LAYERS)}."
        )
    for name, method in inspect.getmembers(base, inspect.isfunction):
        is_open = name == "__init__" or getattr(method, "__isabstractmethod__", False)
        if not is_open and getattr(module_type, name) is not method:
            raise NotImplementedError(
                f"{module_type.__name__} overrides {name}, so the ONNX form of {base.__name__} "
                "may compute something else. Give it a to_onnx method of its own."
            )


def _add_sequential(graph: Graph, layers: nn.Sequential, values: str) -> str:
    for layer in layers:
        values = graph.add(layer, values)
    return values


def _add_convolution(graph: Graph, layer: nn.Conv2d, images: str) -> str:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        raise NotImplementedError(f"{layer} has no ONNX form. Pad it with a number of zeros.")
    bias = [0.0] * layer.out_channels if layer.bias is None else layer.bias
    return graph.op(
        "Conv",
        images,
        graph.constant(layer.weight),
        graph.constant(bias),
        dilations=layer.dilation,
        group=layer.groups,
        kernel_shape=layer.kernel_size,
        pads=layer.padding * 2,
        strides=layer.stride,
    )


def _add_max_pool(graph: Graph, layer: nn.MaxPool2d, images: str) -> str:
    kernel, stride, padding, dilation = (
        np.broadcast_to(each, 2).tolist()
        for each in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    if layer.ceil_mode or dilation != [1, 1]:
        raise NotImplementedError(f"{layer} has no ONNX form. Use no ceil_mode or dilation.")
    return graph.op("MaxPool", images, kernel_shape=kernel, pads=padding * 2, strides=stride)


_TORCH_LAYERS: dict[type[nn.Module], Callable[[Graph, Any, str], str]] = {
    nn.Sequential: _add_sequential,
    nn.Conv2d: _add_convolution,
    nn.MaxPool2d: _add_max_pool,
    nn.Identity: lambda graph, _, values: values,
    nn.ReLU: lambda graph, _, values: graph.op("Relu", values),
    nn.SiLU: lambda graph, _, values: graph.swish(values),
    nn.LeakyReLU: lambda graph, layer, values: graph.op(
        "LeakyRelu", values, alpha=layer.negative_slope
    ),
}
