"""A sparse reward with discrete actions: push a block into a goal."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Reading, Vector

# Places and directions are complex numbers. The floor runs from -1 to 1 each way.
_SIDES = (1, 1j, -1, -1j)
_GOAL_LINE = 0.6
_BLOCK_LIMIT = 0.7
"""The block stays this far from the middle, so that the agent always fits behind it."""
_TOUCH = 0.35
_STRIDE = 0.2
_DECISIONS = 100
_GOAL_REWARD = 5.0
_TURN = cmath.rect(1, math.pi / 6)
_WAIT, _FORWARD, _BACK, _TURN_LEFT, _TURN_RIGHT, _LEFT, _RIGHT = range(7)
_STEPS = {_FORWARD: 1, _BACK: -1, _LEFT: 0.75j, _RIGHT: -0.75j}
_TURNS = {_TURN_LEFT: _TURN, _TURN_RIGHT: _TURN.conjugate()}


@dataclass(slots=True)
class _Floor:
    """One agent's floor."""

    place: complex
    heading: complex
    block: complex
    goal_side: complex


class Push(Scene):
    """The goal is a strip along one wall. Pushing the block into it gives 5, and ends the episode.

    Each of up to 100 decisions costs 0.01. The agent waits, walks, turns or steps sideways.
    Observed, as the agent faces: the way to the block (2), the direction of the goal (2), and the
    way to the middle (2). Also the agent's and the block's distance from the goal.
    """

    behaviors = (
        Behavior(
            "Push", sensors=(Vector("VectorSensor_size8", 8),), branches=(7,), max_step=_DECISIONS
        ),
    )
    agents_per_area = 32

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._floors: dict[int, _Floor] = {}

    def begin_episode(self, agent: Agent) -> None:
        x, y, block_x, block_y, angle, side = self.random.uniform(-1, 1, 6).tolist()
        place, block = 0.9 * complex(x, y), 0.5 * complex(block_x, block_y)
        if abs(place - block) < _TOUCH:
            return self.begin_episode(agent)
        heading = cmath.rect(1, math.pi * angle)
        self._floors[agent.slot] = _Floor(place, heading, block, _SIDES[int(2 * side + 2) % 4])
        return None

    def observe(self, agent: Agent) -> Sequence[Reading]:
        floor = self._floors[agent.slot]
        ways = (floor.block - floor.place, floor.goal_side, -floor.place)
        seen = [part for way in ways for part in _parts(way / floor.heading)]
        seen += [_GOAL_LINE - (each / floor.goal_side).real for each in (floor.place, floor.block)]
        return (np.array(seen, np.float32),)

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            floor, move = self._floors[agent.slot], agent.action.discrete[0]
            floor.heading *= _TURNS.get(move, 1)
            floor.place = _within(floor.place + _STRIDE * _STEPS.get(move, 0) * floor.heading, 1.1)
            if 0 < abs(gap := floor.block - floor.place) < _TOUCH:
                reach = gap * (_TOUCH / abs(gap))
                floor.block = _within(floor.place + reach, _BLOCK_LIMIT)
                floor.place = floor.block - reach
            agent.reward -= 1 / _DECISIONS
            if (floor.block / floor.goal_side).real >= _GOAL_LINE:
                agent.reward += _GOAL_REWARD
                self.academy.end_episode(agent)

    def expert(self, agent: Agent) -> Action:
        floor = self._floors[agent.slot]
        facing = floor.heading / floor.goal_side  # From here on, the goal lies along +1.
        if abs(askew := cmath.phase(facing**4) / 4) > math.pi / 12:
            return Action(discrete=(_TURN_RIGHT if askew > 0 else _TURN_LEFT,))
        offset = (floor.place - floor.block) / floor.goal_side
        aside = 1j if offset.imag > 0 else -1j
        if offset.real < -0.3:
            wanted = 1 if abs(offset.imag) < 0.11 else -aside
        else:
            wanted = -1 if abs(offset.imag) > _TOUCH or offset.real < -0.1 else aside
        best = min(_STEPS, key=lambda move: abs(cmath.phase(_STEPS[move] * facing / wanted)))
        return Action(discrete=(best,))


def _parts(value: complex) -> tuple[float, float]:
    return value.real, value.imag


def _within(place: complex, limit: float) -> complex:
    return complex(min(max(place.real, -limit), limit), min(max(place.imag, -limit), limit))
