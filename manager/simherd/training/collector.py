"""The seam between collecting experience and learning from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor

from simherd.herd.events import Event
from simherd.learning.policy import Policy
from simherd.learning.rollout import Rollout
from simherd.reporting.stats import Aggregation


@dataclass
class Harvest:
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    new_behaviors: dict[str, BehaviorSpec] = field(default_factory=dict)
    """Their agents wait until `add_policy` has been called for each."""
    exits: list[Event] = field(default_factory=list)
    simulator_stats: list[tuple[str, list[float], Aggregation]] = field(default_factory=list)
    acting_s: float = 0.0
    waiting_s: float = 0.0


class Collector(Protocol):
    """A herd, an acting copy of each policy, and the assembly of rollouts.

    Behaviors are named without their team: all teams of one share its policy.
    """

    def collect(self, wanted: Mapping[str, int]) -> Harvest:
        """Steps until some behavior has its `wanted` steps in closed trajectories.

        Returns early with a new behavior or an exit, after `wake`, and at least every second.
        """

    def add_policy(self, behavior: str, policy: Policy, time_horizon: int) -> None: ...

    def load_weights(self, behavior: str, weights: Mapping[str, Tensor], version: int) -> None: ...

    def wake(self) -> None:
        """Safe in a signal handler."""
