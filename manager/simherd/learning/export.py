"""An actor as the .onnx that Unity runs.

Unity does no processing of its own, so normalization, masking, sampling and scaling are all in
the graph. It keeps to the operators and patterns of ML-Agents' own exports.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from onnx import TensorProto

from simherd.learning.actions import (
    ACTION_RANGE,
    FORBIDDEN_LOGIT,
    LOG_STD_RANGE,
    Branches,
    Gaussian,
    SquashedGaussian,
)
from simherd.learning.export_body import add_body, add_dense, one_minus
from simherd.learning.networks import Actor
from simherd.learning.normalizer import CLIP, RunningMoments
from simherd.learning.onnx_graph import Graph

_MODEL_FORMAT = 3


def export_onnx(actor: Actor, metadata: Mapping[str, str] | None = None) -> bytes:
    graph = Graph()
    graph.constant_output("version_number", [_MODEL_FORMAT])
    graph.constant_output("memory_size", [actor.body.memory_size])
    hidden = add_body(graph, actor.body, actor.spec.observation_specs, _observations(graph, actor))
    if actor.head.continuous:
        _continuous_actions(graph, actor.head.continuous, hidden)
    if actor.head.discrete:
        _discrete_actions(graph, actor.head.discrete, hidden)
    return graph.serialize(metadata or {})


def _observations(graph: Graph, actor: Actor) -> dict[int, str]:
    inputs = {}
    for index, sensor in enumerate(actor.spec.observation_specs):
        values = graph.input(f"obs_{index}", *sensor.shape)
        if 0 in sensor.shape:
            continue
        moments = actor.normalizer.sensors[index]
        if isinstance(moments, RunningMoments):
            values = graph.op("Sub", values, graph.constant(moments.mean))
            values = graph.op("Div", values, graph.constant(moments.deviation))
            values = graph.op("Clip", values, min=-CLIP, max=CLIP)
        inputs[index] = values
    return inputs


def _continuous_actions(graph: Graph, gaussian: Gaussian | SquashedGaussian, hidden: str) -> None:
    size = len(gaussian.mean.bias)
    mean = add_dense(graph, gaussian.mean, hidden)
    if isinstance(gaussian, Gaussian):
        spread = graph.constant(gaussian.log_std.exp()[None])
    else:
        least, most = LOG_STD_RANGE
        log_std = graph.op("Clip", add_dense(graph, gaussian.log_std, hidden), min=least, max=most)
        spread = graph.op("Exp", log_std)
    noise = graph.op("Mul", graph.op("RandomNormalLike", mean, dtype=TensorProto.FLOAT), spread)
    for name, raw in (
        ("continuous_actions", graph.op("Add", mean, noise)),
        ("deterministic_continuous_actions", mean),
    ):
        if isinstance(gaussian, Gaussian):
            clipped = graph.op("Clip", raw, min=-ACTION_RANGE, max=ACTION_RANGE)
            graph.output(name, graph.op("Div", clipped, graph.constant(ACTION_RANGE)), size)
        else:
            graph.output(name, graph.op("Tanh", raw), size)
    graph.constant_output("continuous_action_output_shape", [size])


def _discrete_actions(graph: Graph, branches: Branches, hidden: str) -> None:
    masks = graph.input("action_masks", sum(branches.sizes))  # Here 1 = allowed.
    sampled, likeliest = [], []
    for start, end in itertools.pairwise(itertools.accumulate(branches.sizes, initial=0)):
        allowed = graph.op("Slice", masks, axes=[1], starts=[start], ends=[end])
        forbidden = one_minus(graph, allowed)
        logits = graph.op(
            "Mul", add_dense(graph, branches.logits, hidden, slice(start, end)), allowed
        )
        penalty = graph.op("Mul", forbidden, graph.constant(-FORBIDDEN_LOGIT))
        chances = graph.op("Softmax", graph.op("Sub", logits, penalty), axis=1)
        log_chances = graph.op("Log", chances)
        sampled.append(graph.op("Multinomial", log_chances, dtype=TensorProto.INT64, sample_size=1))
        likeliest.append(graph.op("ArgMax", chances, axis=1, keepdims=1))
    for name, parts in (
        ("discrete_actions", sampled),
        ("deterministic_discrete_actions", likeliest),
    ):
        graph.output(name, graph.op("Concat", *parts, axis=1), len(parts), integer=True)
    graph.constant_output("discrete_action_output_shape", [branches.sizes])
