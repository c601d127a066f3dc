"""`bfloat16: true`: an update's products between hidden layers, with 8 bits of precision.

Weights, sums and Adam stay float32. So do the first layer, whose observations may be far from
zero, and the heads, whose rounding would go straight into the actions' probabilities.
"""

from __future__ import annotations

import logging

import torch
from torch import nn

from simherd.networks import products
from simherd.networks.attention import SelfAttention
from simherd.networks.layers import DenseStack

_log = logging.getLogger(__name__)


def use_bfloat16(networks: nn.ModuleDict, device: torch.device, is_written_out: bool) -> None:
    """Call it before the forms with written-out gradients are made. Warns if it cannot."""
    layers = []
    own = nn.ModuleList(each for name, each in networks.items() if name != "signals")
    for module in own.modules():
        if isinstance(module, DenseStack):
            layers += module.dense[1:]
        elif isinstance(module, SelfAttention):
            layers += [module.query, module.key, module.value, module.out]
    if device.type != "cpu":
        reason = f"it is for the CPU, and this behavior learns on {device}"
    elif not products.has_bfloat16():
        reason = "this processor, or this version of torch, has no fast bfloat16"
    elif not (is_written_out and layers):
        reason = (
            "it needs only vector observations, two or more layers and a critic of its own, with "
            "no memory, goal, other activation, layer_norm or plug-in"
        )
    else:
        for layer in layers:
            layer.learns_in_bfloat16 = True
        return
    _log.warning("hyperparameters.bfloat16 has no effect: %s.", reason)
