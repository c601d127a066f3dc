"""The content of a .pt file. It holds only tensors and plain data, so loading runs no code."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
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
from simherd.training import mlagents_checkpoint
from simherd.version import __version__

FORMAT_VERSION = 1


class DamagedCheckpoint(Exception):
    pass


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

    @property
    def is_imported(self) -> bool:
        """One of mlagents-learn says nothing of its sensors or its network's settings."""
        return not self.network_settings

    def to_bytes(self) -> bytes:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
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
    data = path.read_bytes()
    try:
        # torch does not check the archive's checksums, and would load flipped bits.
        if damaged := zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise DamagedCheckpoint(f"wrong checksum in {damaged}")
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # What damaged bytes make these libraries raise is open-ended.
        reason = str(error).partition("\n")[0][:120]
        raise DamagedCheckpoint(f"{len(data)} bytes; {reason}") from error

    keys = content if isinstance(content, dict) else {}
    if "Policy" in keys:
        return _imported(keys, path)
    version = keys.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SettingsError(
            f"{path} has format version {version}, from simherd {keys.get('simherd_version')}; "
            f"this is simherd {__version__}, which reads up to {FORMAT_VERSION}. Upgrade simherd."
        )
    try:
        given = {each.name: keys[each.name] for each in fields(Checkpoint)}
        given["spec"] = _spec_from_data(given["spec"])
        return Checkpoint(**given)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"it is not a simherd checkpoint: no {error}") from error


def _imported(content: Mapping[str, Any], path: Path) -> Checkpoint:
    try:
        return Checkpoint(
            behavior=path.parent.name,
            step=mlagents_checkpoint.step_of(content),
            updates=0,
            spec=BehaviorSpec([], mlagents_checkpoint.actions_of(content)),
            trainer_type=mlagents_checkpoint.trainer_type_of(content),
            network_settings={},
            weights=mlagents_checkpoint.weights_of(content),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpoint(f"it is not a whole mlagents-learn checkpoint: {error}") from error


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
