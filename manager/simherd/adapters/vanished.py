"""Finds agents that stopped deciding with no terminal step, so that they do not pile up."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import TypeAlias

Agent: TypeAlias = tuple[str, int]
"""A behavior key, and an id there."""

# Both must be exceeded: a few agents may be slow to decide, and a crowd may take turns.
MOST_SILENT_AGENTS = 1000
MOST_SILENT_STEPS = 100
ADVICE = (
    "End an agent's episode before it is removed: in Unity, call EndEpisode or disable it; in a "
    "BaseEnv, give it a terminal step."
)


class OpenEpisodes:
    """The agents that are in an episode, with the step of the simulator at which each decided."""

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
        """Returns those that now count as gone, and forgets them."""
        self._step += 1
        gone = []
        while len(self._decided_at) > MOST_SILENT_AGENTS:
            agent, step = next(iter(self._decided_at.items()))
            if self._step - step <= MOST_SILENT_STEPS:
                break
            del self._decided_at[agent]
            gone.append(agent)
        return gone
