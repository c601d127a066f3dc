"""The seam between collecting experience and learning from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.herd.events import Event
from simherd.learning.networks import Actor
from simherd.learning.rollout import Rollout
from simherd.reporting.progress import WorkerProgress
from simherd.reporting.stats import Aggregation
from simherd.settings.parameters import Sampler
from simherd.specs import Array


class Seat(NamedTuple):
    """The agents that act with one policy."""

    behavior: str
    team: int | None = None
    """Only in self-play. Otherwise all teams of a behavior share a seat."""


class SeatPlan(NamedTuple):
    """What it takes to act for a seat, and to cut its trajectories."""

    actor: Actor
    version: int
    seed: int
    deterministic: bool
    time_horizon: int
    tracks_groups: bool
    """Only on request, as that takes time."""
    is_on_policy: bool
    """Whether rollouts go stale as the weights move on."""


class Newcomer(NamedTuple):
    """A team of a behavior that a simulator has shown for the first time."""

    behavior: str
    team: int
    spec: BehaviorSpec
    sample: list[Array]
    """Observations, which show each sensor's type."""
    package: str | None
    """The version of Unity's."""


@dataclass
class Harvest:
    rollouts: dict[Seat, Rollout] = field(default_factory=dict)
    newcomers: list[Newcomer] = field(default_factory=list)
    """Each needs a seat before the next `collect`."""
    exits: list[Event] = field(default_factory=list)
    simulator_stats: list[tuple[str, list[float], Aggregation]] = field(default_factory=list)
    simulator_steps: int = 0
    decisions: int = 0
    acting_s: float = 0.0
    waiting_s: float = 0.0
    transport_s: float = 0.0


class Collector(Protocol):
    """A herd, an acting copy of each policy, and the assembly of rollouts."""

    def collect(self, wanted: Mapping[Seat, int]) -> Harvest:
        """Steps until some seat has its `wanted` steps in closed trajectories.

        Returns early with a newcomer or an exit, after `wake`, and at least every second. Seats
        in self-play are handed over together, so that results meet the right opponent.
        """

    def add_seat(self, seat: Seat, plan: SeatPlan) -> None: ...

    def load_weights(self, seat: Seat, weights: Mapping[str, Tensor], version: int) -> None: ...

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """For every simulator, and for those that will replace them."""

    def restart_episodes(self) -> dict[Seat, Rollout]:
        """Resets every simulator. Returns all that was collected, cut off as by a time limit."""

    def workers(self) -> list[WorkerProgress]: ...

    def wake(self) -> None:
        """Safe in a signal handler."""
