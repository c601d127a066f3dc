"""A scene of any shape that costs next to nothing, for benchcorrect and for playing any config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Image, Reading, Sensor, Vector

_VECTORS = 251  # prime, so that the cycle does not fall in step with episodes or pictures
_PICTURES = 16  # few enough that each is compressed only once
_BLOCKS = 5
_FLOOR_RGB = (60, 64, 72)


@dataclass(frozen=True)
class Shape:
    """The observations, actions and agents of the scene `load`. Each field is also a flag."""

    observations: int = 8
    continuous: int = 2
    branches: tuple[int, ...] = ()
    camera: tuple[int, int] | None = None  # width, height
    group_size: int = 0
    episode_length: int = 200
    new_ids: bool = False
    teams: int = 1

    def behaviors(self, count: int) -> tuple[Behavior, ...]:
        """`count` behaviors, each for every team."""
        sensors: list[Sensor] = []
        if self.camera:
            sensors.append(Image("Camera", 3, height=self.camera[1], width=self.camera[0]))
        if self.observations:
            sensors.append(Vector(f"VectorSensor_size{self.observations}", self.observations))
        return tuple(
            Behavior(f"Load{index or ''}", tuple(sensors), self.continuous, self.branches, team)
            for index in range(count)
            for team in range(self.teams)
        )


class Load(Scene):
    """Not for learning: observations are drawn in advance, and actions change nothing.

    Every slot has one agent of each behavior and team. A game is one slot, or `group_size` slots
    with a group for each behavior and team. Its agents finish together: even teams get 1 or -1 at
    random and odd teams the opposite, in a group both as their own and as the group's reward.
    First episodes are cut short so that the games end at evenly spread steps.
    """

    shape: ClassVar[Shape] = Shape()
    behaviors = shape.behaviors(1)
    agents_per_area = 12

    @classmethod
    def shaped(cls, wanted: Shape) -> "type[Load]":
        """The scene with another shape."""

        class Shaped(Load):
            shape = wanted
            behaviors = wanted.behaviors(1)

        return Shaped

    @classmethod
    def for_names(cls, count: int) -> type[Scene]:
        class Named(Load):
            shape = cls.shape
            behaviors = cls.shape.behaviors(max(count, 1))

        return Named

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        camera, size = self.shape.camera, self.shape.observations
        columns: list[Sequence[Reading]] = []
        if camera:
            pictures = [self._paint(*camera) for _ in range(_PICTURES)]
            columns.append([pictures[index % _PICTURES] for index in range(_VECTORS)])
        if size:
            columns.append(list(self.random.standard_normal((_VECTORS, size), np.float32)))
        self._readings = list(zip(*columns, strict=True))
        self._games: dict[int, list[list[Agent]]] = {}  # by the step they end at, mod the length

    def start(self) -> None:
        size, length = self.shape.group_size or 1, self.shape.episode_length
        for first in range(0, self.slots, size):
            game = []
            for behavior in self.behaviors:
                group = self.academy.new_group() if self.shape.group_size else 0
                slots = range(first, min(first + size, self.slots))
                game += [self._spawn(behavior, slot, group) for slot in slots]
            self._games.setdefault(-(first * length // self.slots) % length, []).append(game)

    def begin_episode(self, agent: Agent) -> None:
        pass

    def observe(self, agent: Agent) -> Sequence[Reading]:
        return self._readings[(self.academy.total_steps + 37 * agent.id) % _VECTORS]

    def act(self, decided: Sequence[Agent]) -> None:
        if decided:
            for game in self._games.get(self.academy.step_count % self.shape.episode_length, ()):
                self._finish(game)

    def expert(self, agent: Agent) -> Action:
        return self.random_action(agent)

    def _spawn(self, behavior: Behavior, slot: int, group: int) -> Agent:
        agent = self.academy.spawn(behavior, slot)
        agent.group = group
        return agent

    def _finish(self, game: list[Agent]) -> None:
        result = 1.0 if self.random.random() < 0.5 else -1.0
        for index, agent in enumerate(game):
            agent.reward = -result if agent.behavior.team % 2 else result
            if agent.group:
                agent.group_reward = agent.reward
            if self.shape.new_ids:
                self.academy.remove(agent)
                game[index] = self._spawn(agent.behavior, agent.slot, agent.group)
            else:
                self.academy.end_episode(agent)

    def _paint(self, width: int, height: int) -> Reading:
        """A flat floor with a few blocks, which compresses as a simple game's frame does."""
        pixels = np.full((height, width, 3), _FLOOR_RGB, np.uint8)
        for _ in range(_BLOCKS):
            top, left = self.random.integers((height, width)).tolist()
            block = pixels[top : top + height // 6 + 1, left : left + width // 6 + 1]
            block[:] = self.random.integers(256, size=3)
        return pixels.transpose(2, 0, 1).copy()
