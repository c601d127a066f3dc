"""Unity's example environments as PettingZoo environments: `from mlagents_envs.envs import Basic`.

The list of them is downloaded only when one is made.
"""

from __future__ import annotations

import importlib
from typing import Any

from simherd.side_channels import (
    EngineConfigurationChannel,
    EnvironmentParametersChannel,
    StatsSideChannel,
)

__all__ = ["PettingZooEnvFactory"]


class PettingZooEnvFactory:
    """Makes one entry of ML-Agents' registry."""

    def __init__(self, env_id: str) -> None:
        self.env_id = env_id

    def env(self, seed: int | None = None, **kwargs: Any) -> Any:
        """`seed` is for the action spaces, and the other arguments for `UnityEnvironment`."""
        from simherd.compat.pettingzoo_wrappers import UnityAECEnv

        channels = EngineConfigurationChannel(), EnvironmentParametersChannel(), StatsSideChannel()
        registry = importlib.import_module("mlagents_envs.registry").default_registry
        options = {"side_channels": channels, "base_port": 6000} | kwargs
        return UnityAECEnv(registry[self.env_id].make(**options), seed)


def example_named(name: str) -> PettingZooEnvFactory:
    """In a Python name, 3DBall is ThreeDBall."""
    if not name[:1].isupper():
        raise AttributeError(f"module 'mlagents_envs.envs' has no attribute {name!r}")
    return PettingZooEnvFactory(f"3{name[5:]}" if name.startswith("Three") else name)
