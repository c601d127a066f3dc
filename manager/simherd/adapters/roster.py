"""Stable places for agents, whose ids change whenever they respawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

_Id = TypeVar("_Id", int, tuple[int, str])


class Roster(Generic[_Id]):
    """Numbers agents from 0. It knows one by its id, or by its id and behavior key."""

    def __init__(self) -> None:
        self.size = 0
        self._place_of: dict[_Id, int] = {}
        self._vacated_by: dict[_Id, int] = {}

    def __contains__(self, agent_id: _Id) -> bool:
        return agent_id in self._place_of or agent_id in self._vacated_by

    def vacate(self, agent_id: _Id) -> int | None:
        """After a terminal step. None for an agent that has no open episode."""
        place = self._place_of.pop(agent_id, None)
        if place is not None:
            self._vacated_by[agent_id] = place
        return place

    def rename(self, old: _Id, new: _Id) -> None:
        """If it knows `old` and not `new`, then `new` gets that place."""
        for places in (self._place_of, self._vacated_by):
            if old in places and new not in self:
                places[new] = places.pop(old)

    def seat(self, agent_ids: Sequence[_Id]) -> list[int]:
        """An agent keeps its place. A new one takes a vacated place, or else adds one."""
        place_of, vacated = self._place_of, self._vacated_by
        for agent_id in vacated.keys() & agent_ids:
            place_of[agent_id] = vacated.pop(agent_id)
        for agent_id in sorted(each for each in set(agent_ids) if each not in place_of):
            if vacated:
                place_of[agent_id] = vacated.pop(next(iter(vacated)))
            else:
                place_of[agent_id], self.size = self.size, self.size + 1
        return [place_of[agent_id] for agent_id in agent_ids]
