"""The algorithms, reward signals and encoders that a config can name.

To add one, write its class in a new file and give it a line here. An algorithm derives from
`algorithms.base.Algorithm`, a reward signal from `algorithms.rewards.base.RewardSignal` or
`LearnedReward`, and an encoder from `networks.visual_encoders.VisualEncoder`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any


class Registry(Mapping[str, Any]):
    """Classes by name. Each is given as `module:Class`, and is imported when it is looked up."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.paths[name])

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


class SettingsModels(Mapping[str, Any]):
    """The `settings_model` of each class in a registry, by the same names.

    Importing such a class imports torch, which takes seconds that the simulators could spend on
    starting. `shortcuts` optionally says where the same model can be had without that.
    """

    def __init__(self, registry: Registry, shortcuts: dict[str, str]) -> None:
        self._registry = registry
        self.shortcuts = Registry(shortcuts)

    def __getitem__(self, name: str) -> Any:
        if name in self.shortcuts:
            return self.shortcuts[name]
        return self._registry[name].settings_model

    def __contains__(self, name: object) -> bool:
        return name in self._registry

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    def __len__(self) -> int:
        return len(self._registry)


ALGORITHMS = Registry(
    {
        "ppo": "simherd.algorithms.ppo:PPO",
        "sac": "simherd.algorithms.sac:SAC",
        "poca": "simherd.algorithms.poca:POCA",
    }
)
"""By `trainer_type`."""

REWARD_SIGNALS = Registry(
    {
        "extrinsic": "simherd.algorithms.rewards.extrinsic:Extrinsic",
        "curiosity": "simherd.algorithms.rewards.curiosity:Curiosity",
        "gail": "simherd.algorithms.rewards.gail:GAIL",
        "rnd": "simherd.algorithms.rewards.rnd:RND",
    }
)
"""By their key under `reward_signals`."""

VISUAL_ENCODERS = Registry(
    {
        "simple": "simherd.networks.visual_encoders:SimpleEncoder",
        "nature_cnn": "simherd.networks.visual_encoders:NatureEncoder",
        "resnet": "simherd.networks.visual_encoders:ResNetEncoder",
        "match3": "simherd.networks.visual_encoders:Match3Encoder",
        "fully_connected": "simherd.networks.visual_encoders:FullyConnectedEncoder",
    }
)
"""By `vis_encode_type`."""

HYPERPARAMETERS = SettingsModels(
    ALGORITHMS,
    shortcuts={
        "ppo": "simherd.settings.hyperparameters:PPOHyperparameters",
        "sac": "simherd.settings.hyperparameters:SACHyperparameters",
        "poca": "simherd.settings.hyperparameters:POCAHyperparameters",
    },
)

REWARD_SIGNAL_SETTINGS = SettingsModels(
    REWARD_SIGNALS,
    shortcuts={
        "extrinsic": "simherd.settings.behavior:RewardSignalSettings",
        "curiosity": "simherd.settings.behavior:CuriositySettings",
        "gail": "simherd.settings.behavior:GAILSettings",
        "rnd": "simherd.settings.behavior:RNDSettings",
    },
)
