"""The algorithms, reward signals and encoders that a config can name.

To add a built-in one, write its class in a new file and give it a line here. A user's plug-in gets
in through `settings.plugins`, when a config names it. Looking a name up never imports a plug-in,
so a checkpoint cannot cause that.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class PluginKind(NamedTuple):
    """What a registry takes from users."""

    noun: str
    base: str
    """The class that they must derive from, as `module:Class`."""
    entry_points: str


class Registry(Mapping[str, Any]):
    """Classes by name. A built-in is given as `module:Class`, and imported when it is looked up."""

    def __init__(self, paths: dict[str, str], kind: PluginKind | None = None) -> None:
        self.paths = paths
        self.kind = kind
        self.plugins: dict[str, type] = {}
        """Those that a config has named in this process."""

    def installed(self) -> dict[str, str]:
        """Returns the `module:Class` of each entry point, by its name."""
        import importlib.metadata

        found = importlib.metadata.entry_points(group=self.kind.entry_points) if self.kind else ()
        return {each.name: f"{each.module}:{each.attr or ''}" for each in found}

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.paths[name]) if name in self.paths else self.plugins[name]

    def __contains__(self, name: object) -> bool:
        return name in self.paths or name in self.plugins

    def __iter__(self) -> Iterator[str]:
        return iter([*self.paths, *self.plugins])

    def __len__(self) -> int:
        return len(self.paths) + len(self.plugins)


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
    },
    PluginKind("algorithm", "simherd.algorithms.base:Algorithm", "simherd.algorithms"),
)
"""By `trainer_type`."""

REWARD_SIGNALS = Registry(
    {
        "extrinsic": "simherd.algorithms.rewards.extrinsic:Extrinsic",
        "curiosity": "simherd.algorithms.rewards.curiosity:Curiosity",
        "gail": "simherd.algorithms.rewards.gail:GAIL",
        "rnd": "simherd.algorithms.rewards.rnd:RND",
    },
    PluginKind(
        "reward signal", "simherd.algorithms.rewards.base:RewardSignal", "simherd.reward_signals"
    ),
)
"""By their key under `reward_signals`."""

ENCODERS = Registry({}, PluginKind("encoder", "torch.nn:Module", "simherd.encoders"))
"""By `encoder`."""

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


def loaded_plugins() -> dict[type, str]:
    """Returns the words for each plug-in, such as `encoder my_nets:Encoder`."""
    return {
        plugin: f"{registry.kind.noun} {name}"
        for registry in (ALGORITHMS, REWARD_SIGNALS, ENCODERS)
        for name, plugin in registry.plugins.items()
        if registry.kind
    }


def signal_key(name: str) -> str:
    """A reward signal's name among a network's modules, where a dot would start a new level."""
    return name.replace(".", "/")
