"""Adds the action outputs that Unity reads to an ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simherd.networks.export import Graph

MASKED_LOGIT = -1e8
"""The logit of an action that is not available, in training as in an exported model."""


def add_discrete_outputs(
    graph: Graph,
    logits: Sequence[str],
    sizes: Sequence[int],
    samples: bool,
    noisy_logits: Sequence[str] = (),
) -> None:
    """Masks each branch's logits, and takes the likeliest actions as the deterministic ones.

    The sampled ones are the best of any `noisy_logits`, or else drawn if it `samples`.
    """
    masks = graph.input("action_masks", sum(sizes))  # Here 1 means available.
    sampled, likeliest = [], []

    def masked_probs(own: str, start: int, end: int) -> str:
        available = graph.op("Slice", masks, axes=[1], starts=[start], ends=[end])
        penalty = graph.op("Mul", graph.one_minus(available), graph.constant(-MASKED_LOGIT))
        return graph.op(
            "Softmax", graph.op("Sub", graph.op("Mul", own, available), penalty), axis=1
        )

    for branch, bounds in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
        probs = masked_probs(logits[branch], *bounds)
        likeliest.append(graph.op("ArgMax", probs, axis=1, keepdims=1))
        if noisy_logits:
            noisy = masked_probs(noisy_logits[branch], *bounds)
            sampled.append(graph.op("ArgMax", noisy, axis=1, keepdims=1))
        else:
            sampled.append(graph.multinomial(graph.op("Log", probs)) if samples else likeliest[-1])
    graph.discrete_outputs(graph.concat(sampled), graph.concat(likeliest), sizes)


def add_continuous_outputs(
    graph: Graph, mean: str, std: str, scaled: Callable[[str], str], size: int
) -> None:
    noise = graph.op("Mul", graph.normal_like(mean), std)
    graph.continuous_outputs(scaled(graph.op("Add", mean, noise)), scaled(mean), size)
