"""Behaviors, and the state that Unity keeps for each agent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from unity_stub.sensors import Reading, Sensor


class Action(NamedTuple):
    """Continuous values, and one index for each discrete branch."""

    continuous: Sequence[float] = ()
    discrete: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Behavior:
    """An agent's Behavior Parameters, sensors, Decision Requester and Max Step."""

    name: str
    sensors: tuple[Sensor, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()
    team: int = 0
    decision_period: int = 1
    max_step: int = 0  # in academy steps; 0 means no limit

    def __post_init__(self) -> None:
        names = [sensor.name.casefold() for sensor in self.sensors]
        if names != sorted(names):
            raise ValueError(f"list the sensors of {self.name} by name, as Unity sends them")

    @property
    def is_hybrid(self) -> bool:
        return bool(self.continuous and self.branches)

    @cached_property
    def is_stacked(self) -> bool:
        return any(sensor.stack > 1 for sensor in self.sensors)

    @cached_property
    def zero_action(self) -> Action:
        return Action((0.0,) * self.continuous, (0,) * len(self.branches))


class Episode(NamedTuple):
    """A finished episode, as reports and baselines count it."""

    behavior: Behavior
    reward: float
    length: int  # in decisions


@dataclass(eq=False, slots=True)
class Agent:
    """One enabled agent. Scenes read `action`, add to the rewards and may set `group`."""

    id: int
    behavior: Behavior
    slot: int  # the scene's own index for this agent
    action: Action
    reward: float = 0.0
    group: int = 0
    group_reward: float = 0.0
    mask: Sequence[bool] | None = None  # true = forbidden; None until first set
    done: bool = False
    interrupted: bool = False
    deadline: int = 0  # the academy step at which Max Step ends the episode
    episode_reward: float = 0.0
    episode_length: int = 0  # in decisions
    frames: dict[int, list[Reading]] = field(default_factory=dict)

    def allowed(self) -> list[list[int]]:
        """The indices that the mask allows, for each branch."""
        sizes = self.behavior.branches
        return [
            [index for index in range(size) if not (self.mask and self.mask[end - size + index])]
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]

    def stack(self, readings: Sequence[Reading]) -> list[Reading]:
        """Remember `readings`, and return them behind those that each sensor still stacks."""
        stacked = list(readings)
        for index, sensor in enumerate(self.behavior.sensors):
            if sensor.stack > 1:
                older = self.frames.get(index) or [np.zeros_like(readings[index])] * sensor.stack
                self.frames[index] = [*older[1:], readings[index].copy()]
                stacked[index] = np.concatenate(self.frames[index])
        return stacked
