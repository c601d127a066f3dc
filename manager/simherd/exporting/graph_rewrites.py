"""Copies a traced graph into ours, in the forms that all of Unity's engines run rightly.

Only the batch size varies in a model. So all that a trace computes from shapes becomes a constant,
with -1 for the batch, or a row that is broadcast over it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from simherd.networks.export import Graph
from simherd.specs import Array
from simherd.unity_models.probe import RANDOM_OPERATORS, Probe, attributes_of, input_of

_Node = onnx.NodeProto
_BROADCASTING = "Add Sub Mul Div Pow Max Min Where Greater Less Equal And Or".split()  # noqa: SIM905
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Concat")
_ALONG_AXES = ("Concat", "Slice", "Split")
_LARGEST = float(np.finfo(np.float32).max)
# Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class UsesBatchSize(Exception):
    """A node needs a value that changes with the number of agents, other than by repeating."""


class GraphCopy:
    """Adds the nodes of a probed graph to `graph`. `value` then gives their new names."""

    def __init__(self, graph: Graph, probe: Probe, inputs: Mapping[str, str]) -> None:
        self._graph = graph
        self._probe = probe
        self._names = {"": "", **inputs}
        self._made: dict[object, Any] = {}
        """What the sampled and the deterministic actions both compute is added only once."""
        self._same_numbers: dict[str, list[str]] = {}
        """For a value, the earlier ones that differ from it only in shape, oldest first."""

    def add(self, node: _Node) -> None:
        if self._probe.has_data.isdisjoint(node.output):
            return
        if self._added_without_leading_axes(node):
            return
        source = node.input[0] if self._only_reshapes(node) else self._unstacked(node)
        if source and (name := self._reshaped(node, source)):
            made = [name]
        else:
            made = _REWRITES.get(node.op_type, GraphCopy._unchanged)(self, node)
        self._names.update((old, new) for old, new in zip(node.output, made, strict=False) if old)

    def value(self, old: str) -> str:
        if old not in self._names:
            is_constant = self._probe.is_constant(old)
            self._names[old] = (
                self._array(self._probe.first(old)) if is_constant else self._rows(old)
            )
        return self._names[old]

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self._ops(kind, 1, inputs, attributes)[0]

    def _ops(
        self, kind: str, results: int, inputs: Sequence[str], attributes: Mapping[str, Any]
    ) -> list[str]:
        key = (kind, results, *inputs, repr(attributes))
        if key not in self._made or kind in RANDOM_OPERATORS:
            self._made[key] = self._graph.ops(kind, results, inputs, **attributes)
        return list(self._made[key])

    def _array(self, array: Array) -> str:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self._graph.array(array)
        return str(self._made[key])

    def _number(self, number: float) -> str:
        return self._array(np.array(number, np.float32))

    def _reshape(self, values: str, shape: Sequence[int]) -> str:
        return self._op("Reshape", values, self._array(np.array(shape, np.int64)))

    def _shape_with(self, old: str, batch: int) -> list[int]:
        """The shape of a value, with this number on the axis of the batch."""
        if len(axes := self._probe.batch_axes(old)) > 1:
            raise UsesBatchSize
        return [batch if at in axes else size for at, size in enumerate(self._probe.shapes(old)[0])]

    def _row(self, old: str) -> Array:
        """What a value repeats for every agent."""
        row = self._probe.first(old)[tuple(map(slice, self._shape_with(old, 1)))]
        if not all((each == row).all() for each in self._probe.values[old]):
            raise UsesBatchSize
        return row

    def _rows(self, old: str) -> str:
        """Repeats a row by adding it to zeros, since Barracuda cannot expand to the batch."""
        row, probe = self._row(old), self._probe
        source = min(probe.inputs, key=lambda name: len(probe.inputs[name]))
        if probe.first(old).shape[probe.batch_axes(old)[0]] != len(probe.first(source)):
            raise UsesBatchSize
        flat = self._names[source]
        if len(probe.inputs[source]) > 1:
            flat = self._reshape(flat, [-1, probe.first(source)[0].size])
        zeros = self._op("Sign", self._op("Slice", flat, axes=[1], starts=[0], ends=[1]))
        zeros = self._op("Mul", zeros, self._number(0))
        if (shape := [min(size, 1) for size in self._shape_with(old, -1)]) != [-1, 1]:
            zeros = self._reshape(zeros, shape)
        rows = self._op("Add", zeros, self._array(row.astype(np.float32)))
        if row.dtype == np.float32:
            return rows
        return self._op("Cast", rows, to=helper.np_dtype_to_tensor_dtype(row.dtype))

    def _only_reshapes(self, node: _Node) -> bool:
        probe, kind = self._probe, node.op_type
        if not node.input or node.input[0] not in probe.has_data:
            return False
        before, after = probe.first(node.input[0]), probe.first(node.output[0])
        if before.size != after.size or before.dtype != after.dtype:
            return False
        own = attributes_of(node)
        if kind == "Transpose":
            moved = [axis for axis in own.get("perm", ()) if before.shape[axis] > 1]
            return bool(moved) and moved == sorted(moved)
        if kind == "Gather":
            return bool(before.shape[own.get("axis", 0)] == 1)
        return kind in (*_RESHAPING, "Cast", "Split") or (kind == "Slice" and len(node.input) < 5)

    def _added_without_leading_axes(self, node: _Node) -> bool:
        """Computes on [batch, size] where a recurrent layer's state is [1, batch, size]."""
        probe, own = self._probe, attributes_of(node)
        if node.op_type not in (*_BROADCASTING, *_ALONG_AXES) or probe.opset > 9:
            return False
        shape = probe.first(node.output[0]).shape
        axes = [
            axis % max(len(shape), 1) for axis in np.ravel(own.get("axes", own.get("axis", [])))
        ]
        if (
            shape[:1] != (1,)
            or not probe.batch_axes(node.output[0])
            or 0 in axes
            or self._only_reshapes(node)
        ):
            return False

        def shorter(old: str) -> str:
            if probe.first(old).ndim < len(shape):
                return old
            new = f"{old} without its first axis"
            probe.values[new] = [each[0] for each in probe.values[old]]
            probe.has_data.update([new] if old in probe.has_data else [])
            return new

        inputs, outputs = ([*map(shorter, names)] for names in (node.input, node.output))
        for old, new in zip(node.input, inputs, strict=True):
            if old != new:
                self.add(helper.make_node("Reshape", [old], [new]))
        lower = [int(axis) - 1 for axis in axes]
        own |= {"axes": lower} if "axes" in own else {"axis": lower[0]} if axes else {}
        self.add(helper.make_node(node.op_type, inputs, outputs, **own))
        for old, new in zip(node.output, outputs, strict=True):
            self.add(helper.make_node("Reshape", [new], [old]))
        return True

    def _unstacked(self, node: _Node) -> str | None:
        """If it takes one of several values that were just stacked, returns that one."""
        probe = self._probe
        if node.op_type not in ("Gather", "Slice") or probe.made_by(node.input[0]) != "Concat":
            return None
        own, stack = attributes_of(node), probe.producers[node.input[0]]
        if node.op_type == "Gather" and probe.is_constant(node.input[1]):
            axes, starts = [own.get("axis", 0)], probe.first(node.input[1]).ravel().tolist()
        else:
            axes, starts = own.get("axes", ()), own.get("starts", ())
        shape, axis = probe.first(node.input[0]).shape, attributes_of(stack)["axis"]
        is_stack = [each % len(shape) for each in axes] == [axis] and shape[axis] == len(
            stack.input
        )
        takes_one = probe.first(node.output[0]).size == probe.first(stack.input[0]).size
        return stack.input[starts[0]] if is_stack and takes_one else None

    def _reshaped(self, node: _Node, source: str) -> str | None:
        """Undoes detours, such as a time axis of length 1. Returns None if the node can stay."""
        old = node.output[0]
        earlier = self._same_numbers[old] = [*self._same_numbers.get(source, ()), source]
        for each in earlier:
            if self._probe.shapes(each) == self._probe.shapes(old):
                return self.value(each)
        if len(earlier) == 1 and node.op_type in ("Squeeze", "Unsqueeze", "Transpose"):
            return None
        return self._reshape(self.value(earlier[0]), self._shape_with(old, -1))

    def _inputs(self, node: _Node) -> list[str]:
        probe = self._probe
        growing = [
            name
            for name in node.input
            if name and name not in probe.has_data and not probe.is_constant(name)
        ]
        if growing and node.op_type in _BROADCASTING:
            rows = {name: self._row(name) for name in growing}
            shapes = [rows.get(name, probe.first(name)).shape for name in node.input]
            if np.broadcast_shapes(*shapes) == probe.shapes(node.output[0])[0]:
                return [self._array(rows[n]) if n in rows else self.value(n) for n in node.input]
        return [*map(self.value, node.input)]

    def _unchanged(self, node: _Node, **changes: Any) -> list[str]:
        attributes = attributes_of(node) | changes
        return self._ops(node.op_type, len(node.output), self._inputs(node), attributes)

    def _concat(self, node: _Node) -> list[str]:
        parts = [self.value(name) for name in node.input if self._probe.first(name).size]
        return [self._op("Concat", *parts, **attributes_of(node))]

    def _expand(self, node: _Node) -> list[str]:
        values, old = self.value(node.input[0]), node.output[0]
        if len(self._probe.batch_axes(node.input[0])) != len(self._probe.batch_axes(old)):
            raise UsesBatchSize
        zeros = np.zeros(self._shape_with(old, 1), self._probe.first(old).dtype)
        return [self._op("Or" if zeros.dtype == np.bool_ else "Add", values, self._array(zeros))]

    def _split(self, node: _Node) -> list[str]:
        axis = attributes_of(node).get("axis", 0) % self._probe.first(node.input[0]).ndim
        sizes = [self._probe.first(name).shape[axis] for name in node.output]
        return [
            self._op("Slice", self.value(node.input[0]), axes=[axis], starts=[start], ends=[end])
            for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]

    def _cast(self, node: _Node) -> list[str]:
        values, to = self.value(node.input[0]), attributes_of(node)["to"]
        before, after = (
            self._probe.first(each[0]).dtype.kind for each in (node.input, node.output)
        )
        if after == "b":
            values = values if before == "f" else self._op("Cast", values, to=TensorProto.FLOAT)
            return [self._op("Greater", self._op("Abs", values), self._number(0))]
        if before == "f" and after in "iu":
            whole = self._op("Floor", self._op("Abs", values))
            values = self._op("Mul", whole, self._op("Sign", values))
        return [self._op("Cast", values, to=to)]

    def _gemm(self, node: _Node) -> list[str]:
        probe, own = self._probe, attributes_of(node)
        weight, bias = node.input[1], input_of(node, 2)
        if not probe.is_constant(weight) or (bias and not probe.is_constant(bias)):
            return self._unchanged(node)
        zeros = np.zeros(probe.first(node.output[0]).shape[1], np.float32)
        inputs = (
            self.value(node.input[0]),
            self._array(probe.first(weight) * np.float32(own.get("alpha", 1))),
            self._array(
                zeros + (probe.first(bias) * np.float32(own.get("beta", 1)) if bias else 0)
            ),
        )
        return [self._op("Gemm", *inputs, **own | {"alpha": 1.0, "beta": 1.0})]

    def _clip(self, node: _Node) -> list[str]:
        values, probe = self.value(node.input[0]), self._probe
        bounds = dict(zip(("min", "max"), node.input[1:], strict=False))
        is_float = probe.first(node.input[0]).dtype == np.float32
        if is_float and all(probe.is_constant(name) for name in bounds.values() if name):
            given = attributes_of(node) | {k: probe.first(v).item() for k, v in bounds.items() if v}
            low, high = (
                min(max(given.get(key, sign * _LARGEST), -_LARGEST), _LARGEST)
                for key, sign in (("min", -1), ("max", 1))
            )
            return [self._op("Clip", values, min=float(low), max=float(high))]
        for key, name in bounds.items():
            if name:
                values = self._op("Max" if key == "min" else "Min", values, self.value(name))
        return [values]

    def _softmax(self, node: _Node) -> list[str]:
        axis = attributes_of(node).get("axis", -1 if self._probe.opset >= 13 else 1)
        return self._unchanged(node, axis=axis % self._probe.first(node.input[0]).ndim)

    def _softplus(self, node: _Node) -> list[str]:
        values = self.value(node.input[0])
        small = self._op("Softplus", self._op("Neg", self._op("Abs", values)))
        return [self._op("Add", self._op("Relu", values), small)]

    def _prelu(self, node: _Node) -> list[str]:
        values, slopes = self._inputs(node)
        below = self._op("Mul", self._op("Relu", self._op("Neg", values)), slopes)
        return [self._op("Sub", self._op("Relu", values), below)]

    def _hard_sigmoid(self, node: _Node) -> list[str]:
        own = {"alpha": 0.2, "beta": 0.5} | attributes_of(node)
        scaled = self._op("Mul", self.value(node.input[0]), self._number(own["alpha"]))
        shifted = self._op("Add", scaled, self._number(own["beta"]))
        return [self._op("Clip", shifted, min=0.0, max=1.0)]

    def _erf(self, node: _Node) -> list[str]:
        op, number, values = self._op, self._number, self.value(node.input[0])
        size = op("Abs", values)
        base = op("Reciprocal", op("Add", op("Mul", size, number(_ERF_SCALE)), number(1)))
        total = op("Mul", base, number(_ERF_TERMS[0]))
        for term in _ERF_TERMS[1:]:
            total = op("Mul", op("Add", total, number(term)), base)
        rest = op("Mul", total, op("Exp", op("Neg", op("Mul", size, size))))
        return [op("Mul", op("Sign", values), op("Add", op("Neg", rest), number(1)))]

    def _length(self, node: _Node) -> list[str]:
        values, *axes = self._inputs(node)
        squares = self._op("Mul", values, values)
        own = {k: v for k, v in attributes_of(node).items() if k in ("axes", "keepdims")}
        return [self._op("Sqrt", self._op("ReduceSum", squares, *axes, **own))]

    def _average_pool(self, node: _Node) -> list[str]:
        own, values = attributes_of(node), self.value(node.input[0])
        if own.pop("count_include_pad", 0) and any(pads := own.pop("pads", ())):
            half = len(pads) // 2
            values = self._op("Pad", values, pads=[0, 0, *pads[:half], 0, 0, *pads[half:]])
        return [self._op("AveragePool", values, **own)]


_REWRITES: dict[str, Callable[[GraphCopy, _Node], list[str]]] = {
    "AveragePool": GraphCopy._average_pool,
    "Cast": GraphCopy._cast,
    "Clip": GraphCopy._clip,
    "Concat": GraphCopy._concat,
    "Erf": GraphCopy._erf,
    "Expand": GraphCopy._expand,
    "Gemm": GraphCopy._gemm,
    "HardSigmoid": GraphCopy._hard_sigmoid,
    "LogSoftmax": GraphCopy._softmax,
    "PRelu": GraphCopy._prelu,
    "ReduceL2": GraphCopy._length,
    "Softmax": GraphCopy._softmax,
    "Softplus": GraphCopy._softplus,
    "Split": GraphCopy._split,
}
