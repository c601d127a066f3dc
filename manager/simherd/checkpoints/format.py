"""The content of a .pt file, and the checks that it must pass when it is read.

It holds only tensors and plain data, so loading runs no code. Each check raises a `ValueError` that
says what is wrong.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
from mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
)
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simherd.checkpoints import mlagents_checkpoint
from simherd.checkpoints.archive import LARGEST_INDEX, check_index, unsafe_torch_reason
from simherd.errors import SettingsError
from simherd.guarded_read import MIB, UnreadableFile, checked_archive, reading
from simherd.herd.system.limits import memory_limit
from simherd.networks.actor_critic import Actor
from simherd.registries import ALGORITHMS, ENCODERS, Registry
from simherd.settings import NetworkSettings
from simherd.version import __version__

FORMAT_VERSION = 1

# From the start of a weight's name in the source to the start of that name in a checkpoint, where
# the two differ. The stored names belong to the format, and never change.
_STORED_NAMES = {
    "critic.body.observation_embedding.": "critic.body.seeing.",
    "critic.body.observation_action_embedding.": "critic.body.acting.",
    "critic.body.member_attention.": "critic.body.members.",
    "critic.max_group_size": "critic.most_members",
    "signals.curiosity.inverse_model.": "signals.curiosity.inverse.",
    "signals.curiosity.continuous_head.": "signals.curiosity.continuous.",
    "signals.curiosity.discrete_head.": "signals.curiosity.discrete.",
    "signals.curiosity.forward_model.": "signals.curiosity.foresight.",
    "signals.curiosity.forward_head.": "signals.curiosity.foreseen.",
    "signals.gail.discriminator.": "signals.gail.verdict.",
}
_SOURCE_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}
_MOST_VALUES = 2_000_000
_LONGEST_TEXT = 65_536
_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.randn)
_LEAST_ALLOCATION = 1024

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Value = TypeVar("_Value")
_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Holds all that a behavior needs to continue training. Schedules follow from `step`."""

    behavior: str
    step: int
    updates: int
    spec: BehaviorSpec
    trainer_type: str
    network_settings: dict[str, Any]
    weights: dict[str, torch.Tensor]
    """The weights of every network, with the normalizer's statistics."""
    optimizers: dict[str, Any] = field(default_factory=dict)
    lessons: dict[str, int] = field(default_factory=dict)
    self_play: dict[str, Any] = field(default_factory=dict)
    saved_at: float = 0.0
    score: float | None = None
    """Set only in the best checkpoint: its mean reward, or in self-play its rating."""
    scored_episodes: int = 0
    package: str | None = None
    """The version of Unity's ML-Agents package in the build, which its model must fit."""
    outdated_layer: str | None = None
    """Set only if it is from an ML-Agents that is too old: a layer that has no place here."""

    @property
    def is_imported(self) -> bool:
        """Whether mlagents-learn wrote it. If so, it knows neither its sensors nor its settings."""
        return not self.network_settings

    @property
    def is_rated(self) -> bool:
        """Whether its score is an ELO and not a mean reward."""
        return "elo" in self.self_play and not self.self_play.get("scored_by_reward")

    @property
    def plugins(self) -> dict[str, Registry]:
        """Those that its policy needs, each with its registry. Only a config imports them."""
        needed = {self.trainer_type: ALGORITHMS}
        if not self.is_imported and (
            name := _validated(NetworkSettings, self.network_settings).encoder
        ):
            needed[name] = ENCODERS
        return {name: each for name, each in needed.items() if name not in each.paths}

    @property
    def actor_weights(self) -> dict[str, Tensor]:
        return {
            key.removeprefix("actor."): values
            for key, values in self.weights.items()
            if key.startswith("actor.")
        }

    def build_actor(self) -> Actor:
        """Builds the policy network. Raises a `ValueError` if the weights do not fit it."""
        network, weights = _validated(NetworkSettings, self.network_settings), self.actor_weights
        if network.num_layers > len(weights):
            raise ValueError("its settings describe a larger network than its weights")
        # A user's encoder may need any amount of memory for a moment.
        with contextlib.nullcontext() if network.encoder else _AllocationLimit(weights):
            actor: Actor = ALGORITHMS[self.trainer_type].new_actor(
                self.spec, network, torch.Generator()
            )
        _check_same_shapes(weights, actor.state_dict())
        actor.load_state_dict(weights)
        return actor

    def to_bytes(self) -> bytes:
        content = {key: getattr(self, key) for key in _StoredCheckpoint.model_fields}
        content |= {
            "spec": _spec_to_data(self.spec),
            "format_version": FORMAT_VERSION,
            "simherd_version": __version__,
        }
        buffer = io.BytesIO()
        torch.save(_renamed_checkpoint(content, _STORED_NAMES), buffer)
        return buffer.getvalue()


def detached(state: Any) -> Any:
    """Copies nested tensors to the CPU, where later training cannot change them."""
    if isinstance(state, Mapping):
        return {key: detached(value) for key, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, torch.Tensor) else state


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint of simherd or mlagents-learn.

    Raises `UnreadableFile` unless it is whole, and all in it is of the right kind and size.
    """
    if danger := unsafe_torch_reason(torch.__version__):
        raise SettingsError(f"{path} is not read. {danger} Run: pip install --upgrade torch")
    with reading(path, memory_limit() // 2) as file:
        check_index(checked_archive(file))
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
        _check_size(content, os.fstat(file.fileno()).st_size)
        if not isinstance(content, dict):
            raise UnreadableFile("it holds something other than a checkpoint")
        if "Policy" in content:
            return _from_mlagents(content, path)
        version = content["format_version"]
        if not (isinstance(version, int) and version > FORMAT_VERSION):
            return _from_simherd(content)
    raise SettingsError(
        f"{path} has format version {version}, from simherd {content.get('simherd_version')}; "
        f"this is simherd {__version__}, which reads up to {FORMAT_VERSION}. Upgrade simherd."
    )


def _from_simherd(content: dict[str, Any]) -> Checkpoint:
    keys = _validated(_StoredCheckpoint, content).model_fields_set
    _check_finite(content)
    given = _renamed_checkpoint({key: content[key] for key in keys}, _SOURCE_NAMES)
    given["spec"] = _spec_from_data(given["spec"])
    checkpoint = Checkpoint(**given)
    if checkpoint.is_imported:
        raise UnreadableFile("it lacks its network_settings")
    # A plug-in may be missing or changed, and that is no damage. Whoever needs it finds out.
    acting_weights = (
        checkpoint.actor_weights if checkpoint.plugins else checkpoint.build_actor().state_dict()
    )
    for snapshot in checkpoint.self_play.get("snapshots", ()):
        _check_same_shapes(snapshot["weights"], acting_weights)
    return checkpoint


def _from_mlagents(content: Mapping[str, Any], path: Path) -> Checkpoint:
    step, weights = mlagents_checkpoint.step_of(content), mlagents_checkpoint.weights_of(content)
    if not 0 <= step < 1 << 62 or not all(isinstance(w, torch.Tensor) for w in weights.values()):
        raise UnreadableFile("it is no whole checkpoint of mlagents-learn")
    _check_finite(weights)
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


def _renamed_checkpoint(content: Mapping[str, Any], table: Mapping[str, str]) -> dict[str, Any]:
    optimizers = {}
    for name, state in content["optimizers"].items():
        # A reward signal's optimizer names its parameters from the signal down.
        owner = "" if name == "main" else f"signals.{name}."
        moments = {key: _renamed(state[key], table, owner) for key in ("mean", "square")}
        optimizers[name] = {**state, **moments}
    return {**content, "weights": _renamed(content["weights"], table), "optimizers": optimizers}


def _renamed(
    values: Mapping[str, _Value], table: Mapping[str, str], owner: str = ""
) -> dict[str, _Value]:
    renamed = {}
    for name, value in values.items():
        whole = owner + name
        if start := next((each for each in table if whole.startswith(each)), None):
            whole = table[start] + whole.removeprefix(start)
        renamed[whole.removeprefix(owner)] = value
    return renamed


class _Strict(BaseModel):
    """The base of the models that describe stored data. It converts no value."""

    model_config = ConfigDict(strict=True, arbitrary_types_allowed=True, defer_build=True)


class _StoredSensor(_Strict):
    name: str
    shape: list[_Count]
    dimension_property: list[int]
    observation_type: int


class _StoredSpec(_Strict):
    sensors: list[_StoredSensor]
    continuous_size: _Count
    discrete_branches: list[_Count]


class _StoredOptimizer(_Strict):
    steps: _Count
    mean: dict[str, Tensor]
    square: dict[str, Tensor]


class _StoredSnapshot(_Strict):
    model_config = ConfigDict(extra="forbid")

    weights: dict[str, Tensor]
    rating: FiniteFloat


class _StoredSelfPlay(_Strict):
    learning_team: int | None = None
    elo: FiniteFloat = 0.0
    imbalance: FiniteFloat = 0.0
    scored_by_reward: bool = False
    snapshots: list[_StoredSnapshot] = Field(default_factory=list)
    steps_since: dict[str, _Count] = Field(default_factory=dict)


class _StoredCheckpoint(_Strict):
    """The keys of a simherd checkpoint, with their types."""

    behavior: str
    step: _Count
    updates: _Count
    spec: _StoredSpec
    trainer_type: str
    network_settings: dict[str, Any]
    weights: dict[str, Tensor]
    optimizers: dict[str, _StoredOptimizer]
    lessons: dict[str, _Count]
    self_play: _StoredSelfPlay
    saved_at: FiniteFloat
    score: FiniteFloat | None
    scored_episodes: _Count
    package: str | None = None


def _validated(model: type[_Model], content: object) -> _Model:
    try:
        return model.model_validate(content)
    except ValidationError as failure:
        error = failure.errors(include_url=False, include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def _check_size(content: object, file_size: int) -> None:
    """Refuses content far larger than its file, as a pickle can repeat a value for free."""
    tensor_bytes = text_bytes = 0
    for count, value in enumerate(_all_values(content)):
        if isinstance(value, Tensor):
            tensor_bytes += value.numel() * value.element_size()
        text_bytes += len(value) if isinstance(value, str) else 0
        # Networks may share their layers, which are then stored once.
        if (
            count > min(_MOST_VALUES, file_size)
            or tensor_bytes > 8 * file_size
            or text_bytes > LARGEST_INDEX
        ):
            raise ValueError(f"its {file_size:,} bytes claim to hold far more")
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise ValueError(f"it holds a name of {len(value):,} characters")


def _check_finite(content: object) -> None:
    for value in _all_values(content):
        if isinstance(value, Tensor) and not value.isfinite().all():
            raise ValueError("some of its numbers are NaN or infinite")


def _check_same_shapes(stored: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> None:
    for key in sorted(stored.keys() | needed.keys()):
        shapes = [list(side[key].shape) if key in side else "absent" for side in (stored, needed)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{key} is {shapes[0]}, but by its settings it is {shapes[1]}")


class _AllocationLimit(TorchFunctionMode):
    """Refuses to build a network that is far larger than the weights that are to fill it."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._left = MIB + 4 * sum(each.numel() + _LEAST_ALLOCATION for each in weights.values())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _ALLOCATORS and args:
            size = args[0] if isinstance(args[0], Sequence) else args
            self._left -= max(math.prod(size), _LEAST_ALLOCATION)
            if self._left < 0:
                raise ValueError("its settings describe a larger network than its weights")
        return func(*args, **(kwargs or {}))


def _all_values(content: object) -> Iterator[object]:
    """Yields every nested value, lazily and without recursion: a container may hold itself."""
    stack, end = [iter([content])], object()
    while stack:
        if (value := next(stack[-1], end)) is end:
            stack.pop()
            continue
        yield value
        if isinstance(value, dict):
            stack += [iter(value), iter(value.values())]
        elif isinstance(value, list | tuple | set):
            stack.append(iter(value))
