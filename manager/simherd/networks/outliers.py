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
"""A value this near to the mean is no outlier, unless the input is known to be much finer."""
_HEAVY_TAIL = 50
"""A value within this many deviations is no outlier, however few values there have been."""
_BULK_DEVIATIONS = 100
_RECURRING = 32
"""This many varied outliers of one order of magnitude show that the input's scale is wider."""
_LASTING = 512
"""This many outliers in a row show that the input has moved."""


def outlier_distance(squared_deviations: Array, count: int) -> Array:
    """Returns how far from the mean a value may lie without being an outlier."""
    least = _ORDINARY**2 * np.minimum(squared_deviations, 1)
    share = max(4, _HEAVY_TAIL**2 / count)
    limit: Array = np.sqrt(np.maximum(share * squared_deviations, least))
    return limit


def robust_center_and_distance(rows: Array) -> tuple[Array, Array]:
    """Estimates each column's center and outlier distance, when there are no statistics yet."""
    values = np.where(np.abs(rows) < SENTINEL, rows, np.nan).astype(np.float64)
    values[:, np.isnan(values).all(0)] = 0
    center = np.nanquantile(values, 0.5, axis=0, method="lower")
    median, most = np.nanquantile(np.abs(values - center), [0.5, 0.95], axis=0, method="lower")
    limit = np.maximum(_BULK_DEVIATIONS * median, np.minimum(_BULK_DEVIATIONS * most, _ORDINARY))
    return center, np.where(limit > 0, np.minimum(limit, SENTINEL), _ORDINARY)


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
        self, index: int, column: Array, mean: float, limit: float, seen: int
    ) -> tuple[Array, bool]:
        """Returns the values that count, and whether they replace the statistics so far.

        `seen` is the number of rows before this `column` of input `index`.
        """
        values = column[np.abs(column) < SENTINEL].astype(np.float64)
        distances = np.abs(values - mean)
        is_usual = distances <= limit
        if is_usual.all():
            return values, False
        history = self._histories[index]
        history.latest.extend(values[~is_usual][-_RECURRING:].tolist())
        if wider := _wider_distance(history.latest, mean):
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


def _wider_distance(outliers: deque[float], mean: float) -> float | None:
    if len(outliers) < _RECURRING:
        return None
    values, distances = sorted(outliers), sorted(abs(value - mean) for value in outliers)
    near, far = distances[_RECURRING // 4], distances[-_RECURRING // 4]
    spread = values[-_RECURRING // 8] - values[_RECURRING // 8]
    return 10 * far if far < 10 * near and spread > near / 100 else None


def _follow_move(history: _History, mean: float) -> tuple[Array, bool]:
    """Restarts the statistics at an input's new level, unless it only goes back and forth."""
    values = np.array(history.in_a_row)
    history.in_a_row.clear()
    history.latest.clear()
    (center,), (limit,) = robust_center_and_distance(values[:, None])
    kept = values[np.abs(values - center) <= limit]
    former, history.former_mean = history.former_mean, mean
    has_returned = former is not None and abs(center - former) < abs(center - mean) / 2
    return kept, bool(np.ptp(kept) > 0 and not has_returned)
