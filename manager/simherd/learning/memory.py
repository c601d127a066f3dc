"""`memory`: one LSTM layer, and how trajectories are cut into sequences for it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simherd.learning.layers import seeded
from simherd.specs import Array

_GATES, _FORGET_GATE = 4, 1


class Memory(nn.Module):
    """Its state is one vector of `memory_size`: the hidden state, then the cell's."""

    def __init__(self, inputs: int, memory_size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.units = memory_size // 2
        with seeded(generator), torch.no_grad():
            self.lstm = nn.LSTM(inputs, self.units, batch_first=True)
            for name, parameter in self.lstm.named_parameters():
                for gate, part in enumerate(parameter.chunk(_GATES)):
                    if name.startswith("weight"):
                        nn.init.xavier_uniform_(part)
                    else:
                        part.fill_(gate == _FORGET_GATE)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy clones each weight apart, and cuDNN needs them back in one buffer."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.lstm.flatten_parameters()

    def forward(self, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`values` are the rows of equally long sequences, and `state` has one row for each."""
        hidden, cell = (half.contiguous() for half in state.unsqueeze(0).chunk(2, 2))
        outputs, after = self.lstm(values.view(len(state), -1, values.shape[1]), (hidden, cell))
        return outputs.flatten(0, 1), torch.cat(after, 2)[0]


def cut_into_sequences(lengths: Array, sequence_length: int) -> tuple[Array, Array]:
    """For trajectories that lie end to end: [sequences, length] rows, and which are no padding.

    Padding repeats a trajectory's last row. It comes last, so it changes nothing that counts.
    """
    ends = lengths.cumsum()
    counts = -(-lengths // sequence_length)
    trajectory = np.repeat(np.arange(len(lengths)), counts)
    within = np.arange(counts.sum()) - (counts.cumsum() - counts)[trajectory]
    starts = (ends - lengths)[trajectory] + within * sequence_length
    rows = starts[:, None] + np.arange(sequence_length)
    last = ends[trajectory, None] - 1
    return np.minimum(rows, last), rows <= last
