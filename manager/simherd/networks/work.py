"""Counts the multiplications that an actor needs, to choose the device that it runs on."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn

from simherd.networks.actor_critic import Actor


@torch.no_grad()
def multiplications_per_step(actor: Actor) -> int:
    """For one agent. A layer that is applied to each entity or pixel counts that many times."""
    body, device = actor.body, next(actor.parameters()).device
    total = sum(parameter.numel() for parameter in actor.parameters())

    def count_repeats(layer: nn.Module, _: object, outputs: object) -> None:
        nonlocal total
        weight = layer.weight
        if isinstance(weight, Tensor) and weight.ndim > 1 and isinstance(outputs, Tensor):
            total += weight.numel() * max(0, outputs.numel() // max(1, len(weight)) - 1)

    with contextlib.ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in body.modules():
            # TorchScript's layers take no hooks.
            if hasattr(layer, "weight") and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(count_repeats))
        sensors = actor.spec.observation_specs
        body.before_memory([torch.ones(1, *sensor.shape, device=device) for sensor in sensors])
    return total
