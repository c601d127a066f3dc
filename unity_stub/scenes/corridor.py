"""Walk to a door and open it with the right key."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Reading, Vector

_LAST_CELL = 10
_KEYS = 3
_STAY, _LEFT, _RIGHT = range(3)
_STRIDES = {_LEFT: -1, _RIGHT: 1}


@dataclass
class _Walk:
    """The state of one agent's episode."""

    cell: int
    door: int
    key: int  # from 1, as in the second branch


class Corridor(Scene):
    """Branches: stay, left or right, masked at the walls; no key or a key, masked off the door.

    Trying a key gives 1 if it fits and -0.5 if not, and the agent leaves either way. A few steps
    later another takes its place under a new id. Each decision costs 0.02.
    Observed: position, the way to the door, whether it is here, and its key as one-hot (3).
    """

    behaviors = (
        Behavior(
            "Corridor",
            sensors=(Vector("VectorSensor_size6", 6),),
            branches=(3, 1 + _KEYS),
            decision_period=2,
            max_step=80,
        ),
    )
    agents_per_area = 16

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._walks: dict[int, _Walk] = {}
        self._vacancies: dict[int, list[int]] = {}  # the slots to refill at each academy step

    def begin_episode(self, agent: Agent) -> None:
        cell, door = self.random.integers(_LAST_CELL + 1, size=2).tolist()
        self._walks[agent.slot] = _Walk(cell, door, key=int(self.random.integers(_KEYS)) + 1)

    def observe(self, agent: Agent) -> Sequence[Reading]:
        walk = self._walks[agent.slot]
        way = [walk.cell / _LAST_CELL, (walk.door - walk.cell) / _LAST_CELL, walk.cell == walk.door]
        return (np.array(way + [walk.key == key + 1 for key in range(_KEYS)], np.float32),)

    def mask(self, agent: Agent) -> Sequence[bool]:
        walk = self._walks[agent.slot]
        moves = [False, walk.cell == 0, walk.cell == _LAST_CELL]
        return [*moves, False, *[walk.cell != walk.door] * _KEYS]

    def act(self, decided: Sequence[Agent]) -> None:
        now = self.academy.total_steps
        for agent in decided:
            walk = self._walks[agent.slot]
            move, key = agent.action.discrete
            agent.reward -= 0.02
            if key and walk.cell == walk.door:
                agent.reward += 1.0 if key == walk.key else -0.5
                self.academy.remove(agent)
                arrival = now + int(self.random.integers(1, 6))
                self._vacancies.setdefault(arrival, []).append(agent.slot)
            else:
                walk.cell = min(max(walk.cell + _STRIDES.get(move, 0), 0), _LAST_CELL)
        # Not only this step's: an exception on the C# side skips a step.
        for arrival in [arrival for arrival in self._vacancies if arrival <= now]:
            for slot in self._vacancies.pop(arrival):
                self.academy.spawn(self.behaviors[0], slot)

    def expert(self, agent: Agent) -> Action:
        walk = self._walks[agent.slot]
        if walk.cell == walk.door:
            return Action(discrete=(_STAY, walk.key))
        return Action(discrete=(_LEFT if walk.door < walk.cell else _RIGHT, 0))
