"""Which values of an input count towards the normalizer's statistics.

An outlier is a value that alone would multiply the variance. It is left out, so the network sees
it at the normalizer's clip, and the input's usual values stay distinct. Outliers that keep coming
are a real change, unless they are all but one value amid usual ones, which is a sentinel.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from simherd.specs import Array

SENTINEL = 1e33
"""From here up, a value means "none", as float.MaxValue does, and never counts."""
_ORDINARY = 10.0
"""So near to the mean, nothing is an outlier, unless the input is known to be much finer."""
_HEAVY_TAIL = 50
"""In deviations. Nothing nearer is an outlier either, however few values there have been."""
_BULK_DEVIATIONS = 100
_RECURRING = 32
"""Outliers that, if they vary and yet are of one order of magnitude, show a wider scale."""
_LASTING = 512
"""Outliers in a row that show that the input has moved."""


def reach_of(squared_deviations: Array, count: int) -> Array:
    """How far from the mean a value may lie."""
    least = _ORDINARY**2 * np.minimum(squared_deviations, 1)
    share = max(4, _HEAVY_TAIL**2 / count)
    reach: Array = np.sqrt(np.maximum(share * squared_deviations, least))
    return reach


def bulk_of(rows: Array) -> tuple[Array, Array]:
    """The center and the reach of each column, where there are no statistics to go by."""
    values = np.where(np.abs(rows) < SENTINEL, rows, np.nan).astype(np.float64)
    values[:, np.isnan(values).all(0)] = 0
    center = np.nanquantile(values, 0.5, axis=0, method="lower")
    median, most = np.nanquantile(np.abs(values - center), [0.5, 0.95], axis=0, method="lower")
    reach = np.maximum(_BULK_DEVIATIONS * median, np.minimum(_BULK_DEVIATIONS * most, _ORDINARY))
    return center, np.where(reach > 0, np.minimum(reach, SENTINEL), _ORDINARY)


@dataclass
class _History:
    """One input's outliers."""

    latest: deque[float] = field(default_factory=lambda: deque(maxlen=_RECURRING))
    in_a_row: list[float] = field(default_factory=list)
    row_ends_at: int = 0
    former_mean: float | None = None


class OutlierFilter:
    """Remembers the outliers of one sensor's inputs, in order to tell when they are the rule."""

    def __init__(self) -> None:
        self._histories: defaultdict[int, _History] = defaultdict(_History)

    def screen(
        self, index: int, column: Array, mean: float, reach: float, seen: int
    ) -> tuple[Array, bool]:
        """The values that count, and whether they replace the statistics so far.

        `seen` is the number of rows before this `column` of input `index`.
        """
        values = column[np.abs(column) < SENTINEL].astype(np.float64)
        distances = np.abs(values - mean)
        is_usual = distances <= reach
        if is_usual.all():
            return values, False
        history = self._histories[index]
        history.latest.extend(values[~is_usual][-_RECURRING:].tolist())
        if wider := _wider_reach(history.latest, mean):
            history.latest.clear()
            return values[distances <= wider], False
        if is_usual.any():
            return values[is_usual], False

        if history.row_ends_at != seen:
            history.in_a_row.clear()
        history.in_a_row += values.tolist()
        history.row_ends_at = seen + len(column)
        if len(history.in_a_row) < _LASTING:
            return values[:0], False
        return _follow_move(history, mean)


def _wider_reach(outliers: deque[float], mean: float) -> float | None:
    if len(outliers) < _RECURRING:
        return None
    values, distances = sorted(outliers), sorted(abs(value - mean) for value in outliers)
    near, far = distances[_RECURRING // 4], distances[-_RECURRING // 4]
    spread = values[-_RECURRING // 8] - values[_RECURRING // 8]
    return 10 * far if far < 10 * near and spread > near / 100 else None


def _follow_move(history: _History, mean: float) -> tuple[Array, bool]:
    """Old statistics would hide the detail at the new place. But an input may go back and forth."""
    values = np.array(history.in_a_row)
    history.in_a_row.clear()
    history.latest.clear()
    (center,), (reach,) = bulk_of(values[:, None])
    kept = values[np.abs(values - center) <= reach]
    former, history.former_mean = history.former_mean, mean
    has_returned = former is not None and abs(center - former) < abs(center - mean) / 2
    return kept, bool(np.ptp(kept) > 0 and not has_returned)
