"""Counts the multiplications that an actor needs, to choose the device that it runs on."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from simherd.networks.actor_critic import Actor

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)


@torch.no_grad()
def multiplications_per_step(actor: Actor) -> int:
    """Counts them for one agent. A layer counts once for each entity or pixel that it is run on."""
    body, device = actor.body, next(actor.parameters()).device
    tables = [each for each in body.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    total = _size_of(actor) - sum(map(_size_of, tables))

    def count_repeats(layer: nn.Module, _: object, outputs: Any) -> None:
        nonlocal total
        if isinstance(layer, _SEQUENCE_LAYERS):
            size, places = _size_of(layer), outputs[0].data.shape[:-1].numel()
        elif isinstance(weight := layer.weight, Tensor) and isinstance(outputs, Tensor):
            size, places = weight.numel(), outputs.numel() // max(1, len(weight))
        else:
            return
        total += size * max(0, places - 1)

    with contextlib.ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in body.modules():
            has_matrix = getattr(getattr(layer, "weight", None), "ndim", 0) > 1
            is_counted = isinstance(layer, _SEQUENCE_LAYERS) or (has_matrix and layer not in tables)
            if is_counted and not isinstance(layer, torch.jit.ScriptModule):  # That takes no hook.
                hooks.enter_context(layer.register_forward_hook(count_repeats))
        sensors = actor.spec.observation_specs
        body.before_memory([torch.ones(1, *sensor.shape, device=device) for sensor in sensors])
    return total


def _size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
