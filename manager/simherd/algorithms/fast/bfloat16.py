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


def use_bfloat16(networks: nn.Module, device: torch.device, is_written_out: bool) -> None:
    """Call it before the forms with written-out gradients are made. Warns if it cannot."""
    if device.type != "cpu":
        reason = f"it is for the CPU, and this behavior learns on {device}"
    elif not products.has_bfloat16():
        reason = "this processor, or this version of torch, has no fast bfloat16"
    elif not is_written_out:
        reason = (
            "it needs a critic of its own, plain dense networks on vector observations, and no "
            "plug-in"
        )
    else:
        for module in networks.modules():
            if isinstance(module, DenseStack):
                for layer in module.dense[1:]:
                    layer.learns_in_bfloat16 = True
            elif isinstance(module, SelfAttention):
                for layer in (module.query, module.key, module.value, module.out):
                    layer.learns_in_bfloat16 = True
        return
    _log.warning("hyperparameters.bfloat16 has no effect: %s.", reason)
