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
from simherd.training.collector import Harvest, Seat, SeatPlan


class Greeting(NamedTuple):
    """Which process a collector is now. Every release must be able to read it."""

    version: str
    host: str
    node_id: str
    pid: int


class Assignment(NamedTuple):
    settings: RunSettings
    share: Share
    run_seed: int
    seed_offset: int
    """Differs for every collector and for each of its successors."""
    working_folder: str
    log_dir: str | None
    """The run's, which a node may not see."""
    log_level: int

    @property
    def own_log_dir(self) -> PurePath | None:
        return PurePath(self.log_dir, f"collector-{self.share.number}") if self.log_dir else None


class Seating(NamedTuple):
    seat: Seat
    plan: SeatPlan


class Weights(NamedTuple):
    seat: Seat
    version: int
    changed: dict[str, Array]


class Samplers(NamedTuple):
    by_name: Mapping[str, Sampler]


News: TypeAlias = Seating | Weights | Samplers


class Orders(NamedTuple):
    assignment: Assignment | None
    """With a process's first orders."""
    wanted: Mapping[Seat, int] | None
    """None to restart all episodes instead."""


@dataclass
class Delivery:
    harvest: Harvest
    workers: list[WorkerProgress] = field(default_factory=list)
    said: list[tuple[int, str]] = field(default_factory=list)
    """Log records: level and text."""
    logs: dict[str, str] = field(default_factory=dict)
    """Of the simulators that exited, by path."""
