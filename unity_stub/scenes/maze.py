"""Needs curiosity or demonstrations: the only reward is at the far end of a maze."""

from collections.abc import Sequence

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.scenes.grid import MOVES, Cell, moved
from unity_stub.sensors import Reading, Vector

LAYOUT = """
#############
#S..#.......#
#.#.#.###.#.#
#.#...#...#.#
#.###.#.#####
#...#.#....G#
#############
"""
TIME_LIMIT = 60

_MARKS = {
    (row, column): mark
    for row, line in enumerate(LAYOUT.split())
    for column, mark in enumerate(line)
    if mark != "#"
}
CELLS = list(_MARKS)
START, GOAL = (next(cell for cell in CELLS if _MARKS[cell] == mark) for mark in "SG")
_READINGS = {
    cell: (row,) for cell, row in zip(CELLS, np.eye(len(CELLS), dtype=np.float32), strict=True)
}


def walk(cell: Cell, move: int) -> Cell:
    """Where `move` leads. A wall leaves the agent where it is."""
    to = moved(cell, move)
    return to if to in _MARKS else cell


def _distances_to_goal() -> dict[Cell, int]:
    distances, queue = {GOAL: 0}, [GOAL]
    for cell in queue:
        for move in MOVES:
            if (to := walk(cell, move)) not in distances:
                distances[to] = distances[cell] + 1
                queue.append(to)
    return distances


DISTANCES = _distances_to_goal()


class Maze(Scene):
    """Every agent walks its own copy of `LAYOUT` from S, by moves up, down, left and right.

    Reaching G gives 1 and ends the episode; `TIME_LIMIT` decisions interrupt it.
    Observed: the cell as one-hot, over the open cells in reading order.
    """

    behaviors = (
        Behavior(
            "Maze",
            sensors=(Vector("Cell", len(CELLS)),),
            branches=(len(MOVES),),
            max_step=TIME_LIMIT,
        ),
    )
    agents_per_area = 16

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._cells = [START] * self.slots

    def begin_episode(self, agent: Agent) -> None:
        self._cells[agent.slot] = START

    def observe(self, agent: Agent) -> Sequence[Reading]:
        return _READINGS[self._cells[agent.slot]]

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            cell = self._cells[agent.slot] = walk(self._cells[agent.slot], agent.action.discrete[0])
            if cell == GOAL:
                agent.reward += 1.0
                self.academy.end_episode(agent)

    def expert(self, agent: Agent) -> Action:
        cell = self._cells[agent.slot]
        return Action(discrete=(min(MOVES, key=lambda move: DISTANCES[walk(cell, move)]),))
