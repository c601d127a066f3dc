"""The interface between collecting experience and learning from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.herd.events import Event
from simherd.networks.actor_critic import Actor
from simherd.reporting.progress import WorkerProgress
from simherd.reporting.stats import Aggregation
from simherd.rollouts.rollout import Rollout
from simherd.settings.parameters import Sampler
from simherd.specs import Array


class PolicyId(NamedTuple):
    """Names the agents that act with one policy: a behavior, or in self-play one team of it."""

    behavior: str
    team: int | None = None
    """Set only in self-play. Otherwise all teams of a behavior share a policy."""


class PolicyPlan(NamedTuple):
    """What a collector needs in order to act with a policy and to cut its trajectories."""

    actor: Actor
    version: int
    seed: int
    deterministic: bool
    time_horizon: int
    tracks_groups: bool
    """Whether rollouts list each agent's groupmates, which takes time."""
    is_on_policy: bool
    """Whether rollouts go stale as the weights move on."""
    learning_bytes: int = 0
    """The memory that learning will take on the collector's machine."""


class NewBehavior(NamedTuple):
    """A team of a behavior that a simulator has shown for the first time."""

    behavior: str
    team: int
    spec: BehaviorSpec
    sample: list[Array]
    """One step's observations, which show each sensor's data type."""
    package: str | None
    """The version of Unity's ML-Agents package in the simulator."""


@dataclass
class CollectResult:
    """What one call of `Collector.collect` has gathered, and where its time went."""

    rollouts: dict[PolicyId, Rollout] = field(default_factory=dict)
    new_behaviors: list[NewBehavior] = field(default_factory=list)
    """Each needs a policy before the next `collect`."""
    exits: list[Event] = field(default_factory=list)
    simulator_stats: list[tuple[str, list[float], Aggregation]] = field(default_factory=list)
    simulator_steps: int = 0
    decisions: int = 0
    acting_s: float = 0.0
    waiting_s: float = 0.0
    transport_s: float = 0.0


class Collector(Protocol):
    """Steps a herd with an acting copy of each policy, and assembles the steps into rollouts."""

    def collect(self, wanted: Mapping[PolicyId, int]) -> CollectResult:
        """Steps until some policy has its `wanted` steps in closed trajectories.

        Returns early with a new behavior or an exit, after `wake`, and at least every second. The
        teams of self-play are handed over together, so that results meet the right opponent.
        """

    def add_policy(self, policy_id: PolicyId, plan: PolicyPlan) -> None:
        """Starts acting for the agents that `policy_id` names."""

    def load_weights(
        self, policy_id: PolicyId, weights: Mapping[str, Tensor], version: int
    ) -> None:
        """Replaces a policy's weights. The rollouts that follow carry this `version`."""

    def set_parameters(self, samplers: Mapping[str, Sampler], lesson: str | None = None) -> None:
        """Sends environment parameters to every simulator, and to those that will replace them."""

    def restart_episodes(self) -> dict[PolicyId, Rollout]:
        """Resets every simulator. Returns all that was collected, cut off as by a time limit."""

    def workers(self) -> list[WorkerProgress]:
        """Returns each worker's state, for the live view."""

    def wake(self) -> None:
        """Makes `collect` return soon. It is safe to call in a signal handler."""
