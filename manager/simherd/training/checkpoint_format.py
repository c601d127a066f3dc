"""The content of a .pt file. It holds only tensors and plain data, so loading runs no code."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
)

from simherd.errors import SettingsError
from simherd.guarded_read import UnreadableFile, checked_archive, reading
from simherd.herd.system.limits import memory_limit
from simherd.learning.algorithms import LEARNERS
from simherd.learning.networks import Actor
from simherd.settings import NetworkSettings
from simherd.training import checkpoint_checks as checks
from simherd.training import mlagents_checkpoint
from simherd.training.torch_version import unsafe_torch_reason
from simherd.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All that a behavior needs to continue. Schedules follow from `step`."""

    behavior: str
    step: int
    updates: int
    spec: BehaviorSpec
    trainer_type: str
    network_settings: dict[str, Any]
    weights: dict[str, torch.Tensor]
    """Of every network, with the normalizer's statistics."""
    optimizers: dict[str, Any] = field(default_factory=dict)
    lessons: dict[str, int] = field(default_factory=dict)
    self_play: dict[str, Any] = field(default_factory=dict)
    saved_at: float = 0.0
    score: float | None = None
    """Only in the best one: its mean reward, or in self-play its rating."""
    scored_episodes: int = 0
    package: str | None = None
    """The version of Unity's ML-Agents package in the build, which its model must fit."""
    outdated_layer: str | None = None
    """Only from an ML-Agents that is too old: a layer of its policy that has no place here."""

    @property
    def is_imported(self) -> bool:
        """One of mlagents-learn says nothing of its sensors or its network's settings."""
        return not self.network_settings

    def build_actor(self) -> Actor:
        """Raises a `ValueError` if the weights are not those that its settings describe."""
        network = checks.validated(NetworkSettings, self.network_settings)
        if self.trainer_type not in LEARNERS:
            raise ValueError(f"its trainer_type is {self.trainer_type!r}")
        squashed = LEARNERS[self.trainer_type].squashes_actions
        weights = {
            key.removeprefix("actor."): values
            for key, values in self.weights.items()
            if key.startswith("actor.")
        }
        with checks.AllocationLimit(weights):
            actor = Actor(self.spec, network, torch.Generator(), squashed)
        checks.check_same_shapes(weights, actor.state_dict())
        actor.load_state_dict(weights)
        return actor

    def to_bytes(self) -> bytes:
        content = {key: getattr(self, key) for key in checks.StoredCheckpoint.model_fields}
        content |= {
            "spec": _spec_to_data(self.spec),
            "format_version": FORMAT_VERSION,
            "simherd_version": __version__,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        return buffer.getvalue()


def detached(state: Any) -> Any:
    """A copy on the CPU of nested tensors, which later training cannot change."""
    if isinstance(state, Mapping):
        return {key: detached(value) for key, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, torch.Tensor) else state


def read_checkpoint(path: Path) -> Checkpoint:
    """Raises `UnreadableFile` unless it is whole, and all in it is of the right kind and size."""
    if danger := unsafe_torch_reason(torch.__version__):
        raise SettingsError(f"{path} is not read. {danger} Run: pip install --upgrade torch")
    with reading(path, memory_limit() // 2) as file:
        checks.check_index(checked_archive(file))
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
        checks.check_extent(content, os.fstat(file.fileno()).st_size)
        if not isinstance(content, dict):
            raise UnreadableFile("it holds something other than a checkpoint")
        if "Policy" in content:
            return _imported(content, path)
        version = content["format_version"]
        if not (isinstance(version, int) and version > FORMAT_VERSION):
            return _own(content)
    raise SettingsError(
        f"{path} has format version {version}, from simherd {content.get('simherd_version')}; "
        f"this is simherd {__version__}, which reads up to {FORMAT_VERSION}. Upgrade simherd."
    )


def _own(content: dict[str, Any]) -> Checkpoint:
    keys = checks.validated(checks.StoredCheckpoint, content).model_fields_set
    checks.check_finite(content)
    given = {key: content[key] for key in keys}
    given["spec"] = _spec_from_data(given["spec"])
    checkpoint = Checkpoint(**given)
    if checkpoint.is_imported:
        raise UnreadableFile("it lacks its network_settings")
    acting_weights = checkpoint.build_actor().state_dict()
    for snapshot in checkpoint.self_play.get("snapshots", ()):
        checks.check_same_shapes(snapshot["weights"], acting_weights)
    return checkpoint


def _imported(content: Mapping[str, Any], path: Path) -> Checkpoint:
    step, weights = mlagents_checkpoint.step_of(content), mlagents_checkpoint.weights_of(content)
    if not 0 <= step < 1 << 62 or not all(isinstance(w, torch.Tensor) for w in weights.values()):
        raise UnreadableFile("it is no whole checkpoint of mlagents-learn")
    checks.check_finite(weights)
    return Checkpoint(
        behavior=path.parent.name,
        step=step,
        updates=0,
        spec=BehaviorSpec([], mlagents_checkpoint.actions_of(content)),
        trainer_type=mlagents_checkpoint.trainer_type_of(content),
        network_settings={},
        weights=weights,
        outdated_layer=mlagents_checkpoint.outdated_layer_of(content),
    )


def _spec_to_data(spec: BehaviorSpec) -> dict[str, Any]:
    return {
        "sensors": [
            {
                "name": sensor.name,
                "shape": list(sensor.shape),
                "dimension_property": [int(value) for value in sensor.dimension_property],
                "observation_type": sensor.observation_type.value,
            }
            for sensor in spec.observation_specs
        ],
        "continuous_size": spec.action_spec.continuous_size,
        "discrete_branches": list(spec.action_spec.discrete_branches),
    }


def _spec_from_data(data: Mapping[str, Any]) -> BehaviorSpec:
    sensors = [
        ObservationSpec(
            tuple(sensor["shape"]),
            tuple(map(DimensionProperty, sensor["dimension_property"])),
            ObservationType(sensor["observation_type"]),
            sensor["name"],
        )
        for sensor in data["sensors"]
    ]
    actions = ActionSpec(data["continuous_size"], tuple(data["discrete_branches"]))
    return BehaviorSpec(sensors, actions)
