"""Rows that come and go in any order, in columns that are allocated ahead."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from simherd.specs import Array

NO_ROW = 0
"""Never handed out. Reads and writes for an agent with no row go here, which saves masking."""
_FIRST_CAPACITY = 256


class RowPool:
    def __init__(self, samples: Mapping[str, Array]) -> None:
        """Each column takes the type and the row shape of its sample."""
        self.columns = {
            name: np.zeros((1, *sample.shape[1:]), sample.dtype) for name, sample in samples.items()
        }
        self.capacity = 1
        self._free = np.zeros(0, np.intp)

    def claim(self, count: int) -> Array:
        if count > len(self._free):
            self._grow(max(2 * self.capacity, self.capacity + count, _FIRST_CAPACITY))
        rows, self._free = self._free[:count], self._free[count:]
        return rows

    def release(self, rows: Array) -> None:
        self._free = np.concatenate([rows, self._free])

    def _grow(self, capacity: int) -> None:
        for name, column in self.columns.items():
            self.columns[name] = np.zeros((capacity, *column.shape[1:]), column.dtype)
            self.columns[name][: self.capacity] = column
        self._free = np.concatenate([self._free, np.arange(self.capacity, capacity)])
        self.capacity = capacity
