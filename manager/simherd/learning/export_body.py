"""A `Body` as ONNX nodes, in the patterns that Unity's engines are known to import."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from mlagents_envs.base_env import ObservationSpec
from torch import nn

from simherd.learning import attention
from simherd.learning.cameras import CameraEncoder, Residual
from simherd.learning.goals import GoalLayer
from simherd.learning.layers import LAYER_NORM_EPSILON, Dense, DenseStack
from simherd.learning.memory import Memory
from simherd.learning.networks import Body
from simherd.learning.onnx_graph import Graph

# torch orders an LSTM's gates as input, forget, cell, output; ONNX as input, output, forget, cell.
_ONNX_GATE_ORDER = [0, 3, 1, 2]


def add_body(
    graph: Graph, body: Body, sensors: Sequence[ObservationSpec], inputs: Mapping[int, str]
) -> str:
    """`inputs` are the normalized observations by sensor, less any that are empty."""
    encoded = {}
    for index in body.fixed_sizes:
        encoded[index] = inputs[index]
        if str(index) in body.cameras:
            encoded[index] = _camera(graph, body.cameras[str(index)], inputs[index])
    parts = list(encoded.values())
    if body.attention:
        own = graph.op("Concat", *parts, axis=1) if body.attention.own else None
        entities = [(inputs[index], sensors[index].shape[0]) for index in body.entity_sensors]
        parts.append(_attention(graph, body.attention, own, entities))
    hidden = _stack(graph, body.stack, graph.op("Concat", *parts, axis=1))
    if body.goal_layer:
        goal = graph.op("Concat", *(encoded[index] for index in body.goal_sensors), axis=1)
        hidden = _goal_layer(graph, body.goal_layer, hidden, goal)
    return _memory(graph, body.memory, hidden) if body.memory else hidden


def add_dense(graph: Graph, layer: Dense, values: str, rows: slice = slice(None)) -> str:
    weight, bias = graph.constant(layer.weight[rows]), graph.constant(layer.bias[rows])
    return graph.op("Gemm", values, weight, bias, alpha=1.0, beta=1.0, transB=1)


def one_minus(graph: Graph, values: str) -> str:
    """Barracuda is said to mishandle a constant minus a tensor."""
    return graph.op("Add", graph.op("Mul", values, graph.constant(-1.0)), graph.constant(1.0))


def _swish(graph: Graph, values: str) -> str:
    return graph.op("Mul", values, graph.op("Sigmoid", values))


def _stack(graph: Graph, stack: DenseStack, values: str) -> str:
    for layer in stack.dense:
        values = _swish(graph, add_dense(graph, layer, values))
    return values


def _layer_norm(graph: Graph, values: str) -> str:
    centred = graph.op("Sub", values, graph.op("ReduceMean", values, axes=[-1], keepdims=1))
    squares = graph.op("Pow", centred, graph.constant(2.0))
    variance = graph.op("ReduceMean", squares, axes=[-1], keepdims=1)
    deviation = graph.op("Sqrt", graph.op("Add", variance, graph.constant(LAYER_NORM_EPSILON)))
    return graph.op("Div", centred, deviation)


def _camera(graph: Graph, camera: nn.Module, images: str) -> str:
    assert isinstance(camera, CameraEncoder)
    flat = graph.reshape(_image_layers(graph, camera.layers, images), camera.dense.weight.shape[1])
    values = add_dense(graph, camera.dense, flat)
    if camera.negative_slope:
        return graph.op("LeakyRelu", values, alpha=camera.negative_slope)
    return graph.op("Relu", values)


def _image_layers(graph: Graph, layers: Iterable[nn.Module], images: str) -> str:
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            assert layer.bias is not None
            images = graph.op(
                "Conv",
                *(images, graph.constant(layer.weight), graph.constant(layer.bias)),
                dilations=[1, 1],
                group=1,
                kernel_shape=layer.kernel_size,
                pads=[*layer.padding, *layer.padding],
                strides=layer.stride,
            )
        elif isinstance(layer, nn.MaxPool2d):
            sizes = {"kernel_shape": [layer.kernel_size] * 2, "strides": [layer.stride] * 2}
            images = graph.op("MaxPool", images, pads=[0] * 4, **sizes)
        elif isinstance(layer, Residual):
            images = graph.op("Add", images, _image_layers(graph, layer.layers, images))
        elif isinstance(layer, nn.LeakyReLU):
            images = graph.op("LeakyRelu", images, alpha=layer.negative_slope)
        else:
            assert isinstance(layer, nn.SiLU)
            images = _swish(graph, images)
    return images


def _dense_over_entities(graph: Graph, layer: nn.Module, rows: str) -> str:
    assert isinstance(layer, Dense)
    product = graph.op("MatMul", rows, graph.constant(layer.weight.t()))
    return graph.op("Add", graph.constant(layer.bias), product)


def _attention(
    graph: Graph, block: attention.EntityAttention, own: str | None, sensors: list[tuple[str, int]]
) -> str:
    """`sensors` are each one's values and number of rows."""
    size, count = attention.SIZE, sum(rows for _, rows in sensors)
    if own and block.own:
        own = graph.reshape(_swish(graph, add_dense(graph, block.own, own)), 1, size)
    empties, embedded = [], []
    for (entities, rows), embedding in zip(sensors, block.embeddings.values(), strict=True):
        squares = graph.op("Pow", entities, graph.constant(2.0))
        total = graph.op("ReduceSum", squares, axes=[2], keepdims=0)
        is_empty = graph.op("Less", total, graph.constant(attention.EMPTY_BELOW))
        empties.append(graph.as_float(is_empty))
        if own:  # Copies side by side, since the engines cannot expand.
            entities = graph.op(
                "Concat", graph.op("Concat", *[own] * rows, axis=1), entities, axis=2
            )
        embedded.append(_swish(graph, _dense_over_entities(graph, embedding, entities)))
    empty = graph.op("Concat", *empties, axis=1)
    real = one_minus(graph, empty)
    normed = _layer_norm(graph, graph.op("Concat", *embedded, axis=1))

    def by_head(layer: Dense) -> str:
        values = _dense_over_entities(graph, layer, normed)
        values = graph.reshape(values, count, attention.HEADS, size // attention.HEADS)
        return graph.op("Transpose", values, perm=[0, 2, 1, 3])

    # Arithmetic keeps the two transposes from being merged into one that Barracuda gets wrong.
    key = graph.op("Sub", by_head(block.key), graph.constant(1.0))
    key = graph.op("Transpose", graph.op("Add", key, graph.constant(1.0)), perm=[0, 1, 3, 2])
    scores = graph.op("MatMul", by_head(block.query), key)
    scores = graph.op("Mul", graph.reshape(real, 1, 1, count), scores)
    scores = graph.op("Div", scores, graph.constant(math.sqrt(size)))
    floor = graph.op(
        "Mul", graph.reshape(empty, 1, 1, count), graph.constant(attention.PADDING_SCORE)
    )
    weights = graph.op("Softmax", graph.op("Add", scores, floor), axis=3)
    mixed = graph.op("MatMul", weights, by_head(block.value))
    mixed = graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), count, size)
    mixed = graph.op("Add", _dense_over_entities(graph, block.out, mixed), normed)

    kept = graph.op("Mul", _layer_norm(graph, mixed), graph.reshape(real, count, 1))
    present = graph.op("ReduceSum", real, axes=[1], keepdims=1)
    present = graph.op("Add", present, graph.constant(attention.MEAN_EPSILON))
    return graph.op("Div", graph.op("ReduceSum", kept, axes=[1], keepdims=0), present)


def _goal_layer(graph: Graph, layer: GoalLayer, values: str, goal: str) -> str:
    flat = add_dense(graph, layer.out, _layer_norm(graph, _stack(graph, layer.stack, goal)))
    row = graph.op("Unsqueeze", values, axes=[1])
    product = graph.op(
        "Squeeze", graph.op("MatMul", row, graph.reshape(flat, *layer.shape)), axes=[1]
    )
    return _swish(graph, graph.op("Add", product, graph.constant(layer.bias)))


def _memory(graph: Graph, memory: Memory, values: str) -> str:
    units, lstm = memory.units, memory.lstm

    def gates(*names: str) -> str:
        parts = [getattr(lstm, name).unflatten(0, (4, units))[_ONNX_GATE_ORDER] for name in names]
        return graph.constant(torch.cat(parts).flatten(0, 1).unsqueeze(0))

    state = graph.op("Transpose", graph.input("recurrent_in", 1, 2 * units), perm=[1, 0, 2])
    before = [
        graph.op("Slice", state, axes=[2], starts=[at], ends=[at + units]) for at in (0, units)
    ]
    sequence = graph.op("Transpose", graph.reshape(values, 1, lstm.input_size), perm=[1, 0, 2])
    weights = [gates("weight_ih_l0"), gates("weight_hh_l0"), gates("bias_ih_l0", "bias_hh_l0")]
    outputs, *after = graph.ops("LSTM", 3, sequence, *weights, "", *before, hidden_size=units)
    state = graph.op("Transpose", graph.op("Concat", *after, axis=2), perm=[1, 0, 2])
    graph.output("recurrent_out", state, 1, 2 * units)
    outputs = graph.op("Transpose", graph.op("Squeeze", outputs, axes=[1]), perm=[1, 0, 2])
    return graph.reshape(outputs, units)
