"""Needs an opponent: two players race for coins."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.scenes.grid import MOVES, Cell, distance, moved
from unity_stub.sensors import Reading, Vector

_REACH = 2  # the board runs from -2 to 2 each way
_BOARD = [(r, c) for r in range(-_REACH, _REACH + 1) for c in range(-_REACH, _REACH + 1)]
_CENTRE = (0, 0)
_DECISIONS = 20
_BLUNDER_RATE = 0.4
_TEAM_0 = Behavior("Duel", sensors=(Vector("VectorSensor_size8", 8),), branches=(len(MOVES),))


@dataclass
class _Match:
    """The state of one game between two players."""

    cells: list[Cell] = field(default_factory=list)  # by team
    coin: Cell = _CENTRE
    lead: int = 0  # of team 0, in coins
    clock: int = 0
    is_scripted: bool = False


class Duel(Scene):
    """A board of 5 by 5 holds one coin at a time. Both players move at once, 20 times.

    Whoever steps on the coin takes it (both, if they arrive together), and another appears. At
    the end the one with more coins gets 1 and the other -1; a draw gives 0.
    Observed: the way to the coin (2), the rival's way to it (2), the agent's place (2), its lead
    and the clock. With the parameter `scripted_opponent`, read for each match, team 1 ignores its
    actions: it heads for the coin, but makes 40% of its moves at random.
    """

    behaviors = (_TEAM_0, replace(_TEAM_0, team=1))
    agents_per_area = 32
    agents_per_game = 2
    baseline_parameters = (("scripted_opponent", 1.0),)

    @classmethod
    def for_names(cls, count: int) -> type[Scene]:
        return _AsymmetricDuel if count > 1 else cls

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._matches = [_Match() for _ in range(self.slots // 2)]
        self._players: list[list[Agent]] = []

    def start(self) -> None:
        for first in range(0, self.slots, 2):
            self._players.append([self.academy.spawn(b, first + b.team) for b in self.behaviors])
        self.reset()

    def reset(self) -> None:
        for match in self._matches:
            self._start_match(match)

    def begin_episode(self, agent: Agent) -> None:
        pass  # the match holds the state

    def observe(self, agent: Agent) -> Sequence[Reading]:
        match, team = self._matches[agent.slot // 2], agent.behavior.team
        (row, column), (rival_row, rival_column) = match.cells[team], match.cells[1 - team]
        coin_row, coin_column = match.coin
        seen = (
            (coin_row - row) / _REACH,
            (coin_column - column) / _REACH,
            (coin_row - rival_row) / _REACH,
            (coin_column - rival_column) / _REACH,
            row / _REACH,
            column / _REACH,
            (-match.lead if team else match.lead) / 3,
            match.clock / _DECISIONS,
        )
        return (np.array(seen, np.float32),)

    def act(self, decided: Sequence[Agent]) -> None:
        if decided:  # all of them or none
            for match, players in zip(self._matches, self._players, strict=True):
                self._play(match, players)

    def expert(self, agent: Agent) -> Action:
        match = self._matches[agent.slot // 2]
        return Action(discrete=(_towards(match.cells[agent.behavior.team], match.coin),))

    def _start_match(self, match: _Match) -> None:
        row, column = _BOARD[self.random.integers(len(_BOARD))]
        match.cells = [(row, column), (-row, -column)]
        match.lead = match.clock = 0
        match.is_scripted = self.academy.channels.parameter("scripted_opponent", 0.0) >= 0.5
        self._drop_coin(match)

    def _drop_coin(self, match: _Match) -> None:
        free = [cell for cell in _BOARD if cell not in match.cells]
        match.coin = free[self.random.integers(len(free))]

    def _play(self, match: _Match, players: Sequence[Agent]) -> None:
        moves = [player.action.discrete[0] for player in players]
        if match.is_scripted:
            moves[1] = self._mediocre_move(match)
        match.cells = list(map(_walk, match.cells, moves))
        match.clock += 1
        if match.coin in match.cells:
            match.lead += (match.cells[0] == match.coin) - (match.cells[1] == match.coin)
            self._drop_coin(match)
        if match.clock == _DECISIONS:
            result = (match.lead > 0) - (match.lead < 0)
            for player, reward in zip(players, (result, -result), strict=True):
                player.reward += reward
                self.academy.end_episode(player)
            self._start_match(match)

    def _mediocre_move(self, match: _Match) -> int:
        if self.random.random() < _BLUNDER_RATE:
            return int(self.random.integers(len(MOVES)))
        return _towards(match.cells[1], match.coin)


class _AsymmetricDuel(Duel):
    """The duel with a different behavior for each team."""

    behaviors = (_TEAM_0, replace(_TEAM_0, name="Rival", team=1))


def _walk(cell: Cell, move: int) -> Cell:
    row, column = moved(cell, move)
    return (row, column) if abs(row) <= _REACH and abs(column) <= _REACH else cell


@cache
def _towards(cell: Cell, target: Cell) -> int:
    """The move that ends nearest the target, and of two such the one nearer the centre."""
    ends = [_walk(cell, move) for move in MOVES]
    costs = [(distance(end, target), distance(end, _CENTRE)) for end in ends]
    return costs.index(min(costs))
