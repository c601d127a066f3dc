"""Runs a graph at two batch sizes, to learn what each of its values depends on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from simherd.specs import Array
from simherd.unity_models.model import open_session

PROBED_ROWS = (2, 5)
RANDOM_OPERATORS = frozenset(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike")
) | frozenset(("RandomUniform", "RandomUniformLike"))
_READ_ONLY_THE_SHAPE = ("Shape", "Size")


class Probe:
    """Holds every value of a graph, for each of the `PROBED_ROWS`.

    Raises what onnxruntime raises if the graph does not run at both.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.opset = opset_of(model)
        self.nodes = list(graph.node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.inputs = input_shapes(model)
        self.has_data = set(self.inputs)
        """The values that depend on the inputs' numbers or on chance, and not only on shapes."""
        for node in self.nodes:
            reads_data = node.op_type not in _READ_ONLY_THE_SHAPE and self.has_data & {*node.input}
            if reads_data or node.op_type in RANDOM_OPERATORS:
                self.has_data.update(node.output)
        self.has_data.discard("")
        stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.values: dict[str, Sequence[Array]] = {
            name: [array] * len(PROBED_ROWS) for name, array in stored.items()
        }
        self.values |= self._run(model)

    def _run(self, model: onnx.ModelProto) -> dict[str, Sequence[Array]]:
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        names = [name for name in self.producers if name]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = open_session(exposed.SerializeToString(), optimizes=False)

        def run(spread: bool) -> dict[str, Sequence[Array]]:
            feeds = [random_inputs(self.inputs, rows, spread) for rows in PROBED_ROWS]
            runs = [
                dict(zip(names, session.run(names, feed), strict=True)) | feed for feed in feeds
            ]
            return {name: [each[name] for each in runs] for name in runs[0]}

        with contextlib.suppress(Exception):
            return run(spread=True)
        return run(spread=False)

    def first(self, name: str) -> Array:
        return np.asarray(self.values[name][0])

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        return [np.shape(each) for each in self.values[name]]

    def batch_axes(self, name: str) -> list[int]:
        """The axes whose size changes with the number of agents."""
        few, many = self.shapes(name)
        return [
            axis for axis, sizes in enumerate(zip(few, many, strict=False)) if len({*sizes}) > 1
        ]

    def is_constant(self, name: str) -> bool:
        few, many = map(np.asarray, self.values[name])
        return name not in self.has_data and (
            few is many or (few.shape, few.tobytes()) == (many.shape, many.tobytes())
        )

    def made_by(self, name: str) -> str | None:
        """The operator that gives this value."""
        return self.producers[name].op_type if name in self.producers else None


def opset_of(model: onnx.ModelProto) -> int:
    return max(
        (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0
    )


def input_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Without the batch axis. An axis with no fixed size has 0."""
    return {
        each.name: tuple(size.dim_value for size in each.type.tensor_type.shape.dim[1:])
        for each in real_inputs(model)
    }


def real_inputs(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs."""
    weights = {each.name for each in model.graph.initializer}
    return (each for each in model.graph.input if each.name not in weights)


def random_inputs(
    shapes: Mapping[str, Sequence[int]], rows: int, spread: bool = True, seed: int = 0
) -> dict[str, Array]:
    """Unless they are to `spread`, all lie in 0..1, which suits a logarithm or an embedding."""
    random, inputs = np.random.default_rng([seed, rows]), {}
    for name, shape in shapes.items():
        values = random.random((rows, *shape), np.float32)
        if name == "action_masks":
            values = values.round()
        elif spread and len(shape) < 3:
            values = random.standard_normal(values.shape, np.float32)
        inputs[name] = values
    return inputs


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def input_of(node: onnx.NodeProto, place: int) -> str:
    """An optional input's name, or an empty one."""
    return str(node.input[place]) if place < len(node.input) else ""
