"""What a kind of environment must provide to be supervised."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, runtime_checkable

from mlagents_envs.base_env import ActionTuple, BehaviorSpec

from simherd.cause import Phase
from simherd.diagnosis.evidence import Evidence
from simherd.herd.channel import MessageKind
from simherd.specs import ImageFormat, Steps

if TYPE_CHECKING:
    from simherd.recording.recorder import RequestTranslator

SEED_RANGE = 1 << 31
"""Unity takes a seed as an int32."""

SideChannelMessage: TypeAlias = tuple[int, bytes]
"""A channel's UUID as an integer, and the bytes of one message."""


class SideChannelLike(Protocol):
    """The part of a side channel's interface that the herd uses."""

    message_queue: list[bytes]

    @property
    def channel_id(self) -> uuid.UUID: ...

    def replay_key(self, payload: bytes) -> Hashable | None: ...

    def _refuse_damaged(self, payload: bytes) -> None: ...

    def _deliver(self, payload: bytes) -> None: ...


class Codec(Protocol):
    """Decodes a host's steps and encodes its actions, in the owner. Each generation has its own."""

    specs: dict[str, BehaviorSpec]
    """It is replaced by a new dict whenever a behavior is added."""

    def read_step(self, header: Any, raw: memoryview) -> tuple[Steps, dict[str, list[int]]]:
        """Returns the steps, and their superseded decision rows."""

    def write_actions(self, actions: Mapping[str, ActionTuple]) -> tuple[Any, list[bytes]]:
        """Answers the last step read. Raises `ActionError` if the actions do not fit it."""


@dataclass(frozen=True)
class HostPlan:
    """Says which host a worker runs, and with which settings.

    A host is the code in a worker that serves one kind of environment, such as Unity.
    """

    host: str
    """`module:Class` of the `Host`, which only the worker imports."""
    settings: Any
    """Pickled, and handed to the host."""
    started_by_user: bool = False
    """Whether the user starts the simulator, so that the worker must be listening first."""
    in_process: bool = False


class Sender(Protocol):
    """Sends a host's messages to its owner."""

    def send(self, kind: MessageKind, body: object = None, raw: Sequence[bytes] = ()) -> None: ...


@runtime_checkable
class Source(Protocol):
    """Describes where one worker's simulator comes from, such as a Unity build or a function."""

    @property
    def side_channels(self) -> Sequence[SideChannelLike]: ...

    def _plan(self) -> HostPlan:
        """Returns what the worker runs. Raises a `KnownFailure` if the launch is bound to fail."""

    def _new_codec(self) -> Codec: ...

    def _for_recording(self) -> Mapping[str, Any]:
        """Returns plain data from which `simherd replay` can make the same source."""

    def _new_translator(self) -> RequestTranslator | None:
        """Returns None if the source serves no requests."""


@dataclass(frozen=True)
class LaunchSpec:
    """Holds all that a host needs in order to start one simulator."""

    plan: HostPlan
    worker_id: int
    seed: int
    log_dir: Path
    timeout: float
    start_timeout: float
    quiet_start_timeout: float
    """How much of `start_timeout` is granted to a simulator that shows no sign of loading."""
    images: ImageFormat


@dataclass(frozen=True)
class HostStatus:
    """Tells the owner what to clean up and report if the worker dies."""

    phase: Phase = "launch"
    port: int | None = None
    simulator_pid: int | None = None
    logs: tuple[Path, ...] = ()
    """The simulator's files that a successor would overwrite."""


@dataclass(frozen=True)
class HostFailure:
    """A host's report that its simulator has failed: the evidence, and what should follow."""

    evidence: Evidence
    next: Literal["replace", "wait", "listen anew", "retire"] = "replace"
    """For a simulator that the user starts, the worker stays to `wait`, or a new one listens."""
