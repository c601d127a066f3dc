"""Reads one sensor's observations into one array, and refuses NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlagents_envs.base_env import DimensionProperty, ObservationSpec, ObservationType

from simherd.diagnosis.evidence import KnownFailure
from simherd.specs import Array, ImageFormat, describe_sensor, is_finite
from simherd.unity import images
from simherd.unity.messages import communicator_pb2 as pb

_FLOAT_SIZE = 4
_MOST_AXES = 8
MOST_VALUES = 1 << 28
"""The limit for one step.

More could not arrive uncompressed, so it is damage, or a small PNG that would fill the memory.
"""


class SensorReader:
    """Reads one sensor's observations, which must keep the shape of the first.

    Images come out channels first, whichever package sent them.
    """

    def __init__(
        self,
        behavior: str,
        index: int,
        first: pb.Observation,
        layout: images.ImageLayout,
        image_format: ImageFormat,
    ) -> None:
        self.label = f"behavior {behavior}, {describe_sensor(index, first.name)}"
        self._declared = shape = tuple(first.shape)
        properties = tuple(first.dimension_properties)
        if len(properties) != len(shape):
            properties = (0,) * len(shape)
        if not 0 < len(shape) <= _MOST_AXES:
            raise KnownFailure("bad-message", f"In {self.label}, the shape has {len(shape)} axes.")
        if min(shape) < 0 or math.prod(max(side, 1) for side in shape) > MOST_VALUES:
            raise KnownFailure("bad-message", f"In {self.label}, the shape is {list(shape)}.")

        self._is_image = len(shape) == 3
        self._floats_are_hwc = False
        if self._is_image:
            channels_first = layout.declares_channels_first(properties)
            self._floats_are_hwc = not (channels_first and layout.floats_are_channels_first)
            if not channels_first:
                shape = (shape[2], shape[0], shape[1])
                properties = (properties[2], properties[0], properties[1])
        self.values = math.prod(shape)
        self._byte_size = self.values * _FLOAT_SIZE
        self._keeps_bytes = (
            image_format == "uint8"
            and first.compression_type == pb.PNG
            and not images.averages_planes(shape[0], first.compressed_channel_mapping)
        )
        self.spec = ObservationSpec(
            shape=shape,
            dimension_property=tuple(DimensionProperty(value & 0b111) for value in properties),
            observation_type=ObservationType(int(first.observation_type == pb.GOAL_SIGNAL)),
            name=first.name,
        )

    def read(self, observations: Sequence[pb.Observation], agents: Sequence[int]) -> Array:
        """One row for each agent, with no NaN or infinity."""
        floats = [observation.float_data.data for observation in observations]
        if self._keeps_bytes or set(map(len, floats)) != {self._byte_size}:
            return self._read_each(observations, agents)
        if self._is_image:  # With its sides swapped, an image has as many values as before.
            for observation, agent in zip(observations, agents, strict=True):
                self._check_shape(observation, agent)
        values = self._from_floats(b"".join(floats), len(floats))
        refuse_non_finite(values, agents, self.label)
        return values

    def _read_each(self, observations: Sequence[pb.Observation], agents: Sequence[int]) -> Array:
        if len(agents) * self.values > MOST_VALUES:
            raise KnownFailure(
                "bad-message",
                f"In {self.label}, {len(agents)} agents with shape {list(self._declared)} make "
                f"more than {MOST_VALUES} values in one step.",
                "Use smaller images, or fewer agents in each player.",
            )
        return np.stack([self._read_one(*pair) for pair in zip(observations, agents, strict=True)])

    def _read_one(self, observation: pb.Observation, agent: int) -> Array:
        self._check_shape(observation, agent)
        if observation.compression_type != pb.NONE:
            image = self._from_png(observation, agent)
            if self._keeps_bytes:
                return image if image.dtype == np.uint8 else np.rint(image).astype(np.uint8)
            scaled: Array = image / np.float32(255)
            return scaled
        data = observation.float_data.data
        if len(data) != self._byte_size:
            raise self._failure(
                "obs-size",
                agent,
                f"{len(data) / _FLOAT_SIZE:.10g} values where its shape {list(self._declared)} "
                f"declares {self._byte_size // _FLOAT_SIZE}",
            )
        rows = self._from_floats(data, 1)
        refuse_non_finite(rows, [agent], self.label)
        values: Array = rows[0]
        if self._keeps_bytes:  # Another agent of this behavior has compression switched on.
            values = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
        return values

    def _check_shape(self, observation: pb.Observation, agent: int) -> None:
        if tuple(observation.shape) != self._declared:
            shape = observation.shape[:_MOST_AXES]
            raise self._failure("obs-size", agent, f"shape {shape}, not {list(self._declared)}")

    def _from_floats(self, data: bytes, count: int) -> Array:
        values = np.frombuffer(data, "<f4")
        if self._floats_are_hwc:
            channels, height, width = self.spec.shape
            return values.reshape(count, height, width, channels).transpose(0, 3, 1, 2)
        return values.reshape(count, *self.spec.shape)

    def _from_png(self, observation: pb.Observation, agent: int) -> Array:
        try:
            if observation.compression_type != pb.PNG or not self._is_image:
                raise images.ImageError(
                    f"compression type {observation.compression_type} "
                    f"for shape {list(self._declared)}"
                )
            mapping = tuple(observation.compressed_channel_mapping)
            return images.decode_png(observation.compressed_data, self.spec.shape, mapping)
        except images.ImageError as error:
            code = "obs-size" if isinstance(error, images.ImageSizeError) else "bad-message"
            raise self._failure(code, agent, str(error)) from error

    def _failure(self, code: str, agent: int, sent: str) -> KnownFailure:
        return KnownFailure(code, f"In {self.label}, agent {agent} sent {sent}.")


def refuse_non_finite(values: Array, agents: Sequence[int], what: str) -> None:
    """Raises a `KnownFailure` that names the first NaN or infinity. Each agent has one row."""
    if values.dtype == np.uint8 or is_finite(values):
        return
    row, *index = (int(axis) for axis in np.argwhere(~np.isfinite(values))[0])
    value = values[(row, *index)]
    place = f"at index {', '.join(map(str, index))} of" if index else "as"
    raise KnownFailure(
        "nan-data",
        f"Agent {agents[row]} sent {'NaN' if np.isnan(value) else value} {place} {what}.",
    )
