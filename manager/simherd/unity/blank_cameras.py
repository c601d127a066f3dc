"""Notices cameras that render nothing. Unity reports no error, and training would learn nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import KnownFailure
from simherd.specs import Array, describe_sensor

_NULL_DEVICE_GREY = 205 / 255
_TOLERANCE = 1.5 / 255
_DARKEST_GREY, _LIGHTEST_GREY = 0.05, 0.95  # Grid sensors send zeros and ones.
_MOST_FLAT_STEPS = 20


class BlankCameraDetector:
    """Looks at each image sensor of one behavior until it has shown a real frame."""

    def __init__(self, behavior: str, spec: BehaviorSpec, no_graphics: bool) -> None:
        self._behavior = behavior
        self._sensors = spec.observation_specs
        self._no_graphics = no_graphics
        self.flat_steps = {
            index: 0
            for index, sensor in enumerate(self._sensors)
            if len(sensor.shape) == 3 and min(sensor.shape) > 0
        }
        """For each sensor that is still in doubt, its steps of flat grey in a row."""

    def check(self, observations: Sequence[Array]) -> None:
        for index in list(self.flat_steps):
            level = _flat_level(observations[index])
            if level == 0:  # An empty grid, or a fade from black: it proves nothing either way.
                self.flat_steps[index] = 0
            elif level is not None and self._is_suspect(level):
                self.flat_steps[index] += 1
                certain = self._no_graphics and _is_null_device_grey(level)
                if certain or self.flat_steps[index] >= _MOST_FLAT_STEPS:
                    raise self._failure(index, level)
            else:
                del self.flat_steps[index]

    def _is_suspect(self, level: float) -> bool:
        if self._no_graphics:
            return _DARKEST_GREY < level < _LIGHTEST_GREY
        return _is_null_device_grey(level)

    def _failure(self, index: int, level: float) -> KnownFailure:
        sensor = describe_sensor(index, self._sensors[index].name)
        steps = self.flat_steps[index]
        duration = f" for {steps} steps in a row" if steps > 1 else ""
        reason = (
            "the player runs without graphics"
            if self._no_graphics
            else "the player is likely a server build, or has no graphics device"
        )
        return KnownFailure(
            "blank-camera",
            f"In behavior {self._behavior}, {sensor}, every pixel is {level:.3f}{duration}: "
            f"{reason}.",
        )


def _is_null_device_grey(level: float) -> bool:
    return abs(level - _NULL_DEVICE_GREY) <= _TOLERANCE


def _flat_level(frames: Array) -> float | None:
    """Returns the value, in 0..1, that all pixels of all agents share, or None if they differ."""
    if not frames.any():
        return 0.0
    scale = 255 if frames.dtype == np.uint8 else 1
    darkest, lightest = frames.min(axis=(2, 3)) / scale, frames.max(axis=(2, 3)) / scale
    # A stack's unfilled frames are black, and come first.
    filled = np.logical_or.accumulate((darkest != 0) | (lightest != 0), axis=1)
    level = float(lightest[filled].max())
    return level if level - darkest[filled].min() <= _TOLERANCE else None
