"""Writes a network as the .onnx that Unity runs.

The graph is built node by node, in opset 9 and in the patterns of ML-Agents' own exports, because
that is the one dialect which every Unity inference engine reads. Only a user's layers may need
a later opset.
"""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from simherd.specs import Array
from simherd.version import __version__

OPSET = 9
IR_VERSION = 4
BATCH = "batch"
_IR_VERSION_AFTER_OPSET_9 = 8
_MODEL_FORMAT = 3
_NOW_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes")),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads",)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, ("axes",))),
    "ReduceMean": (18, ("axes",)),
}
"""The opset from which an operator takes these attributes as inputs."""
Tracer = Callable[["Graph", nn.Module, Mapping[str, Sequence[int]]], list[str]]


def serialize_actor(actor: nn.Module) -> bytes:
    graph = Graph()
    graph.add(actor)
    return bytes(graph.to_model().SerializeToString())


class Graph:
    """An ONNX graph that is being built. Methods take and return the names of values.

    Operators are given as opset 9 has them, and are written as `opset` has them.
    """

    def __init__(self, opset: int = OPSET, tracer: Tracer | None = None) -> None:
        """`tracer` adds a module that has no ONNX form of its own."""
        self.layer = ""
        """Names the user's layer in the nodes that are added, for the message of a refusal."""
        self._opset = opset
        self._tracer = tracer
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[tuple[str, onnx.ValueInfoProto]] = []
        self._constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def add_traced(self, module: nn.Module, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """The module takes these values, with their shapes after the batch, and returns a tuple."""
        assert self._tracer
        return self._tracer(self, module, shapes)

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
        return self.array(np.asarray(array, np.float32))

    def array(self, values: Array) -> str:
        """A constant of any type."""
        name = f"constant_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(values, name))
        return name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, inputs, **attributes)[0]

    def ops(self, kind: str, results: int, inputs: Sequence[str], **attributes: Any) -> list[str]:
        names = [f"{kind.lower()}_{next(self._numbers)}" for _ in range(results)]
        since, keys = _NOW_INPUTS.get(kind, (0, ()))
        if self._opset >= since:
            dtype = np.float32 if kind == "Clip" else np.int64
            moved = [np.array(attributes.pop(key), dtype) for key in keys if key in attributes]
            inputs = [*inputs, *map(self.array, moved)]
        node = helper.make_node(kind, inputs, names, names[0], self.layer, **attributes)
        self._nodes.append(node)
        return names

    def reshape(self, values: str, *shape: int) -> str:
        """To [batch, *shape]."""
        return self.op("Reshape", values, self.array(np.array([-1, *shape], np.int64)))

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
        kind = TensorProto.INT64 if integer else TensorProto.FLOAT
        self._outputs.append((value, helper.make_tensor_value_info(name, kind, [BATCH, *shape])))

    def format_outputs(self, memory_size: int) -> None:
        self._constant_output("version_number", [_MODEL_FORMAT])
        self._constant_output("memory_size", [memory_size])

    def continuous_outputs(self, sampled: str, deterministic: str, size: int) -> None:
        self.output("continuous_actions", sampled, size)
        self.output("deterministic_continuous_actions", deterministic, size)
        self._constant_output("continuous_action_output_shape", [size])

    def discrete_outputs(self, sampled: str, deterministic: str, sizes: Sequence[int]) -> None:
        self.output("discrete_actions", sampled, len(sizes), integer=True)
        self.output("deterministic_discrete_actions", deterministic, len(sizes), integer=True)
        self._constant_output("discrete_action_output_shape", [sizes])

    def _constant_output(self, name: str, values: Sequence[Any]) -> None:
        """Older engines look such a value up among the constants; newer ones run the model."""
        info = helper.make_tensor_value_info(name, TensorProto.FLOAT, np.shape(values))
        self._outputs.append((self.op("Identity", self.constant(values)), info))

    def to_model(self) -> onnx.ModelProto:
        """Leaves out what no output needs. The graph cannot be added to afterwards."""
        uses, nodes = Counter(value for value, _ in self._outputs), []
        for node in reversed(self._nodes):
            if any(uses[name] for name in node.output):
                uses.update(node.input)
                nodes.append(node)
        nodes.reverse()
        producers = {node.output[0]: node for node in nodes}
        for value, info in self._outputs:
            if uses[value] == 1 and value in producers:
                producers[value].output[0] = info.name
            else:
                nodes.append(helper.make_node("Identity", [value], [info.name], info.name))
        constants = [each for each in self._constants if uses[each.name]]
        outputs = [info for _, info in self._outputs]
        model = helper.make_model(
            helper.make_graph(nodes, "policy", self._inputs, outputs, constants),
            ir_version=IR_VERSION if self._opset == OPSET else _IR_VERSION_AFTER_OPSET_9,
            opset_imports=[helper.make_opsetid("", self._opset)],
            producer_name="simherd",
            producer_version=__version__,
        )
        onnx.checker.check_model(model)
        return model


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
