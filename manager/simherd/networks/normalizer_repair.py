"""Finds and mends stored statistics that an outlier or a large offset has made useless."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import torch
from mlagents_envs.base_env import ObservationSpec
from torch import nn

from simherd.networks.normalizer import Normalizer, RunningMoments
from simherd.specs import Array, describe_sensor

_ROWS_TO_JUDGE = 1000
_BLIND = 100
"""An input is blind if its deviation is above this, and this many times its values' range."""
_NEAR_MEAN = 0.25
"""Within this many deviations a blind input looks like zero, so centering it changes nothing."""
_FADE_IN_FROM, _ROWS_TO_HALVE = 10, 8192
"""A mended input starts at a tenth of its strength, so that the policy can get used to it."""
_log = logging.getLogger(__name__)


class NormalizerRepair:
    """Compares the normalizers in loaded `networks` with the first observations that arrive."""

    def __init__(
        self, behavior: str, sensors: Sequence[ObservationSpec], networks: nn.Module
    ) -> None:
        self._behavior = behavior
        self._sensors = sensors
        self._stored = [
            (sensor, moments)
            for normalizer in networks.modules()
            if isinstance(normalizer, Normalizer)
            for sensor, moments in enumerate(normalizer.sensors)
            if isinstance(moments, RunningMoments) and (moments.deviation > _BLIND).any()
        ]
        self._first_rows: dict[int, list[Array]] = {sensor: [] for sensor, _ in self._stored}
        self._rows_seen = 0
        self._fading_in: list[tuple[RunningMoments, int]] = []
        self._excess = float(_FADE_IN_FROM)

    def observe(self, observations: Sequence[Array]) -> None:
        added = len(observations[0])
        if self._fading_in and self._excess > 1:
            factor = min(self._excess, 2 ** (added / _ROWS_TO_HALVE))
            self._excess /= factor
            for moments, index in self._fading_in:
                moments.squared_deviations[index] /= factor**2
        if self._first_rows:
            for sensor, parts in self._first_rows.items():
                parts.append(observations[sensor])
            self._rows_seen += added
            if self._rows_seen >= _ROWS_TO_JUDGE:
                self._check_first_rows()
                self._first_rows = {}

    def _check_first_rows(self) -> None:
        repaired: dict[str, None] = {}
        left: dict[str, None] = {}
        for sensor, moments in self._stored:
            rows = np.concatenate(self._first_rows[sensor], dtype=np.float64)
            mean, deviation = moments.mean.cpu().numpy(), moments.deviation.cpu().numpy()
            span = np.ptp(rows, axis=0)
            is_blind = (span > 0) & (deviation > _BLIND * np.maximum(span, 1))
            for index in np.flatnonzero(is_blind).tolist():
                values = rows[:, index]
                name = (
                    f"index {index} of {describe_sensor(sensor, self._sensors[sensor].name)} has "
                    f"a stored deviation of {deviation[index]:.3g}, but varies by {span[index]:.3g}"
                )
                if abs(values.mean() - mean[index]) < _NEAR_MEAN * deviation[index]:
                    self._repair(moments, index, values)
                    repaired.setdefault(name)
                else:
                    left.setdefault(name)
        if repaired:
            self._warn(list(repaired), "Its statistics start afresh, and it is faded in.")
        if left:
            self._warn(
                list(left),
                "It is left so, as the policy may rely on it. If it no longer takes very large "
                "values, start a new run.",
            )

    def _repair(self, moments: RunningMoments, index: int, values: Array) -> None:
        variance = _FADE_IN_FROM**2 * values.var()
        moments.mean[index] = torch.tensor(values.mean())
        moments.squared_deviations[index] = torch.tensor(variance * int(moments.count))
        self._fading_in.append((moments, index))

    def _warn(self, inputs: list[str], sequel: str) -> None:
        _log.warning(
            "The normalizer of %s is blind to an input, as after a huge outlier: %s%s. %s",
            self._behavior,
            inputs[0],
            f" (and {len(inputs) - 1} more like it)" if len(inputs) > 1 else "",
            sequel,
        )
