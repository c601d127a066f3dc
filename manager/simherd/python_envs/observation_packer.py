"""Carries observations from a worker to the vector adapters.

Plain arrays travel as bytes, since pickling one takes longer than a cheap environment's step.
Large ones travel in shared memory, which saves several copies a step. That memory is anonymous, so
a small /dev/shm does not matter, but only Linux can open it from another process. Elsewhere, and
if anything fails, they travel through the socket.
"""

from __future__ import annotations

import contextlib
import copy
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from simherd.python_envs.values import (
    FIX_THE_SPACE,
    Warn,
    exact_cast,
    observed_array,
    observed_parts,
)
from simherd.specs import Array

SMALLEST_SHARED = 4096
"""In bytes."""
# Two for each environment, used in turn: a worker that dies while writing one leaves the other,
# which is its episode's last observation.
_PLACES = 2


class SharedFramesAddress(NamedTuple):
    """Tells a worker where the shared memory is, and where its own environments begin in it."""

    path: str
    first_env: int


class SharedFrames:
    """Owns the shared memory into which the workers write their large observations."""

    def __init__(self, descriptor: int, envs: int, frame_size: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, envs * _PLACES * frame_size)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        memory = memoryview(mmap.mmap(descriptor, 0))
        frames = [memory[at : at + frame_size] for at in range(0, len(memory), frame_size)]
        self.places = [frames[env * _PLACES : (env + 1) * _PLACES] for env in range(envs)]

    @classmethod
    def create(cls, envs: int, frame_size: int) -> SharedFrames | None:
        if sys.platform == "linux" and frame_size >= SMALLEST_SHARED:
            with contextlib.suppress(OSError, AttributeError):
                return cls(os.memfd_create("simherd-frames"), envs, frame_size)
        return None


def open_frames(address: SharedFramesAddress, shape: tuple[int, ...], dtype: Any) -> Array | None:
    """Maps the shared memory in a worker, as [environment from its first on, place, *shape]."""
    try:
        with open(address.path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
    except OSError:
        return None
    frames: Array = np.frombuffer(memory, dtype).reshape(-1, _PLACES, *shape)
    return frames[address.first_env :]


class ObservationPacker:
    """Packs one space's observations in the worker, and unpacks them in its owner.

    This base class passes them on unchanged, for spaces with no fixed size such as Text or Graph.
    """

    size = 0
    """In bytes, if an observation is a single array."""
    keys: list[Any] | range = range(0)
    """Those of its parts, if it is packed to a list of them."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def share(self, address: SharedFramesAddress, index: int) -> None:
        """Offers shared memory, which only a single array can use."""

    def pack(self, observation: Any, warn: Warn) -> Any:
        return observation

    def unpack(self, packed: Any) -> Any:
        """Returns a copy of one observation."""
        return copy.deepcopy(packed)

    def batch(self, packed: Sequence[Any]) -> Any:
        """Stacks observations into new arrays, which belong to the caller."""
        empty: Any = create_empty_array(self._space, len(packed), np.zeros)
        return concatenate(self._space, self.unpack(list(packed)), empty)


def packer_for(space: Space[Any], name: str = "observation") -> ObservationPacker:
    # By the function that batches it, so that a subclass with its own keeps that.
    batching = concatenate.dispatch(type(space))
    if batching is concatenate.dispatch(spaces.Box):
        return _ArrayPacker(space, name)
    if batching in (concatenate.dispatch(spaces.Dict), concatenate.dispatch(spaces.Tuple)):
        return _PartsPacker(space, name)
    return ObservationPacker(space)


class _ArrayPacker(ObservationPacker):
    """Packs to bytes, to a place in shared memory, or to `(array,)` if the dtype is too narrow."""

    def __init__(self, space: Any, name: str) -> None:
        super().__init__(space)
        self._name = name
        self._shape: tuple[int, ...] = space.shape
        self._dtype = np.dtype(space.dtype.str)
        self.size = math.prod(self._shape) * self._dtype.itemsize
        self._places: list[Array] = []
        self._place = 0
        self._keeps_dtype = False

    def share(self, address: SharedFramesAddress, index: int) -> None:
        if (
            not self._places
            and (frames := open_frames(address, self._shape, self._dtype)) is not None
        ):
            self._places = list(frames[index])

    def pack(self, observation: Any, warn: Warn) -> Any:
        values = observation
        is_array = type(values) is np.ndarray and values.shape == self._shape
        if not is_array or values.dtype.kind not in "biuf":
            values = observed_array(observation, self._shape, self._name)
        if values.dtype != self._dtype:
            cast = None if self._keeps_dtype else exact_cast(values, self._dtype)
            if cast is None:
                self._keeps_dtype = True  # From now on, so that the caller sees one dtype.
                warn(
                    f"The environment's {self._name} has values that do not fit {self._dtype}, "
                    f"the dtype of its space. They are passed on as {values.dtype}, which your "
                    f"learner may cast. {FIX_THE_SPACE}"
                )
                return (values.copy(),)
            values = cast
        if not self._places:
            return values.tobytes()
        self._place = place = 1 - self._place
        self._places[place][...] = values
        return place

    def unpack(self, packed: Any) -> Any:
        if type(packed) is tuple:
            return packed[0].copy()[()]
        return np.frombuffer(bytearray(packed), self._dtype).reshape(self._shape)[()]

    def batch(self, packed: Sequence[Any]) -> Any:
        try:
            joined = bytearray().join(packed)
        except TypeError:  # Some have kept their own dtype.
            return np.array([self.unpack(one) for one in packed])
        return np.frombuffer(joined, self._dtype).reshape(len(packed), *self._shape)


class _PartsPacker(ObservationPacker):
    """Packs an observation of a Dict or Tuple space to the list of its packed parts."""

    def __init__(self, space: Any, name: str) -> None:
        super().__init__(space)
        self._name = name
        self.keys = list(space) if isinstance(space, spaces.Dict) else range(len(space))
        self._parts = [packer_for(space[key], f"{name}[{key!r}]") for key in self.keys]

    def pack(self, observation: Any, warn: Warn) -> Any:
        given = observed_parts(observation, self.keys, self._name, warn)
        return [part.pack(value, warn) for part, value in zip(self._parts, given, strict=True)]

    def unpack(self, packed: Any) -> Any:
        return self._whole(
            [part.unpack(value) for part, value in zip(self._parts, packed, strict=True)]
        )

    def batch(self, packed: Sequence[Any]) -> Any:
        columns = zip(self._parts, zip(*packed, strict=True), strict=True)
        return self._whole([part.batch(column) for part, column in columns])

    def _whole(self, parts: list[Any]) -> Any:
        if isinstance(self.keys, range):
            return tuple(parts)
        return dict(zip(self.keys, parts, strict=True))
