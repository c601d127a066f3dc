"""The operations that written-out gradients are made of, in torch and in NumPy.

On small arrays a NumPy call costs a third of a torch call. Both work on the same memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from simherd.learning.layers import joined

Values: TypeAlias = Any
"""A tensor or an array, as the arithmetic has it. Operators mean the same on both."""

_MOST_NUMPY_VALUES = 1 << 14
"""In a layer's output. Beyond that torch's fewer passes over the values count for more."""
MOST_NUMPY_PRODUCTS = 1 << 18
"""In one matrix product. Beyond that OpenBLAS starts threads, which spin beside the simulators."""


class Arithmetic:
    """In torch, on any device."""

    library: Any = torch
    """For the functions that have one name and meaning in both."""

    def view(self, tensor: Tensor) -> Values:
        return tensor

    def tensor(self, values: Values) -> Tensor:
        return torch.as_tensor(values)

    def joined(self, parts: Sequence[Values]) -> Values:
        return joined(parts)

    def product(self, left: Values, right: Values, out: Values = None) -> Values:
        return torch.mm(left, right, out=out)

    def affine(self, inputs: Values, weight: Values, bias: Values) -> Values:
        return torch.addmm(bias, inputs, weight.T)

    def sum_rows(self, values: Values, out: Values) -> None:
        torch.sum(values, 0, out=out)

    def swish(self, values: Values) -> Values:
        """In place. Returns the slope."""
        gate = values.sigmoid()
        # With y = x s(x), dy/dx = y + s (1 - y). torch's own kernel takes three times as long.
        return torch.lerp(values.mul_(gate), gate.new_ones(()), gate)


class NumPyArithmetic(Arithmetic):
    library = np

    def view(self, tensor: Tensor) -> Values:
        return tensor.numpy()

    def tensor(self, values: Values) -> Tensor:
        return torch.from_numpy(np.asarray(values))

    def joined(self, parts: Sequence[Values]) -> Values:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def product(self, left: Values, right: Values, out: Values = None) -> Values:
        if len(left) * right.size <= MOST_NUMPY_PRODUCTS:
            return np.dot(left, right, out)
        if out is None:
            out = np.empty((len(left), right.shape[1]), np.float32)
        torch.mm(torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(out))
        return out

    def affine(self, inputs: Values, weight: Values, bias: Values) -> Values:
        outputs = self.product(inputs, weight.T)
        outputs += bias
        return outputs

    def sum_rows(self, values: Values, out: Values) -> None:
        np.add.reduce(values, 0, out=out)

    def swish(self, values: Values) -> Values:
        gate = values * 0.5
        np.tanh(gate, gate)  # s(x) = (1 + tanh(x / 2)) / 2
        gate *= 0.5
        gate += 0.5
        values *= gate
        gate *= 1 - values
        gate += values
        return gate


def arithmetic_for(rows: int, width: int, device: torch.device) -> Arithmetic:
    is_small = device.type == "cpu" and rows * width <= _MOST_NUMPY_VALUES
    return NumPyArithmetic() if is_small else Arithmetic()
