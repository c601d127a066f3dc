"""Rows that come and go in any order, in columns that are allocated ahead."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from simherd.specs import Array

NO_ROW = 0
"""A row that is never handed out. An agent with no row reads and writes it, to save masking."""
_LEAST_GROWTH = 256


class RowPool:
    """A growing table of arrays, whose rows are claimed and released in any order."""

    def __init__(self, samples: Mapping[str, Array]) -> None:
        """Each column takes the type and the row shape of its sample."""
        self.columns: dict[str, Array] = {}
        """Keep no view of these arrays, since growing moves them."""
        self.capacity = 1
        self._free = np.zeros(0, np.intp)
        for name, sample in samples.items():
            self.add_column(name, sample)

    @classmethod
    def holding(cls, columns: Mapping[str, Array], in_use: Array) -> RowPool:
        """Takes over the columns of an earlier pool."""
        pool = cls({})
        pool.columns = {name: np.require(each, requirements="O") for name, each in columns.items()}
        pool.capacity = len(next(iter(columns.values())))
        pool._free = np.setdiff1d(np.arange(NO_ROW + 1, pool.capacity), in_use)
        return pool

    def add_column(self, name: str, sample: Array) -> None:
        self.columns[name] = np.zeros((self.capacity, *sample.shape[1:]), sample.dtype)

    @property
    def row_bytes(self) -> int:
        return sum(column[NO_ROW].nbytes for column in self.columns.values())

    def claim(self, count: int) -> Array:
        if count > len(self._free):
            self._grow(self.capacity + max(self.capacity // 8, count, _LEAST_GROWTH))
        rows, self._free = self._free[:count], self._free[count:]
        return rows

    def release(self, rows: Array) -> None:
        self._free = np.concatenate([rows, self._free])

    def _grow(self, capacity: int) -> None:
        for column in self.columns.values():
            # In place, since a replay buffer may have no room for a copy of itself.
            column.resize((capacity, *column.shape[1:]), refcheck=False)
        self._free = np.concatenate([self._free, np.arange(self.capacity, capacity)])
        self.capacity = capacity
