"""Exposes a model's discrete probabilities, which show errors that its chosen actions hide."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from simherd.specs import Array

PROBABILITIES, LOGITS = "probabilities of branch ", "logits of branch "
_LOGIT_ROUNDING = 2**-20
"""The relative error of a float32 sum that is added up in another order."""


def probabilities_name(branch: int) -> str:
    return f"{PROBABILITIES}{branch}"


def with_probabilities(model: onnx.ModelProto) -> bytes:
    """Adds an output for the input of each branch's ArgMax, and one for that of its Softmax."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)

    def expose_input(node: onnx.NodeProto, name: str) -> None:
        exposed.graph.node.append(onnx.helper.make_node("Identity", node.input, [name]))
        exposed.graph.output.append(onnx.ValueInfoProto(name=name))

    producers = {name: node for node in model.graph.node for name in node.output}
    joined = producers.get("deterministic_discrete_actions")
    for branch, name in enumerate(joined.input if joined and joined.op_type == "Concat" else ()):
        if (choice := producers.get(name)) and choice.op_type == "ArgMax":
            expose_input(choice, probabilities_name(branch))
            if (softmax := producers.get(choice.input[0])) and softmax.op_type == "Softmax":
                expose_input(softmax, f"{LOGITS}{branch}")
    return bytes(exposed.SerializeToString())


def rounding_from_logits(name: str, outputs: Mapping[str, Array]) -> Array | float:
    """How far rounded logits may move the output `name`, for each agent.

    It matters for action values, which may be in the thousands and yet close to one another.
    """
    logits = outputs.get(name.replace(PROBABILITIES, LOGITS))
    if logits is None or not name.startswith(PROBABILITIES):
        return 0.0
    best: Array = np.nan_to_num(logits.max(-1, keepdims=True), posinf=0, neginf=0)
    return _LOGIT_ROUNDING * np.abs(best)
