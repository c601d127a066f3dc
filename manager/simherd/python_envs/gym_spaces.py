"""Gymnasium's spaces as the sensors and actions of a behavior."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from mlagents_envs.base_env import ActionSpec, DimensionProperty, ObservationSpec, ObservationType

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs.gym_actions import BoxRange, branches_of
from simherd.python_envs.values import (
    FIX_THE_SPACE,
    Warn,
    exact_cast,
    not_finite,
    observed_array,
    observed_parts,
)
from simherd.specs import Array, ImageFormat

_MOST_CHANNELS = 16
_SMALLEST_PICTURE = 20
"""The side from which a Box is taken for a picture, if it is not declared as an image."""
_PLAIN, _SPATIAL = DimensionProperty.NONE, DimensionProperty.TRANSLATIONAL_EQUIVARIANCE


class _Branch(NamedTuple):
    """One level of the path into a Dict or Tuple space: which of its keys is taken."""

    name: str
    keys: list[Any] | range
    place: int


class _Leaf(NamedTuple):
    """A space that holds no other spaces, with the path that leads to it."""

    name: str
    """As in code: `observation['camera']`."""
    path: tuple[_Branch, ...]
    space: Any


def _leaves(space: Space[Any], name: str, path: tuple[_Branch, ...] = ()) -> Iterator[_Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = list(space) if isinstance(space, spaces.Dict) else range(len(space))
        for place, key in enumerate(keys):
            yield from _leaves(space[key], f"{name}[{key!r}]", (*path, _Branch(name, keys, place)))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield _Leaf(name, path, space)
    else:
        raise KnownFailure(
            "bad-behavior",
            f"The environment's {name} has the space {space}, which has no fixed size.",
            "Use Box, Discrete, MultiDiscrete or MultiBinary spaces, alone or in a Dict or Tuple. "
            "HerdVectorEnv takes every space.",
        )


class Sensor:
    """Reads one array of an observation as a float32 vector. Subclasses read images and choices."""

    channels_last = False
    """Whether it is an image whose channels the environment gives on the last axis."""

    def __init__(self, leaf: _Leaf, shape: tuple[int, ...], warn: Warn) -> None:
        self._name, self._path, self._space = leaf
        self._warn = warn
        properties = (_PLAIN, _SPATIAL, _SPATIAL)[: len(shape)]
        name = ".".join(str(branch.keys[branch.place]) for branch in leaf.path) or "observation"
        self.spec = ObservationSpec(
            tuple(map(int, shape)), properties, ObservationType.DEFAULT, name
        )

    def read(self, observation: Any) -> Array:
        """Returns this sensor's values as a copy, since environments reuse their arrays."""
        for name, keys, place in self._path:
            if place:
                observation = observation[keys[place]]
            else:  # The first sensor of a Dict or Tuple checks it for all.
                observation = observed_parts(observation, keys, name, self._warn)[0]
        return self._convert(observed_array(observation, self._space.shape, self._name))

    def _convert(self, given: Array) -> Array:
        values = given.astype(np.float32).ravel()
        if not np.isfinite(values).all():
            raise not_finite(given.ravel(), values, f"its {self._name}")
        if given.dtype.kind in "iu" and given.itemsize > 2 and (values != given.ravel()).any():
            self._warn(
                f"The environment's {self._name} has integers above 16,777,216, whose last digits "
                "float32 cannot hold. Subtract an offset, or split them into several values."
            )
        return values


class _ChoiceSensor(Sensor):
    """Reads Discrete or MultiDiscrete values, each as a one-hot vector."""

    def __init__(self, leaf: _Leaf, warn: Warn) -> None:
        self._sizes = branches_of(leaf.space)
        super().__init__(leaf, (sum(self._sizes),), warn)
        self._firsts = np.ravel(leaf.space.start).tolist()
        self._offsets = [*itertools.accumulate(self._sizes, initial=0)]

    def _convert(self, given: Array) -> Array:
        values = np.zeros(self.spec.shape, np.float32)
        for branch, choice in enumerate(given.ravel().tolist()):
            choice -= self._firsts[branch]
            if 0 <= choice < self._sizes[branch] and choice == int(choice):
                values[self._offsets[branch] + int(choice)] = 1
            elif math.isfinite(choice):
                self._warn(
                    f"The environment's {self._name} has a value outside {self._space}. It is "
                    f"read as none of the choices. {FIX_THE_SPACE}"
                )
            else:
                raise not_finite(given.ravel(), given.ravel(), f"its {self._name}")
        return values


class _ImageSensor(Sensor):
    """Reads a uint8 Box of rank 3 as an image, with its channels moved to the front."""

    def __init__(self, leaf: _Leaf, images: ImageFormat, warn: Warn) -> None:
        shape = leaf.space.shape
        self.channels_last = shape[2] <= min(shape[0], _MOST_CHANNELS)
        super().__init__(leaf, (shape[2], *shape[:2]) if self.channels_last else shape, warn)
        self._scales = images == "float32"
        self._has_been_bright = False
        if not self.channels_last and shape[0] == shape[1] != shape[2]:
            warn(
                f"The environment's {leaf.name} of shape {shape} is read as an image with "
                f"{shape[0]} channels. If its channels are the last axis, move them to the front."
            )
        if isinstance(leaf.space, spaces.Box) and (brightest := leaf.space.high.max()) < 128:
            warn(
                f"The environment's {leaf.name} is read as an image and divided by 255, but its "
                f"space ends at {brightest}, so a network sees it as nearly black. Stretch it to "
                "0..255, or declare it as float32 to have it flattened."
            )

    def _convert(self, given: Array) -> Array:
        image = given.copy() if given.dtype == np.uint8 else self._as_bytes(given)
        image = image.transpose(2, 0, 1) if self.channels_last else image
        return np.asarray(image / np.float32(255) if self._scales else image)

    def _as_bytes(self, given: Array) -> Array:
        self._has_been_bright = self._has_been_bright or given.max() > 1
        if (exact := exact_cast(given, np.dtype(np.uint8))) is not None:
            return exact
        if not np.isfinite(given).all():
            raise not_finite(given, given, f"its {self._name}")
        declared = f"The environment's {self._name} is declared as a uint8 image"
        fix = "Return whole numbers from 0 to 255; simherd scales them to 0..1 itself."
        if not self._has_been_bright and given.dtype.kind == "f":
            raise KnownFailure(
                "obs-size",
                f"{declared}, but holds floats from {given.min():g} to {given.max():g}, of which "
                "bytes would keep nothing.",
                fix,
            )
        self._warn(f"{declared}, but holds other values. They are rounded and clipped. {fix}")
        return given.astype(np.float64).round().clip(0, 255).astype(np.uint8)


def sensors_of(space: Space[Any], images: ImageFormat, warn: Warn = warnings.warn) -> list[Sensor]:
    return [_sensor_for(leaf, images, warn) for leaf in _leaves(space, "observation")]


def _sensor_for(leaf: _Leaf, images: ImageFormat, warn: Warn) -> Sensor:
    shape = leaf.space.shape
    if len(shape) == 3 and leaf.space.dtype == np.uint8:
        return _ImageSensor(leaf, images, warn)
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        return _ChoiceSensor(leaf, warn)
    has_two_sides = sum(side >= _SMALLEST_PICTURE for side in shape) >= 2
    if has_two_sides and (len(shape) > 2 or leaf.space.dtype == np.uint8):
        warn(
            f"The environment's {leaf.name} ({leaf.space.dtype}, shape {shape}) is flattened to "
            f"{math.prod(shape):,} values, and gets no convolutions. If it is an image, declare "
            "and return it as uint8 with three axes: height, width and channels."
        )
    return Sensor(leaf, (math.prod(shape),), warn)


class Actuator:
    """Turns a behavior's continuous and discrete actions into one action of a Gymnasium space."""

    def __init__(self, space: Space[Any], warn: Warn = warnings.warn) -> None:
        self._space = space
        boxes = [leaf for leaf in _leaves(space, "action") if isinstance(leaf.space, spaces.Box)]
        self._ranges = [BoxRange(leaf.space, leaf.name, warn) for leaf in boxes]
        self.spec = ActionSpec(
            sum(leaf.space.low.size for leaf in boxes), tuple(branches_of(space))
        )

    def action(self, continuous: Array, discrete: Array) -> Any:
        remaining = iter(continuous.tolist())
        boxes = iter([box.stretch(remaining) for box in self._ranges])
        return _assemble(self._space, boxes, iter(discrete.tolist()))


def _assemble(space: Any, boxes: Iterator[Array], discrete: Iterator[int]) -> Any:
    if isinstance(space, spaces.Discrete):
        return space.start + next(discrete)
    if isinstance(space, spaces.Box):
        return next(boxes)
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, boxes, discrete) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, boxes, discrete) for part in space.spaces)
    choices = np.fromiter(discrete, space.dtype, math.prod(space.shape)).reshape(space.shape)
    return choices + getattr(space, "start", 0)
