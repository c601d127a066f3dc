"""Gymnasium's spaces as the sensors and actions of a behavior."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from mlagents_envs.base_env import ActionSpec, DimensionProperty, ObservationSpec, ObservationType

from simherd.diagnosis.evidence import Finding
from simherd.specs import Array, ImageFormat

_MOST_CHANNELS = 16
_PLAIN, _SPATIAL = DimensionProperty.NONE, DimensionProperty.TRANSLATIONAL_EQUIVARIANCE


class _Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any


def _leaves(space: Space[Any], what: str, path: tuple[Any, ...] = ()) -> Iterator[_Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, what, (*path, key))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield _Leaf(path, space)
    else:
        raise Finding(
            "bad-behavior",
            f"The {what} holds {space}, which has no fixed size.",
            "Use Box, Discrete, MultiDiscrete or MultiBinary spaces, alone or in a Dict or Tuple. "
            "HerdVectorEnv takes every space.",
        )


class Sensor:
    """A uint8 Box of rank 3 is an image. Anything else is flattened; choices become one-hot."""

    def __init__(self, leaf: _Leaf, images: ImageFormat) -> None:
        self._path, self._space = leaf
        shape = self._space.shape
        self._is_image = len(shape) == 3 and self._space.dtype == np.uint8
        self._channels_last = self._is_image and shape[2] <= min(shape[0], _MOST_CHANNELS)
        self._scales = self._is_image and images == "float32"
        properties: tuple[DimensionProperty, ...] = (_PLAIN, _SPATIAL, _SPATIAL)
        if not self._is_image:
            shape, properties = (spaces.flatdim(self._space),), (_PLAIN,)
        elif self._channels_last:
            shape = (shape[2], shape[0], shape[1])
        name = ".".join(map(str, self._path)) or "observation"
        self.spec = ObservationSpec(
            tuple(map(int, shape)), properties, ObservationType.DEFAULT, name
        )

    def read(self, observation: Any) -> Array:
        """Always a copy, since environments reuse their arrays."""
        for key in self._path:
            observation = observation[key]
        if np.shape(observation) != self._space.shape:
            raise Finding(
                "obs-size",
                f"The environment's {self.spec.name} has shape {np.shape(observation)}, but its "
                f"space declares {self._space.shape}.",
                "Make observation_space describe what reset() and step() return.",
            )
        if self._is_image:
            image = np.array(observation, np.uint8)
            image = image.transpose(2, 0, 1) if self._channels_last else image
            return np.asarray(image / np.float32(255) if self._scales else image)
        if not isinstance(self._space, spaces.Box):
            observation = spaces.flatten(self._space, np.asarray(observation))
        values = np.array(observation, np.float32).ravel()
        if not np.isfinite(values).all():
            index = int(np.flatnonzero(~np.isfinite(values))[0])
            raise Finding(
                "nan-data",
                f"The environment returned {values[index]} at index {index} of its "
                f"{self.spec.name}.",
            )
        return values


def sensors_of(space: Space[Any], images: ImageFormat) -> list[Sensor]:
    return [Sensor(leaf, images) for leaf in _leaves(space, "observation_space")]


class Actuator:
    """Continuous actions in -1..1 are stretched to a Box's bounds, where it has both."""

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        leaves = [leaf.space for leaf in _leaves(space, "action_space")]
        self.spec = ActionSpec(
            sum(leaf.low.size for leaf in leaves if isinstance(leaf, spaces.Box)),
            tuple(int(size) for leaf in leaves for size in _branches(leaf)),
        )

    def action(self, continuous: Array, discrete: Array) -> Any:
        return _assemble(self._space, iter(continuous.tolist()), iter(discrete.tolist()))


def _branches(space: Any) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel())
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def _assemble(space: Any, continuous: Iterator[float], discrete: Iterator[int]) -> Any:
    if isinstance(space, spaces.Discrete):
        return space.start + next(discrete)
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, continuous, discrete) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, continuous, discrete) for part in space.spaces)
    count = int(np.prod(space.shape))
    if not isinstance(space, spaces.Box):
        choices = np.fromiter(discrete, space.dtype, count).reshape(space.shape)
        return choices + getattr(space, "start", 0)
    values = np.fromiter(continuous, np.float64, count).reshape(space.shape)
    bounded = space.bounded_below & space.bounded_above
    low = np.where(bounded, space.low.astype(np.float64), -1.0)
    high = np.where(bounded, space.high.astype(np.float64), 1.0)
    values = np.clip(low + (values + 1) / 2 * (high - low), space.low, space.high)
    return (values if space.dtype.kind == "f" else values.round()).astype(space.dtype)
