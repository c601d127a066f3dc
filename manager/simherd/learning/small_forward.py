"""A small dense actor's forward pass in NumPy, which on a few rows takes half of torch's time."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from simherd.learning.arithmetic import MOST_NUMPY_PRODUCTS
from simherd.specs import Array

_MOST_ROWS = 192
_FEWEST_ROWS_AT_ONCE = 8


class SmallForward:
    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Weights and biases, on the CPU. All but the last are followed by Swish."""
        # swish(x) = h (1 + tanh h), with h = x / 2. Unlike the form with exp, it cannot overflow.
        halves = [0.5] * (len(layers) - 1) + [1.0]
        self._layers = [
            (np.ascontiguousarray(weight.numpy().T) * half, bias.numpy() * half)
            for (weight, bias), half in zip(layers, halves, strict=True)
        ]
        self._rows_at_once = MOST_NUMPY_PRODUCTS // max(weight.numel() for weight, _ in layers)

    def suits(self, rows: int) -> bool:
        return rows <= _MOST_ROWS and self._rows_at_once >= min(rows, _FEWEST_ROWS_AT_ONCE)

    def __call__(self, values: Array) -> Array:
        rows = len(values)
        values = values.reshape(-1, _largest_divisor(rows, self._rows_at_once), values.shape[1])
        for weight, bias in self._layers[:-1]:
            values = values @ weight
            values += bias
            values += values * np.tanh(values)
        weight, bias = self._layers[-1]
        outputs: Array = (values @ weight + bias).reshape(rows, -1)
        return outputs


@functools.cache
def _largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(min(number, most), 0, -1) if number % each == 0)
