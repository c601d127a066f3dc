"""Gradient accumulation: the gradient of a large minibatch of images, in several micro-batches.

On its way through a network a frame takes about fifteen times its bytes, so a minibatch of a tenth
of the buffer would need more memory than the buffer. The parts add up to the same gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.rollouts.batches import Rows
from simherd.rollouts.frames import image_values

_VALUES_IN_A_MICRO_BATCH, _FEWEST_ROWS = 1 << 20, 16
_MICRO_BATCHES_IN_A_BUFFER = 256
"""Larger ones are faster, and beside a larger buffer their memory counts for as little."""
_Rows = TypeVar("_Rows", bound=Rows)


def micro_batch_rows(
    spec: BehaviorSpec, device: torch.device, buffer_size: int, observations_per_row: int = 1
) -> int | None:
    """Returns the most rows for one backward pass. A GPU needs large batches, so there is none."""
    if device.type != "cpu" or not (values := image_values(spec)):
        return None
    rows = max(
        _FEWEST_ROWS, _VALUES_IN_A_MICRO_BATCH // values, buffer_size // _MICRO_BATCHES_IN_A_BUFFER
    )
    return max(1, rows // observations_per_row)


def accumulate_gradients(
    gradient: Tensor,
    batch: _Rows,
    most_rows: int | None,
    backward: Callable[[_Rows, float], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """Leaves the whole batch's gradient in `gradient`, and returns its statistics.

    `backward` gets a micro-batch and its share of the batch. It overwrites `gradient` with that of
    a mean over those rows, and returns means too.
    """
    if most_rows is None or len(batch) <= most_rows:
        return backward(batch, 1.0)
    total, stats = torch.zeros_like(gradient), dict[str, Tensor]()
    for part in batch.split(most_rows):
        share = part.valid_count / batch.valid_count
        for tag, value in backward(part, share).items():
            stats[tag] = share * torch.as_tensor(value).detach() + stats.get(tag, 0.0)
        total.add_(gradient, alpha=share)
    gradient.copy_(total)
    return stats
