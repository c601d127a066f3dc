"""The forms of a graph that one of Unity's engines cannot run, or runs with wrong results.

onnxruntime runs nearly all of them rightly, so only a look at the graph can find them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from simherd.unity_models.engines import (
    B2,
    B3,
    BARRACUDA,
    ENGINES,
    S1,
    S2,
    Engine,
    engines_seen_running,
    engines_that_import,
)
from simherd.unity_models.probe import Probe, attributes_of, input_of, opset_of

Effect = Literal["fails", "wrong", "untested"]
_Node = onnx.NodeProto
_REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd"
_MOVES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Split")
_LARGEST_FOR_SOFTPLUS = 80
_BY_EXPORT = "Export it with simherd.export_onnx, which"
_WRITTEN_OUT = f"{_BY_EXPORT} writes that out."
_AT_OPSET_9 = f"{_BY_EXPORT} uses opset 9 for Barracuda."
OWN_ATTENTION = "Write the attention out with Linear, matmul and softmax, with the batch first."
_INSTEAD_OF = {
    "GRU RNN Mish Gelu Erf HardSigmoid HardSwish LayerNormalization": _WRITTEN_OUT,
    "RMSNormalization GroupNormalization ReduceL2 ReduceLogSumExp": _WRITTEN_OUT,
    "If Loop Scan": "Choose with torch.where, and give loops a fixed length.",
    "Attention": OWN_ATTENTION,
    "ConvTranspose Resize Upsample GridSample": "Use Conv2d and pooling, and no upsampling.",
    "InstanceNormalization LRN": "Use GroupNorm, LayerNorm or BatchNorm.",
    "Einsum": "Use matmul.",
    "CumSum Trilu": "Multiply by a constant triangular matrix.",
    "NonZero Compress ScatterND ScatterElements Scatter": "Multiply by a mask, or use torch.where "
    "and torch.cat, in place of indexing with a mask or assigning to a slice.",
    "TopK ArgMin": "Use max and argmax.",
    "GatherElements GatherND": "Multiply by a one-hot mask, and sum.",
    "IsNaN IsInf": "Use clamp, or leave that check out.",
}
USUAL_LAYERS = "Build it from Linear, Conv1d, Conv2d, pooling, norms and the usual activations."


class Objection(NamedTuple):
    """One reason why some engines may not run a model as onnxruntime does."""

    engines: Collection[Engine]
    effect: Effect
    form: str
    instead: str
    node: _Node | None = None

    @property
    def where(self) -> str:
        """An export notes the torch layer in each node."""
        node = self.node
        if node is None:
            return "The model"
        if node.doc_string.startswith("Layer ") and "\n" not in node.doc_string:
            return str(node.doc_string[:200])
        return f"Node {(node.name or node.output[0])[:100]}"

    def describe(self, engines: str) -> str:
        effect = {
            "fails": "does not run in",
            "wrong": "gives wrong numbers in",
            "untested": "has not been seen to work in",
        }[self.effect]
        return f"{self.where} has {self.form}, which {effect} {engines}."


class _Rule(NamedTuple):
    """An objection to each node of these operators for which `applies` holds."""

    operators: str
    engines: Collection[Engine]
    effect: Effect
    form: str
    instead: str
    applies: Callable[[_Node, Probe], object]


def operator_objections(model: onnx.ModelProto) -> Iterator[Objection]:
    """Needs no run of the model, so it works on one that onnxruntime refuses."""
    opset = opset_of(model)
    for node in model.graph.node:
        kind = node.op_type
        fixes = (fix for names, fix in _INSTEAD_OF.items() if kind in names.split())
        form, instead = f"the operator {kind[:60]}", next(fixes, USUAL_LAYERS)
        importing = engines_that_import(kind) if node.domain in ("", "ai.onnx") else set()
        if refusing := set(ENGINES) - importing:
            yield Objection(refusing, "fails", form, instead, node)
        if unseen := importing - engines_seen_running(kind, opset):
            yield Objection(unseen, "untested", f"{form} at opset {opset}", instead, node)
        if kind == "Constant" and "value" not in attributes_of(node):
            form = "a constant that is stored as plain numbers"
            yield Objection(ENGINES, "fails", form, f"{_BY_EXPORT} stores tensors.", node)
    if opset > 9:
        yield Objection([B2], "untested", f"opset {opset}", _AT_OPSET_9)


def form_objections(probe: Probe) -> Iterator[Objection]:
    for node in probe.nodes:
        for rule in _RULES:
            is_meant = not rule.operators or node.op_type in rule.operators.split()
            if is_meant and rule.applies(node, probe):
                yield Objection(rule.engines, rule.effect, rule.form, rule.instead, node)


def _is_observed(name: str, probe: Probe) -> bool:
    """Whether these are the game's own numbers, of which the probe's random ones say nothing."""
    while probe.made_by(name) in _MOVES:
        name = probe.producers[name].input[0]
    return name in probe.inputs


def _cast_changes(to_bool: bool, observed: bool) -> Callable[[_Node, Probe], bool]:
    def applies(node: _Node, probe: Probe) -> bool:
        if probe.first(node.output[0]).dtype.kind not in ("b" if to_bool else "iu"):
            return False
        before, after = probe.values[node.input[0]][-1], probe.values[node.output[0]][-1]
        return _is_observed(node.input[0], probe) == observed and not np.array_equal(before, after)

    return applies


def _is_on_inner_axis(node: _Node, probe: Probe) -> bool:
    later_axes = probe.first(node.input[0]).shape[attributes_of(node).get("axis", 1) :][1:]
    return probe.opset < 13 and any(size > 1 for size in later_axes)


def _lacks_axis(node: _Node, probe: Probe) -> bool:
    is_left_out = "axis" not in attributes_of(node)
    return probe.opset >= 13 and is_left_out and probe.first(node.input[0]).ndim > 2


def _counts_padding(node: _Node, _: Probe) -> bool:
    own = attributes_of(node)
    return bool(own.get("count_include_pad") and any(own.get("pads", ())))


def _is_scaled(node: _Node, _: Probe) -> bool:
    return any(attributes_of(node).get(key, 1) != 1 for key in ("alpha", "beta"))


def _has_fewer_indices(node: _Node, probe: Probe) -> bool:
    return probe.first(node.input[1]).shape != probe.first(node.input[0]).shape


def _multiplies_own_transpose(node: _Node, probe: Probe) -> bool:
    pairs = (node.input, node.input[::-1])
    return probe.first(node.input[0]).ndim == 3 and any(
        probe.made_by(other) == "Transpose" and probe.producers[other].input[0] == one
        for one, other in pairs
    )


def _moves_the_batch(node: _Node, probe: Probe) -> bool:
    """ML-Agents' own LSTM does so, and works."""
    is_moved = node.output[0] in probe.has_data and any(probe.batch_axes(node.output[0]))
    return is_moved and not any(each.op_type == "LSTM" for each in probe.nodes)


def _attends_with_moved_batch(node: _Node, probe: Probe) -> bool:
    is_attention = probe.opset > 9 and probe.has_data.issuperset(node.input)
    return is_attention and any(_moves_the_batch(each, probe) for each in probe.nodes)


def _may_overflow(node: _Node, probe: Probe) -> bool:
    source = probe.producers.get(node.input[0])
    if source and source.op_type == "Clip":
        bound = input_of(source, 2)
        highest = probe.first(bound).max() if bound else attributes_of(source).get("max", np.inf)
        return bool(highest > _LARGEST_FOR_SOFTPLUS)
    is_negative = source and source.op_type == "Neg" and probe.made_by(source.input[0]) == "Abs"
    return not is_negative and probe.made_by(node.input[0]) not in ("Tanh", "Sigmoid")


def _is_grouped(node: _Node, probe: Probe) -> bool:
    groups = attributes_of(node).get("group", 1)
    channels = {probe.first(name).shape[1] for name in (node.input[0], node.output[0])}
    return bool(groups > 1 and channels != {groups})


def _is_unlike_stock_lstm(node: _Node, probe: Probe) -> bool:
    return probe.opset > 9 or probe.made_by(node.input[0]) != "Transpose"


def _is_partial_layer_norm(node: _Node, probe: Probe) -> bool:
    axes = probe.first(node.input[0]).shape[attributes_of(node).get("axis", -1) :]
    return len(axes) > 1 or not input_of(node, 2)


def _has_other_floats(node: _Node, probe: Probe) -> bool:
    to = attributes_of(node).get("to")
    return node.output[0] in probe.has_data and to in (TensorProto.DOUBLE, TensorProto.FLOAT16)


def _has_second_input(node: _Node, _: Probe) -> bool:
    return bool(input_of(node, 1))


_COMPARE = "Compare with zero: x != 0."
_FLOOR = "Round first, with floor for positive values."
# fmt: off
_RULES = (
    _Rule("Cast", ENGINES, "wrong", "a cast to bool of values other than 0 and 1",
          _COMPARE, _cast_changes(to_bool=True, observed=False)),
    _Rule("Cast", ENGINES, "untested", "a cast to bool of observations, which must be 0 or 1",
          _COMPARE, _cast_changes(to_bool=True, observed=True)),
    _Rule("Cast", BARRACUDA, "wrong", "a cast of fractions to integers",
          _FLOOR, _cast_changes(to_bool=False, observed=False)),
    _Rule("Cast", BARRACUDA, "untested", "a cast to integers of observations, which must be whole",
          _FLOOR, _cast_changes(to_bool=False, observed=True)),
    _Rule("Cast", ENGINES, "untested", "floats other than float32",
          "Keep the whole network in float32.", _has_other_floats),
    _Rule("Softmax LogSoftmax", ENGINES, "wrong", "a softmax over an inner axis",
          "Move that axis to the end, and state it.", _is_on_inner_axis),
    _Rule("Softmax LogSoftmax", BARRACUDA, "wrong", "a softmax with no stated axis",
          "State the axis.", _lacks_axis),
    _Rule("AveragePool", ENGINES, "wrong", "an average that counts its padding",
          "Pad first, and then pool without padding.", _counts_padding),
    _Rule("MaxPool", ENGINES, "fails", "a MaxPool with ceil_mode",
          "Go without ceil_mode.", lambda node, _: attributes_of(node).get("ceil_mode")),
    _Rule("Gelu", (S1, S2), "wrong", "the Gelu operator in its tanh form",
          "Export at opset 18 or lower.",
          lambda node, _: attributes_of(node).get("approximate") == b"tanh"),
    _Rule("Clip", [S1], "wrong", "a Clip with only a maximum",
          "Give both bounds.", lambda node, _: input_of(node, 2) and not input_of(node, 1)),
    _Rule("Clip", BARRACUDA, "wrong", "a Clip with a computed bound",
          "Use constant bounds, or torch.minimum and torch.maximum.",
          lambda node, probe: probe.has_data.intersection(node.input[1:])),
    _Rule("GatherElements", [S1], "wrong", "a gather with fewer indices than values",
          "Multiply by a one-hot mask, and sum.", _has_fewer_indices),
    _Rule("Gemm", (*BARRACUDA, S1), "wrong", "a Gemm with alpha or beta other than 1",
          "Scale the weights instead.", _is_scaled),
    _Rule("Gemm", [B2], "fails", "a Gemm that transposes its first input",
          "Use matmul.", lambda node, _: attributes_of(node).get("transA")),
    _Rule("Gemm", [B3], "fails", "a Gemm without a bias",
          "Give it a bias of zeros.", lambda node, _: not input_of(node, 2)),
    _Rule(_REDUCTIONS, [B2], "wrong", "a reduction whose axes are an input",
          _AT_OPSET_9, _has_second_input),
    _Rule("Squeeze Unsqueeze", [B2], "fails", "axes that are an input",
          _AT_OPSET_9, _has_second_input),
    _Rule("Flatten", [B2], "wrong", "a Flatten of more than two axes",
          "Reshape to (-1, size).", lambda node, probe: probe.first(node.input[0]).ndim > 2),
    _Rule("MatMul", [B2], "wrong", "a tensor of three axes times its own transpose",
          "Put a Linear layer of its own before each side.", _multiplies_own_transpose),
    _Rule("MatMul", BARRACUDA, "wrong", "attention with the batch on another axis than the first",
          OWN_ATTENTION, _attends_with_moved_batch),
    _Rule("", BARRACUDA, "untested", "the batch on another axis than the first",
          "Keep the batch first. Use GRUCell or LSTMCell for memory.", _moves_the_batch),
    _Rule("RandomNormalLike", BARRACUDA, "wrong", "noise that is drawn like a constant",
          "Sample as mean + std * torch.randn_like(mean).",
          lambda node, probe: node.input[0] not in probe.has_data),
    _Rule("PRelu", BARRACUDA, "wrong", "a PRelu with a slope for each feature",
          "Use a single slope.", lambda node, probe: probe.first(node.input[1]).size > 1),
    _Rule("Softplus", BARRACUDA, "wrong", "a Softplus that overflows on large inputs",
          f"Clamp its input to at most {_LARGEST_FOR_SOFTPLUS}.", _may_overflow),
    _Rule("Split", BARRACUDA, "fails", "a Split without a list of sizes",
          "Take slices.", lambda node, _: "split" not in attributes_of(node)),
    _Rule("ArgMax", BARRACUDA, "fails", "an ArgMax straight after a Split",
          "Take slices.", lambda node, probe: probe.made_by(node.input[0]) == "Split"),
    _Rule("Shape", BARRACUDA, "fails", "a Shape with a start or an end",
          _AT_OPSET_9, lambda node, _: attributes_of(node).keys() & {"start", "end"}),
    _Rule("Reshape", BARRACUDA, "fails", "a reshape to a batch size that is read at run time",
          "Reshape to (-1, size).",
          lambda node, probe: node.input[1:] and not probe.is_constant(node.input[1])),
    _Rule("Expand ConstantOfShape", BARRACUDA, "untested", "a tensor that grows with the batch",
          "Add to a tensor that has a row for each agent already.",
          lambda node, probe: not probe.is_constant(node.input[-1])),
    _Rule("Conv", BARRACUDA, "fails", "a convolution in groups",
          "Use groups=1, or one group for each channel.", _is_grouped),
    _Rule("Pad", (*BARRACUDA, S1), "fails", "a Pad of a vector with no fill value",
          "Join zeros to it with torch.cat.",
          lambda node, probe: len(node.input) == 2 and probe.first(node.input[0]).ndim == 2),
    _Rule("LSTM", [B2], "fails", "an LSTM in another form than ML-Agents' own",
          _WRITTEN_OUT, _is_unlike_stock_lstm),
    _Rule("LayerNormalization", ENGINES, "fails", "a LayerNorm with no bias or over several axes",
          _WRITTEN_OUT, _is_partial_layer_norm),
)
# fmt: on
