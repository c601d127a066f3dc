"""`mlagents_envs.environment`, with the names that scripts import from there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from mlagents_envs.base_env import (
    ActionTuple,
    AgentId,
    BaseEnv,
    BehaviorMapping,
    BehaviorName,
    BehaviorSpec,
    DecisionSteps,
    TerminalSteps,
)
from mlagents_envs.communicator_objects.capabilities_pb2 import UnityRLCapabilitiesProto
from mlagents_envs.exception import (
    UnityActionException,
    UnityCommunicatorStoppedException,
    UnityEnvironmentException,
    UnityTimeOutException,
)
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

from simherd import defaults
from simherd.adapters.unity_env import UnityEnv
from simherd.compat import finder
from simherd.side_channels import SideChannel
from simherd.unity.players import has_flag
from simherd.unity.versions import parse_release

__all__ = [
    "ActionTuple",
    "AgentId",
    "BaseEnv",
    "BehaviorMapping",
    "BehaviorName",
    "BehaviorSpec",
    "DecisionSteps",
    "SideChannel",
    "TerminalSteps",
    "UnityActionException",
    "UnityCommunicatorStoppedException",
    "UnityEnvironment",
    "UnityEnvironmentException",
    "UnityTimeOutException",
]

_CAPABILITY_SINCE = {
    "baseRLCapabilities": (1, 0, 0),
    "concatenatedPngObservations": (1, 1, 0),
    "compressedChannelMapping": (1, 2, 0),
    "hybridActions": (1, 3, 0),
    "trainingAnalytics": (1, 4, 0),
    "variableLengthObservation": (1, 5, 0),
    "multiAgentGroups": (1, 5, 0),
}
"""By the communicator's version."""


class UnityEnvironment(UnityEnv):
    """A `UnityEnv` that also has the attributes and the log file of ML-Agents' class."""

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        seed: int = 0,
        no_graphics: bool = False,
        no_graphics_monitor: bool = False,
        timeout_wait: float = defaults.TIMEOUT_WAIT,
        additional_args: Sequence[str] | None = None,
        side_channels: Sequence[Any] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
        num_areas: int = defaults.NUM_AREAS,
        *,
        max_restarts: int | None = None,
    ) -> None:
        if log_folder and not has_flag(additional_args or (), "-logfile"):
            log = os.path.abspath(os.path.join(log_folder, f"Player-{worker_id}.log"))
            additional_args = ["-logFile", log, *(additional_args or ())]
        self._worker_id = worker_id
        self._env_specs: dict[str, BehaviorSpec] = {}
        self._side_channel_manager = SideChannelManager(list(side_channels or ()))
        """It carries no messages. Wrappers look the channels up in it."""
        super().__init__(
            file_name=file_name,
            worker_id=worker_id,
            base_port=base_port,
            seed=seed,
            no_graphics=no_graphics,
            no_graphics_monitor=no_graphics_monitor,
            timeout_wait=timeout_wait,
            additional_args=additional_args,
            side_channels=side_channels,
            log_folder=log_folder,
            num_areas=num_areas,
            max_restarts=finder.max_restarts if max_restarts is None else max_restarts,
        )
        version = parse_release(
            self._supervisor.herd.versions.get("communicator", self.API_VERSION)
        )
        self.academy_capabilities = UnityRLCapabilitiesProto(
            **{name: (version or since) >= since for name, since in _CAPABILITY_SINCE.items()}
        )

    @property
    def behavior_specs(self) -> BehaviorMapping:
        """A view, which goes on to show the behaviors that appear later."""
        self._env_specs.update(super().behavior_specs)
        return BehaviorMapping(self._env_specs)

    @property
    def _loaded(self) -> bool:
        return not self._is_closed

    def _receive(self) -> None:
        super()._receive()
        self._env_specs.update(super().behavior_specs)
