"""The settings of one behavior: an entry of `behaviors`, or `default_settings`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializeAsAny,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from simherd.registries import (
    ALGORITHMS,
    ENCODERS,
    HYPERPARAMETERS,
    REWARD_SIGNAL_SETTINGS,
    REWARD_SIGNALS,
    VISUAL_ENCODERS,
)
from simherd.settings.hyperparameters import Hyperparameters
from simherd.settings.section import (
    Conflict,
    Count,
    Fraction,
    KeyPath,
    NameIn,
    NonNegative,
    PositiveCount,
    Section,
    Text,
    Variant,
)

_DEFAULT_SIGNAL = "extrinsic"
_SAVES_PER_TEAM_CHANGE = 5


class MemorySettings(Section):
    """The recurrent layer of a network, and the length of the sequences that train it."""

    tolerates_unknown_keys = True

    sequence_length: PositiveCount = 64
    memory_size: Annotated[int, Field(ge=2, multiple_of=2)] = 128


ActivationName = Literal[
    "swish", "silu", "relu", "leaky_relu", "elu", "selu", "gelu", "mish", "tanh", "sigmoid"
]


class NetworkSettings(Section):
    """The shape of a policy's networks, or of a reward signal's."""

    tolerates_unknown_keys = True
    simherd_keys = ("activation", "layer_norm", "encoder", "encoder_args")

    normalize: bool = False
    hidden_units: int | tuple[int, ...] = 128
    num_layers: Count = 2
    vis_encode_type: Annotated[str, NameIn(VISUAL_ENCODERS)] = "simple"
    memory: MemorySettings | None = None
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    activation: ActivationName = "swish"
    layer_norm: bool = False
    # A checkpoint's settings must be readable without its plug-in, so only `reader` looks it up.
    encoder: Annotated[Text | None, ENCODERS] = None
    encoder_args: dict[str, Any] = Field(default={})

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the dense layers. ML-Agents builds one even for `num_layers: 0`."""
        units = self.hidden_units
        return (units,) * max(self.num_layers, 1) if isinstance(units, int) else units

    @field_validator("hidden_units")
    @classmethod
    def _check_widths(cls, units: int | tuple[int, ...]) -> int | tuple[int, ...]:
        if isinstance(units, int) and units < 1:
            raise Conflict(f"is {units}, but must be at least 1")
        if not isinstance(units, int) and min(units, default=0) < 1:
            raise Conflict(f"is {list(units)}, but must list one or more widths of at least 1")
        return units

    @model_validator(mode="before")
    @classmethod
    def _count_listed_layers(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and isinstance(given.get("hidden_units"), list | tuple):
            return {**given, "num_layers": len(given["hidden_units"])}
        return given


class RewardSignalSettings(Section):
    """The keys that every entry of `reward_signals` has."""

    gamma: Fraction = 0.99
    strength: float = 1.0
    network_settings: NetworkSettings = NetworkSettings()

    @property
    def demos(self) -> str | None:
        """A signal gets demonstrations by having a `demo_path` among its settings."""
        return getattr(self, "demo_path", None)


class LearnedRewardSettings(RewardSignalSettings):
    """The keys of a reward signal that trains a network of its own."""

    learning_rate: NonNegative = 3e-4
    encoding_size: PositiveCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _size_network_by_encoding_size(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and (given.get("encoding_size") or 0) > 0:
            return {"network_settings": {"hidden_units": given["encoding_size"]}, **given}
        return given


class CuriositySettings(LearnedRewardSettings):
    pass


class RNDSettings(LearnedRewardSettings):
    learning_rate: NonNegative = 1e-4


class GAILSettings(LearnedRewardSettings):
    use_actions: bool = False
    use_vail: bool = False
    demo_path: Text


@functools.cache
def _model_of_signals(models: tuple[tuple[str, type[Section]], ...]) -> type[Section]:
    """A model with a field for each of these signals, so that their errors come together."""
    fields: dict[str, Any] = {
        f"signal_{place}": (model, Field(alias=name)) for place, (name, model) in enumerate(models)
    }
    return create_model("RewardSignals", __base__=Section, **fields)


class BehavioralCloningSettings(Section):
    tolerates_unknown_keys = True

    demo_path: Text
    steps: Count = 0
    strength: NonNegative = 1.0
    samples_per_update: Count = 0
    num_epoch: Count | None = None
    batch_size: Count | None = None


class SelfPlaySettings(Section):
    tolerates_unknown_keys = True

    save_steps: Count = 20000
    team_change: Count = _SAVES_PER_TEAM_CHANGE * save_steps
    swap_steps: Count = 2000
    window: PositiveCount = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: float = 1200.0

    @model_validator(mode="before")
    @classmethod
    def _follow_save_steps(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("save_steps", -1) >= 0:
            return {"team_change": _SAVES_PER_TEAM_CHANGE * given["save_steps"], **given}
        return given


class BehaviorSettings(Section):
    """How one behavior is trained: an entry of `behaviors`, or `default_settings`."""

    variant = Variant("hyperparameters", "trainer_type", HYPERPARAMETERS)

    trainer_type: Annotated[str, NameIn(ALGORITHMS)] = "ppo"
    hyperparameters: SerializeAsAny[Hyperparameters] = Field(default={}, validate_default=True)
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: dict[str, SerializeAsAny[RewardSignalSettings]] = Field(
        default={_DEFAULT_SIGNAL: RewardSignalSettings()}
    )
    init_path: Text | None = None
    max_steps: Count = 500000
    keep_checkpoints: int = 5
    even_checkpoints: bool = False
    checkpoint_interval: PositiveCount = Field(default=500000, validate_default=True)
    time_horizon: PositiveCount = 64
    summary_freq: PositiveCount = 50000
    threaded: bool = False
    self_play: SelfPlaySettings | None = None
    behavioral_cloning: BehavioralCloningSettings | None = None

    @property
    def networks(self) -> dict[KeyPath, NetworkSettings]:
        """The settings of all its networks by their path, with the policy's first."""
        return {("network_settings",): self.network_settings} | {
            ("reward_signals", name, "network_settings"): signal.network_settings
            for name, signal in self.reward_signals.items()
            if isinstance(signal, LearnedRewardSettings)
        }

    @property
    def has_plugins(self) -> bool:
        return (
            self.trainer_type not in ALGORITHMS.paths
            or not self.reward_signals.keys() <= REWARD_SIGNALS.paths.keys()
            or any(network.encoder for network in self.networks.values())
        )

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _select_hyperparameters(cls, given: Any, info: ValidationInfo) -> Section:
        trainer_type = info.data.get("trainer_type", cls.default_of("trainer_type"))
        model: type[Section] = HYPERPARAMETERS[trainer_type]
        return model.model_validate(given)

    @field_validator("reward_signals", mode="before")
    @classmethod
    def _select_reward_signals(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = [name for name in REWARD_SIGNAL_SETTINGS if name in given]
        models = tuple((name, REWARD_SIGNAL_SETTINGS[name]) for name in known)
        signals = _model_of_signals(models).model_validate(given)
        if not given:
            raise Conflict(
                f"lists no signal, so there is nothing to learn from. Add `{_DEFAULT_SIGNAL}:`"
            )
        return {name: getattr(signals, f"signal_{known.index(name)}") for name in given}

    @field_validator("checkpoint_interval")
    @classmethod
    def _spread_checkpoints(cls, interval: int, info: ValidationInfo) -> int:
        kept = info.data.get("keep_checkpoints", 0)
        if info.data.get("even_checkpoints") and kept > 0:
            return max(1, int(info.data.get("max_steps", 0) // kept))
        return interval

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.even_checkpoints and self.keep_checkpoints <= 0:
            raise Conflict(
                "must be at least 1 with even_checkpoints, which divides max_steps by it",
                "keep_checkpoints",
            )
        memory, batch_size = self.network_settings.memory, self.hyperparameters.batch_size
        if memory and memory.sequence_length > batch_size:
            raise Conflict(
                f"a batch_size of {batch_size} cannot hold one sequence of "
                f"{memory.sequence_length} steps. Lower sequence_length or raise batch_size",
                "network_settings",
                "memory",
                "sequence_length",
            )
        return self
