"""Finds the behavior behind an environment's spaces, and feeds a policy as that environment did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from mlagents_envs.base_env import ActionSpec, BehaviorSpec
from torch import Tensor

from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import ExportError
from simherd.python_envs.gym_actions import BoxRange
from simherd.python_envs.gym_api import changing_wrappers
from simherd.python_envs.gym_spaces import Actuator, sensors_of
from simherd.recording.format import sensor_spec
from simherd.specs import BEHAVIOR_NOTE, WRAPPERS_NOTE, Array


class SpacePart(NamedTuple):
    """One array of an observation. Its `key` is None unless the space is a Dict."""

    key: str | None
    space: Any
    channels_last: bool = False

    @property
    def is_image(self) -> bool:
        return len(self.space.shape) == 3 and self.space.dtype == np.uint8

    @property
    def choices(self) -> list[int]:
        """The sizes of its one-hot vectors, if it is a Discrete or a MultiDiscrete."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        is_choice = isinstance(self.space, spaces.MultiDiscrete)
        return self.space.nvec.ravel().tolist() if is_choice else []

    def observed(self, values: Tensor) -> Tensor:
        """From a model's input to the environment's observation. Choices stay one-hot."""
        if self.is_image:
            return (values.permute(0, 2, 3, 1) if self.channels_last else values) * 255
        is_flattened = not self.choices and tuple(values.shape[1:]) != self.space.shape
        return values.reshape(-1, *self.space.shape) if is_flattened else values


class EnvLayout:
    """Says how an environment's spaces stand for a behavior's sensors and actions.

    An adapter notes its Unity behavior on its action space, which is saved with a model. Any other
    environment is read as `simherd eval --env gym:ID` reads it.
    """

    def __init__(self, observation_space: Any, action_space: Any, envs: Sequence[Any] = ()) -> None:
        """`envs` are the single environments, if they are in this process."""
        for name in getattr(action_space, WRAPPERS_NOTE, changing_wrappers(next(iter(envs), None))):
            raise ExportError(
                f"Each environment has the wrapper {name}, which Unity does not run and the graph "
                "cannot reproduce. Do its work in the network. To normalize, use VecNormalize or "
                "Gymnasium's vector wrapper NormalizeObservation, which go into the model."
            )
        note = getattr(action_space, BEHAVIOR_NOTE, None)
        self.package: str | None = note and note["package"]
        self.behavior: str | None = note and note["name"]
        self.action_space = action_space
        is_dict = isinstance(observation_space, spaces.Dict)
        by_key = dict(observation_space.spaces) if is_dict else {None: observation_space}
        self.parts = [SpacePart(key, space) for key, space in by_key.items()]
        for space in (*by_key.values(), *([] if note else [action_space])):
            if isinstance(space, spaces.Dict | spaces.Tuple):
                raise ExportError(f"The space {space} is nested. Flatten it in the environment.")
        self.spec = self._noted(note) if note else self._derived(observation_space, action_space)

    @property
    def has_scores(self) -> bool:
        """Whether its actions are a Box with a score for each discrete choice at its end."""
        is_box = isinstance(self.action_space, spaces.Box)
        return is_box and self.action_space.low.size > self.spec.action_spec.continuous_size

    def _noted(self, note: dict[str, Any]) -> BehaviorSpec:
        shapes = [tuple(shape) for _, shape in note["sensors"]]
        if shapes != [part.space.shape for part in self.parts]:
            raise ExportError(
                f"The policy takes observations of {[part.space.shape for part in self.parts]}, "
                f"but behavior {note['name']} has the sensors {shapes}. If a wrapper made the "
                "difference, pass the wrapped environment as the third argument."
            )
        sensors = [sensor_spec(name, shape) for name, shape in note["sensors"]]
        return BehaviorSpec(sensors, ActionSpec(note["continuous"], tuple(note["branches"])))

    def _derived(self, observation_space: Any, action_space: Any) -> BehaviorSpec:
        try:
            sensors = sensors_of(observation_space, "float32", warn=lambda _: None)
            actions = Actuator(action_space).spec
        except KnownFailure as failure:
            raise ExportError(f"{failure.summary} No behavior of Unity has that.") from None
        self.parts = [
            part._replace(channels_last=sensor.channels_last)
            for part, sensor in zip(self.parts, sensors, strict=True)
        ]
        return BehaviorSpec([sensor.spec for sensor in sensors], actions)

    def observed(self, inputs: Sequence[Tensor]) -> dict[str | None, Tensor]:
        return {p.key: p.observed(values) for p, values in zip(self.parts, inputs, strict=True)}

    def unit_actions(self, actions: Tensor) -> Tensor:
        """From actions of a Box to the -1..1 of a behavior."""
        if self.behavior:
            return actions.clamp(-1, 1)
        box = BoxRange(self.action_space, "action", warn=lambda _: None)
        actions = actions.flatten(1)
        if (box.start != -1).any() or (box.width != 2).any():
            scale = 2 / np.where(box.width, box.width, 1).ravel()
            actions = (actions - as_tensor(box.start.ravel())) * as_tensor(scale) - 1
        return actions.clamp(-1, 1)


def as_tensor(values: Array) -> Tensor:
    return torch.tensor(np.asarray(values, np.float32))


def normalized(values: Tensor, mean: Array, deviation: Array) -> Tensor:
    """The libraries subtract in float64. For an input that hardly varies, the rest matters."""
    rest = mean - mean.astype(np.float32)
    return (values - as_tensor(mean) - as_tensor(rest)) / as_tensor(deviation)
