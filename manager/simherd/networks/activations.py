"""The `activation` and `layer_norm` that follow each hidden layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from simherd.networks.export import Graph

_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
_LINEAR_FROM = 20.0
"""Above this, tanh(softplus(x)) is 1 in float32. Barracuda's Softplus overflows on large inputs."""


class ActivationForms(NamedTuple):
    """One activation function, in torch and as ONNX nodes."""

    forward: Callable[[Tensor], Tensor]
    to_onnx: Callable[[Graph, str], str]


def _gelu_to_onnx(graph: Graph, values: str) -> str:
    squares = graph.op("Mul", graph.op("Mul", values, values), graph.constant(_GELU_CUBE))
    inner = graph.op("Mul", values, graph.op("Add", squares, graph.constant(1.0)))
    gate = graph.op("Sigmoid", graph.op("Mul", inner, graph.constant(2 * _GELU_SCALE)))
    return graph.op("Mul", values, gate)


def _mish_to_onnx(graph: Graph, values: str) -> str:
    bounded = graph.op("Clip", values, min=-5 * _LINEAR_FROM, max=_LINEAR_FROM)
    return graph.op("Mul", values, graph.op("Tanh", graph.op("Softplus", bounded)))


def _operator(kind: str, **attributes: float) -> Callable[[Graph, str], str]:
    return lambda graph, values: graph.op(kind, values, **attributes)


ACTIVATIONS = {
    "swish": ActivationForms(functional.silu, lambda graph, values: graph.swish(values)),
    "relu": ActivationForms(functional.relu, _operator("Relu")),
    "leaky_relu": ActivationForms(functional.leaky_relu, _operator("LeakyRelu", alpha=0.01)),
    "elu": ActivationForms(functional.elu, _operator("Elu", alpha=1.0)),
    "selu": ActivationForms(functional.selu, _operator("Selu")),
    # The form with tanh, since Barracuda 2 has no Erf.
    "gelu": ActivationForms(lambda x: functional.gelu(x, approximate="tanh"), _gelu_to_onnx),
    "mish": ActivationForms(functional.mish, _mish_to_onnx),
    "tanh": ActivationForms(Tensor.tanh, _operator("Tanh")),
    "sigmoid": ActivationForms(Tensor.sigmoid, _operator("Sigmoid")),
}
ACTIVATIONS["silu"] = ACTIVATIONS["swish"]
