"""Needs a camera and a plan: walk to the green cell, and not onto the red one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.scenes.grid import MOVES, Cell, distance, moved
from unity_stub.sensors import Image, Reading

_SIDE = 4
_CELL_PIXELS = 7
_PIXELS = _SIDE * _CELL_PIXELS
_CELLS = [(row, column) for row in range(_SIDE) for column in range(_SIDE)]
_DECISIONS = 25
_FLOOR_SHADE = 30
_STEP_COST = 0.01


@dataclass(slots=True)
class _Board:
    """One agent's board. The fields are in the order of their colours: red, green and blue."""

    pit: Cell
    prize: Cell
    place: Cell


class Fetch(Scene):
    """On a board of 4 by 4, the green cell gives 1 and the red one -1. Either ends the episode.

    Each of up to 25 decisions costs 0.01. Observed: an RGB camera of 28 by 28 pixels, from above.
    """

    behaviors = (
        Behavior(
            "Fetch",
            sensors=(Image("Camera", 3, _PIXELS, _PIXELS),),
            branches=(len(MOVES),),
            max_step=_DECISIONS,
        ),
    )
    agents_per_area = 9

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._boards: dict[int, _Board] = {}

    def begin_episode(self, agent: Agent) -> None:
        pit, prize, place = (_CELLS[index] for index in self.random.permutation(len(_CELLS))[:3])
        self._boards[agent.slot] = _Board(pit, prize, place)

    def observe(self, agent: Agent) -> Sequence[Reading]:
        board = self._boards[agent.slot]
        planes = np.full((3, _SIDE, _CELL_PIXELS, _SIDE, _CELL_PIXELS), _FLOOR_SHADE, np.uint8)
        for colour, (row, column) in enumerate((board.pit, board.prize, board.place)):
            planes[colour, row, :, column, :] = 255
        return (planes.reshape(3, _PIXELS, _PIXELS),)

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            board = self._boards[agent.slot]
            board.place = _walk(board.place, agent.action.discrete[0])
            agent.reward -= _STEP_COST
            if board.place in (board.pit, board.prize):
                agent.reward += 1 if board.place == board.prize else -1
                self.academy.end_episode(agent)

    def expert(self, agent: Agent) -> Action:
        board = self._boards[agent.slot]

        def moves_left(cell: Cell) -> int:
            is_in_line = cell[0] == board.prize[0] or cell[1] == board.prize[1]
            direct = distance(cell, board.prize)
            is_blocked = distance(cell, board.pit) + distance(board.pit, board.prize) == direct
            return direct + 2 * (is_in_line and is_blocked)

        ends = {move: _walk(board.place, move) for move in MOVES}
        safe = [move for move, end in ends.items() if end not in (board.pit, board.place)]
        return Action(discrete=(min(safe, key=lambda move: moves_left(ends[move])),))


def _walk(cell: Cell, move: int) -> Cell:
    end = moved(cell, move)
    return end if min(end) >= 0 and max(end) < _SIDE else cell
