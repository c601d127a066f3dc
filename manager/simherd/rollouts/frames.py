"""Camera frames in the buffer of PPO and POCA, each held once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.specs import Array

_SMALLEST_FRAME_BYTES = 1024
"""A smaller image costs less to copy than to keep track of."""
_VALUES_IN_A_ROLLOUT = 1 << 22


class FrameStore:
    """Holds frames in main memory, so that the buffer's rows need only their numbers.

    Joining, padding and shuffling rows then copies no frame. Other sensors pass through unchanged.
    """

    def __init__(self, finds_duplicates: bool = False) -> None:
        """`finds_duplicates` lets `share` find what `keep` holds, at the price of a hash each."""
        self._finds_duplicates = finds_duplicates
        self._frames: list[Array] = []
        self._number_by_content: dict[tuple[int, bytes], int] = {}
        self._no_frames: list[Array] = []
        """An empty array for each sensor, which has its shape and type."""

    def keep(self, observations: Sequence[Array]) -> list[Array]:
        """Stores a rollout's own frames without copying them, and returns their numbers."""
        self._no_frames = [values[:0].copy() for values in observations]
        return [
            np.array([self._keep(sensor, frame) for frame in values], np.int64)
            if is_stored(values)
            else values
            for sensor, values in enumerate(observations)
        ]

    def share(self, observations: Sequence[Array], rows: Array) -> list[Array]:
        """Numbers these `rows` of groupmates' or next observations, most of which are held."""
        return [
            np.array([self._share(sensor, values[row]) for row in rows], np.int64)
            if is_stored(values)
            else values[rows]
            for sensor, values in enumerate(observations)
        ]

    def look_up(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """Turns numbers back into frames, on the device of the numbers."""
        return [
            self._gather(sensor, values) if values.ndim == 1 else values
            for sensor, values in enumerate(observations)
        ]

    def clear(self) -> None:
        self._frames, self._number_by_content = [], {}

    def _keep(self, sensor: int, frame: Array) -> int:
        number = len(self._frames)
        self._frames.append(frame)
        if self._finds_duplicates:
            first = self._number_by_content.setdefault(_content(sensor, frame), number)
            self._frames[first] = frame  # This frees any copy that `share` had to make.
        return number

    def _share(self, sensor: int, frame: Array) -> int:
        number = self._number_by_content.setdefault(_content(sensor, frame), len(self._frames))
        if number == len(self._frames):
            self._frames.append(frame.copy())  # A view would keep its whole array alive.
        return number

    def _gather(self, sensor: int, numbers: Tensor) -> Tensor:
        chosen = [self._frames[number] for number in numbers.tolist()]
        frames = np.array(chosen) if chosen else self._no_frames[sensor]
        return torch.from_numpy(frames).to(numbers.device)


def is_stored(values: Array) -> bool:
    """Whether a `FrameStore` holds this sensor's observations."""
    row_bytes = values.itemsize * math.prod(values.shape[1:])
    return values.ndim == 4 and row_bytes >= _SMALLEST_FRAME_BYTES


def image_values(spec: BehaviorSpec) -> int:
    """How many values one observation has in all its images."""
    return sum(math.prod(each.shape) for each in spec.observation_specs if len(each.shape) == 3)


def largest_rollout(spec: BehaviorSpec) -> int:
    """Returns a limit in steps, since a rollout's frames are held twice while it is handed over."""
    return max(1, _VALUES_IN_A_ROLLOUT // max(1, image_values(spec)))


def _content(sensor: int, frame: Array) -> tuple[int, bytes]:
    return sensor, hashlib.sha256(np.ascontiguousarray(frame).data).digest()
