"""Stable places for agents, whose ids change whenever they respawn."""

from __future__ import annotations

from collections.abc import Sequence


class Roster:
    def __init__(self) -> None:
        self.size = 0
        self._place_of: dict[int, int] = {}
        self._vacated_by: dict[int, int] = {}

    def vacate(self, agent_id: int) -> int | None:
        """After a terminal step. None for an agent that has no open episode."""
        place = self._place_of.pop(agent_id, None)
        if place is not None:
            self._vacated_by[agent_id] = place
        return place

    def seat(self, agent_ids: Sequence[int]) -> list[int]:
        """An agent keeps its place. A new one takes a vacated place, or else adds one."""
        place_of, vacated = self._place_of, self._vacated_by
        for agent_id in vacated.keys() & agent_ids:
            place_of[agent_id] = vacated.pop(agent_id)
        for agent_id in sorted(set(agent_ids) - place_of.keys()):
            if vacated:
                place_of[agent_id] = vacated.pop(next(iter(vacated)))
            else:
                place_of[agent_id], self.size = self.size, self.size + 1
        return [place_of[agent_id] for agent_id in agent_ids]
