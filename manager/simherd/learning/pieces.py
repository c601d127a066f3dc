"""Gradient accumulation: the gradient of a large minibatch of images, a piece at a time.

On its way through a network a frame takes about fifteen times its bytes, so a minibatch of a tenth
of the buffer would need more memory than the buffer. The pieces add up to the same gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.learning.frames import image_values
from simherd.learning.rows import Rows

_VALUES_IN_A_PIECE, _FEWEST_ROWS = 1 << 20, 16
_PIECES_IN_A_BUFFER = 256
"""Larger pieces are faster, and beside a larger buffer they count for as little."""
_R = TypeVar("_R", bound=Rows)


def rows_in_a_piece(
    spec: BehaviorSpec, device: torch.device, buffer_size: int, copies: int = 1
) -> int | None:
    """If each row brings `copies` observations. None is no limit: a GPU needs large batches."""
    if device.type != "cpu" or not (values := image_values(spec)):
        return None
    rows = max(_FEWEST_ROWS, _VALUES_IN_A_PIECE // values, buffer_size // _PIECES_IN_A_BUFFER)
    return max(1, rows // copies)


def accumulate(
    gradient: Tensor,
    batch: _R,
    most_rows: int | None,
    compute: Callable[[_R, float], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """Leaves the whole batch's gradient in `gradient`, and returns its statistics.

    `compute` gets a piece and its share of the batch. It overwrites `gradient` with that of a mean
    over the piece's rows, and returns means too.
    """
    if most_rows is None or len(batch) <= most_rows:
        return compute(batch, 1.0)
    total, stats = torch.zeros_like(gradient), dict[str, Tensor]()
    for piece in batch.pieces(most_rows):
        share = piece.real_count / batch.real_count
        for tag, value in compute(piece, share).items():
            stats[tag] = share * value.detach() + stats.get(tag, 0.0)
        total.add_(gradient, alpha=share)
    gradient.copy_(total)
    return stats
