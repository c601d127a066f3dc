"""What the trainer and its collectors tell each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from simherd.cluster.plan import Share
from simherd.reporting.progress import WorkerProgress
from simherd.settings import RunSettings
from simherd.settings.parameters import Sampler
from simherd.specs import Array
from simherd.training.collector import CollectResult, PolicyId, PolicyPlan


class Greeting(NamedTuple):
    """Says which process a collector is now. Every release must be able to read it."""

    version: str
    host: str
    node_id: str
    pid: int


class Assignment(NamedTuple):
    """What a collector needs in order to launch its part of the run's simulators."""

    settings: RunSettings
    share: Share
    run_seed: int
    seed_offset: int
    """Differs for every collector and for each of its successors."""
    working_folder: str
    log_dir: str | None
    """The run's log folder, which a node may not be able to see."""
    log_level: int

    @property
    def own_log_dir(self) -> PurePath | None:
        return PurePath(self.log_dir, f"collector-{self.share.number}") if self.log_dir else None


class NewPolicy(NamedTuple):
    """Tells the collectors to start acting for a policy."""

    policy_id: PolicyId
    plan: PolicyPlan


class NewWeights(NamedTuple):
    """Carries those weights of a policy that have changed."""

    policy_id: PolicyId
    version: int
    changed: dict[str, Array]


class NewParameters(NamedTuple):
    """Carries the environment parameters."""

    by_name: Mapping[str, Sampler]
    lesson: str | None


BroadcastItem: TypeAlias = NewPolicy | NewWeights | NewParameters


class CollectRequest(NamedTuple):
    """The trainer's request for one round of collecting."""

    assignment: Assignment | None
    """Set only in the first request to a process."""
    wanted: Mapping[PolicyId, int] | None
    """The steps to collect for each policy, or None to restart all episodes instead."""


@dataclass
class CollectReply:
    """A collector's answer to one request."""

    result: CollectResult
    workers: list[WorkerProgress] = field(default_factory=list)
    log_records: list[tuple[int, str]] = field(default_factory=list)
    """The level and text of each record that was logged on the node."""
    logs: dict[str, str] = field(default_factory=dict)
    """The logs of the simulators that exited, by path."""
    recordings: dict[str, bytes] = field(default_factory=dict)
    """Their recordings, by the path that each had on the node."""
