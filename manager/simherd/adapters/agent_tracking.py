"""Follows agents from step to step: gives each a stable position, and finds those that vanish."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeAlias, TypeVar

_Id = TypeVar("_Id", int, tuple[int, str])

Agent: TypeAlias = tuple[str, int]
"""A behavior key, and an id there."""

# Both must be exceeded: a few agents may be slow to decide, and a crowd may take turns.
MOST_SILENT_AGENTS = 1000
MOST_SILENT_STEPS = 100
VANISHED_ADVICE = (
    "End an agent's episode before it is removed: in Unity, call EndEpisode or disable it; in a "
    "BaseEnv, give it a terminal step."
)


class AgentPositions(Generic[_Id]):
    """Gives each agent a position from 0 that outlasts a respawn, which changes its id.

    An agent is known by its id, or by its id and behavior key.
    """

    def __init__(self) -> None:
        self.size = 0
        self._position_of: dict[_Id, int] = {}
        self._released_by: dict[_Id, int] = {}

    def __contains__(self, agent_id: _Id) -> bool:
        return agent_id in self._position_of or agent_id in self._released_by

    def release(self, agent_id: _Id) -> int | None:
        """Frees an agent's position after a terminal step. Returns None if it had no episode."""
        position = self._position_of.pop(agent_id, None)
        if position is not None:
            self._released_by[agent_id] = position
        return position

    def rename(self, old: _Id, new: _Id) -> None:
        """Gives `new` the position of `old`, if `old` is known and `new` is not."""
        for positions in (self._position_of, self._released_by):
            if old in positions and new not in self:
                positions[new] = positions.pop(old)

    def assign(self, agent_ids: Sequence[_Id]) -> list[int]:
        """Returns each agent's position. A new agent takes a released one, or else adds one."""
        position_of, released = self._position_of, self._released_by
        for agent_id in released.keys() & agent_ids:
            position_of[agent_id] = released.pop(agent_id)
        for agent_id in sorted(each for each in set(agent_ids) if each not in position_of):
            if released:
                position_of[agent_id] = released.pop(next(iter(released)))
            else:
                position_of[agent_id], self.size = self.size, self.size + 1
        return [position_of[agent_id] for agent_id in agent_ids]


class SilenceWatch:
    """Finds agents that stopped deciding with no terminal step, so that they do not pile up."""

    def __init__(self) -> None:
        self._decided_at: OrderedDict[Agent, int] = OrderedDict()
        self._step = 0

    def note(self, key: str, ended: Iterable[int], deciding: Iterable[int]) -> None:
        for agent_id in ended:
            self._decided_at.pop((key, agent_id), None)
        for agent_id in deciding:
            self._decided_at[key, agent_id] = self._step
            self._decided_at.move_to_end((key, agent_id))

    def end_step(self) -> list[Agent]:
        """Returns the agents that now count as vanished, and forgets them."""
        self._step += 1
        gone = []
        while len(self._decided_at) > MOST_SILENT_AGENTS:
            agent, step = next(iter(self._decided_at.items()))
            if self._step - step <= MOST_SILENT_STEPS:
                break
            del self._decided_at[agent]
            gone.append(agent)
        return gone
