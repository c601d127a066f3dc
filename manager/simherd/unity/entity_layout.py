"""How each Unity package feeds a Buffer Sensor to a model, and models that fit either way.

Package 2.x writes the `[entities, features]` floats flat into a channels-last tensor. The graph
receives them scrambled, so a model for 2.x begins with a Transpose and a Reshape that undo it.
Later packages feed them as they are. A model made for the other layout plays at chance, and
Unity gives no warning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from simherd.specs import Array
from simherd.unity.versions import parse_release

if TYPE_CHECKING:
    import onnx

_SWAP_LAST_TWO = [0, 2, 1]


def scrambles_entities(package: str | None) -> bool:
    release = parse_release(package or "")
    return release is not None and release[0] < 3


def describe_layout(scrambled: bool) -> str:
    return "package 2.x" if scrambled else "package 3.0 or later"


def depends_on_layout(shape: Sequence[int]) -> bool:
    """Whether a sensor of this shape reaches a model differently under the two layouts."""
    return len(shape) == 2 and min(shape) > 1


def scrambled(values: Array) -> Array:
    """`[batch, entities, features]`, as package 2.x hands it to a model."""
    batch, entities, features = values.shape
    return np.ascontiguousarray(values.reshape(batch, features, entities).transpose(0, 2, 1))


def expects_scrambled(model: onnx.ModelProto) -> bool | None:
    """Whether the model is made for package 2.x, or None if it has no Buffer Sensor.

    This looks at the graph, so it works for ML-Agents' models too.
    """
    inputs = _entity_inputs(model)
    return any(_unscrambling(model, name) for name in inputs) if inputs else None


def fit_to_package(model: onnx.ModelProto, package: str | None) -> None:
    """Adds or removes the two nodes behind each Buffer Sensor."""
    for name, shape in _entity_inputs(model).items():
        pairs = _unscrambling(model, name)
        if scrambles_entities(package) and not pairs:
            _add_unscrambling(model, name, shape)
        for transpose, reshape in () if scrambles_entities(package) else pairs:
            _redirect(model, reshape.output[0], name)
            model.graph.node.remove(reshape)
            if not any(transpose.output[0] in node.input for node in model.graph.node):
                model.graph.node.remove(transpose)


def _entity_inputs(model: onnx.ModelProto) -> dict[str, list[int]]:
    shapes = {
        each.name: [size.dim_value for size in each.type.tensor_type.shape.dim[1:]]
        for each in model.graph.input
        if each.name.startswith("obs_")
    }
    return {name: shape for name, shape in shapes.items() if depends_on_layout(shape)}


def _unscrambling(model: onnx.ModelProto, name: str) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Each Transpose and Reshape behind this input. ML-Agents' exports may have two such pairs."""
    transposes = {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type == "Transpose" and node.input[:] == [name]
        if [list(attribute.ints) for attribute in node.attribute] == [_SWAP_LAST_TWO]
    }
    return [
        (transposes[node.input[0]], node)
        for node in model.graph.node
        if node.op_type == "Reshape" and node.input[0] in transposes
    ]


def _add_unscrambling(model: onnx.ModelProto, name: str, shape: list[int]) -> None:
    from onnx import helper, numpy_helper

    swapped, size, ordered = (f"entities_{name}_{part}" for part in ("swapped", "size", "ordered"))
    _redirect(model, name, ordered)
    if size not in (constant.name for constant in model.graph.initializer):
        sizes = np.array([-1, *shape], np.int64)
        model.graph.initializer.append(numpy_helper.from_array(sizes, size))
    transpose = helper.make_node("Transpose", [name], [swapped], swapped, perm=_SWAP_LAST_TWO)
    model.graph.node.insert(0, transpose)
    model.graph.node.insert(1, helper.make_node("Reshape", [swapped, size], [ordered], ordered))


def _redirect(model: onnx.ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
