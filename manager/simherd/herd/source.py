"""What a kind of environment must provide to be supervised."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from mlagents_envs.base_env import ActionTuple, BehaviorSpec

from simherd.cause import Phase
from simherd.diagnosis.evidence import Evidence
from simherd.herd.channel import Kind
from simherd.specs import ImageFormat, Steps

SEED_RANGE = 1 << 31
"""Unity takes a seed as an int32."""


class Mailbox(Protocol):
    """A side channel, as far as the herd cares."""

    message_queue: list[bytes]

    @property
    def channel_id(self) -> uuid.UUID: ...

    def replay_key(self, payload: bytes) -> Hashable | None: ...

    def _refuse_damaged(self, payload: bytes) -> None: ...

    def _deliver(self, payload: bytes) -> None: ...


class Codec(Protocol):
    """The owner's half of a host's step format. One for each generation."""

    specs: dict[str, BehaviorSpec]
    """A new dict whenever a behavior is added."""

    def read_step(self, header: Any, raw: memoryview) -> tuple[Steps, dict[str, list[int]]]:
        """The steps, and their superseded decision rows."""

    def write_actions(self, actions: Mapping[str, ActionTuple]) -> tuple[Any, list[bytes]]:
        """Answers the last step read. Raises `ActionError` if the actions do not fit it."""


@dataclass(frozen=True)
class HostPlan:
    host: str
    """`module:Class` of the `Host`, which only the worker imports."""
    settings: Any
    """Pickled, and handed to the host."""
    started_by_user: bool = False
    """Then the worker must be listening before the user acts."""
    in_process: bool = False


class Sender(Protocol):
    """A host's way to its owner."""

    def send(self, kind: Kind, body: object = None, raw: Sequence[bytes] = ()) -> None: ...


@runtime_checkable
class Source(Protocol):
    @property
    def side_channels(self) -> Sequence[Mailbox]: ...

    def _plan(self) -> HostPlan:
        """Raises a `Finding` for what is bound to fail."""

    def _new_codec(self) -> Codec: ...


@dataclass(frozen=True)
class Launch:
    """All that a host is told."""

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
    """What the owner must know in case the worker dies."""

    phase: Phase = "launch"
    port: int | None = None
    simulator_pid: int | None = None
    logs: tuple[Path, ...] = ()
    """The simulator's files that a successor would overwrite."""


@dataclass(frozen=True)
class Failure:
    evidence: Evidence
    next: Literal["replace", "wait", "listen anew", "retire"] = "replace"
    """For a simulator that the user starts, the worker stays to `wait`, or a new one listens."""
