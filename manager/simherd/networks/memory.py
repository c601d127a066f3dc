"""The LSTM, initialised as ML-Agents' is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from simherd.networks.layers import built_in, seeded

if TYPE_CHECKING:
    from simherd.networks.export import Graph

_GATES, _FORGET_GATE = 4, 1
# torch orders an LSTM's gates as input, forget, cell, output; ONNX as input, output, forget, cell.
_ONNX_GATE_ORDER = [0, 3, 1, 2]


@built_in
class Memory(nn.Module):
    """One LSTM layer. Its state is one vector: the hidden state, followed by the cell's."""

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

    def to_onnx(self, graph: Graph, values: str) -> str:
        """Also adds the model's `recurrent_in` and `recurrent_out`."""
        units, lstm = self.units, self.lstm

        def gates(*names: str) -> str:
            parts = [getattr(lstm, name).unflatten(0, (_GATES, units)) for name in names]
            reordered = torch.cat([part[_ONNX_GATE_ORDER] for part in parts])
            return graph.constant(reordered.flatten(0, 1).unsqueeze(0))

        def swap_batch_and_time(values: str) -> str:
            return graph.op("Transpose", values, perm=[1, 0, 2])

        state = swap_batch_and_time(graph.input("recurrent_in", 1, 2 * units))
        hidden = graph.op("Slice", state, axes=[2], starts=[0], ends=[units])
        cell = graph.op("Slice", state, axes=[2], starts=[units], ends=[2 * units])
        inputs = [
            swap_batch_and_time(graph.reshape(values, 1, lstm.input_size)),
            gates("weight_ih_l0"),
            gates("weight_hh_l0"),
            gates("bias_ih_l0", "bias_hh_l0"),
            "",  # No sequence lengths.
            hidden,
            cell,
        ]
        outputs, hidden, cell = graph.ops("LSTM", 3, inputs, hidden_size=units)
        state = swap_batch_and_time(graph.op("Concat", hidden, cell, axis=2))
        graph.output("recurrent_out", state, 1, 2 * units)
        return graph.reshape(swap_batch_and_time(graph.op("Squeeze", outputs, axes=[1])), units)
