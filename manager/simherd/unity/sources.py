"""The sources that stand for Unity: a player that simherd launches, or one that the user starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from simherd import defaults
from simherd.agent_codec import AgentCodec
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import UsageError
from simherd.herd.source import HostPlan, SideChannelLike
from simherd.unity import players, preflight
from simherd.unity.images import FloatOrder

_HOST = "simherd.unity.host:UnityHost"


@dataclass(frozen=True, kw_only=True)
class UnitySettings:
    """Holds what a worker needs to know of a Unity source."""

    port: int
    num_areas: int
    float_image_order: FloatOrder
    listen: str | None = None
    command: tuple[str, ...] = ()
    """Empty if the user starts the simulator."""
    arguments: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What is amiss with the build, but need not stop it."""
    no_graphics: bool = False
    is_editor: bool = False
    connect_timeout: float | None = None


@dataclass(frozen=True, kw_only=True)
class _UnitySource:
    """Holds the options that all Unity sources share."""

    num_areas: int = defaults.NUM_AREAS
    """Copies of the training area, for scenes with a Training Area Replicator."""
    side_channels: Sequence[SideChannelLike] = ()
    """For the workers of this source alone."""
    float_image_order: FloatOrder = defaults.FLOAT_IMAGE_ORDER
    """The order of uncompressed image floats, if the package version misleads."""

    def _new_codec(self) -> AgentCodec:
        return AgentCodec()

    def _new_translator(self) -> None:
        return None

    def _for_recording(self) -> Mapping[str, Any]:
        return {"num_areas": self.num_areas, "float_image_order": self.float_image_order}

    def _check(self, port: int) -> None:
        if not 0 < port <= defaults.HIGHEST_PORT:
            raise UsageError(f"A port must be between 1 and {defaults.HIGHEST_PORT}, not {port}.")
        if self.num_areas < 1:
            raise UsageError(f"num_areas must be at least 1, not {self.num_areas}.")
        if self.float_image_order not in ("auto", "hwc", "chw"):
            raise UsageError(
                f'float_image_order must be "auto", "hwc" or "chw", not {self.float_image_order!r}.'
            )


@dataclass(frozen=True)
class UnityPlayer(_UnitySource):
    """A built player, which simherd launches. `"stub:SCENE"` is the bundled stand-in."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    no_graphics: bool = False
    args: Sequence[str] = ()
    """Further arguments for the player."""
    base_port: int = defaults.BASE_PORT
    """Worker i listens on `base_port + i`, or on a free port if that is taken."""

    def _plan(self) -> HostPlan:
        self._check(self.base_port)
        if isinstance(self.args, str):
            raise UsageError(f"args must be a list, such as {self.args.split()}, not one string.")
        arguments = tuple(map(str, self.args))
        if players.PORT_FLAG in arguments:
            raise KnownFailure(
                "never-connects",
                f"The player's arguments hold {players.PORT_FLAG}, which would send it to another "
                "port than its worker's.",
                "Remove it, and set --base-port (`base_port` in Python) instead.",
            )
        command, warnings = preflight.resolve_command(self.path)
        settings = UnitySettings(
            port=self.base_port,
            num_areas=self.num_areas,
            float_image_order=self.float_image_order,
            command=command,
            warnings=warnings,
            arguments=arguments,
            no_graphics=self.no_graphics,
        )
        return HostPlan(_HOST, settings)

    def _for_recording(self) -> Mapping[str, Any]:
        return {
            **super()._for_recording(),
            "kind": "player",
            "env": os.fspath(self.path),
            "args": [*map(str, self.args)],
            "no_graphics": bool(self.no_graphics),
        }


@dataclass(frozen=True)
class UnityListener(_UnitySource):
    """A port for a player that the user starts with `--mlagents-port`, again after each exit."""

    port: int = defaults.BASE_PORT
    _: KW_ONLY
    listen: str | None = None
    """An address to listen on in place of loopback. Whoever reaches it can connect."""
    connect_timeout: float | None = None
    """Seconds to wait for each connection; None for no limit."""

    def _plan(self) -> HostPlan:
        self._check(self.port)
        settings = UnitySettings(
            port=self.port,
            num_areas=self.num_areas,
            float_image_order=self.float_image_order,
            listen=self.listen,
            is_editor=isinstance(self, UnityEditor),
            connect_timeout=self.connect_timeout,
        )
        return HostPlan(_HOST, settings, started_by_user=True)

    def _for_recording(self) -> Mapping[str, Any]:
        kind = "editor" if isinstance(self, UnityEditor) else "listener"
        return {**super()._for_recording(), "kind": kind, "port": self.port}


@dataclass(frozen=True)
class UnityEditor(UnityListener):
    """The Unity Editor. Each Play is a new generation, and Pause may last any time."""

    port: int = defaults.EDITOR_PORT
