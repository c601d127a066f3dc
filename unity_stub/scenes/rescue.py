"""Needs credit after death: one member of a group gives itself up for the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unity_stub.academy import Academy
from unity_stub.agent import Action, Agent, Behavior, Episode
from unity_stub.scenes.base import Scene
from unity_stub.sensors import Reading, Vector

_SIZE = 3
_DECISIONS = 5
_CHANCES = 2  # only the first decisions can be fatal, so the reward always comes well after
_WAIT, _GIVE_UP = range(2)
_LIVING_REWARD = 0.01
_REWARD_BY_LOSSES = {1: 1.0, 2: 0.5}
_RESCUE = Behavior("Rescue", sensors=(Vector("VectorSensor_size3", 3),), branches=(2,))


@dataclass
class _Party:
    group: int
    slots: range
    members: dict[int, Agent] = field(default_factory=dict)  # the living, by slot
    is_short: bool = True  # the last slot is still to join
    lever: int = 0  # a slot
    clock: int = 0
    is_open: bool = False
    losses: int = 0


class Rescue(Scene):
    """Groups of 3 have 5 decisions; the third member joins at the second, under a new id.

    At the first two decisions an agent may give itself up, which disables it. That opens the gate
    if it is the one at the lever. After the fifth, an open gate gives the survivors a group reward
    of 1 if one was lost and 0.5 if two. Each decision survived gives an agent 0.01 of its own.
    Observed: the clock, whether the gate is open, and whether this agent is at the lever.
    """

    behaviors = (_RESCUE,)
    agents_per_area = 12 * _SIZE
    agents_per_game = _SIZE
    reports_own_episodes = True

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._parties = [
            _Party(academy.new_group(), range(first, first + _SIZE))
            for first in range(0, self.slots, _SIZE)
        ]

    def start(self) -> None:
        self.reset()

    def reset(self) -> None:
        for party in self._parties:
            self._set_out(party)

    def begin_episode(self, agent: Agent) -> None:
        pass  # the state is the party's

    def observe(self, agent: Agent) -> Sequence[Reading]:
        party = self._parties[agent.slot // _SIZE]
        seen = party.clock / _DECISIONS, party.is_open, agent.slot == party.lever
        return (np.array(seen, np.float32),)

    def act(self, decided: Sequence[Agent]) -> None:
        if decided:  # all of them or none
            for party in self._parties:
                self._advance(party)

    def expert(self, agent: Agent) -> Action:
        at_lever = agent.slot == self._parties[agent.slot // _SIZE].lever
        return Action(discrete=(_GIVE_UP if at_lever else _WAIT,))

    def _set_out(self, party: _Party) -> None:
        party.lever = party.slots[self.random.integers(_SIZE)]
        party.clock, party.is_open, party.losses = 0, False, 0
        party.is_short = party.slots[-1] not in party.members  # a RESET disables nobody
        for slot in party.slots[:-1]:
            if slot not in party.members:
                self._join(party, slot)

    def _join(self, party: _Party, slot: int) -> None:
        party.members[slot] = self.academy.spawn(_RESCUE, slot)
        party.members[slot].group = party.group

    def _advance(self, party: _Party) -> None:
        lost = [
            slot
            for slot, agent in party.members.items()
            if party.clock < _CHANCES and agent.action.discrete[0] == _GIVE_UP
        ]
        # Before anyone leaves, so that terminal observations show what the step did.
        party.clock += 1
        party.is_open |= party.lever in lost
        party.losses += len(lost)
        for slot in lost:
            self.academy.remove(party.members.pop(slot))
        for agent in party.members.values():
            agent.reward += _LIVING_REWARD
        if party.is_short:
            party.is_short = False
            self._join(party, party.slots[-1])
        if party.clock == _DECISIONS or not party.members:
            self._finish(party)

    def _finish(self, party: _Party) -> None:
        reward = _REWARD_BY_LOSSES.get(party.losses, 0.0) if party.is_open else 0.0
        for agent in party.members.values():
            agent.group_reward += reward
            self.academy.end_episode(agent)
        if latecomer := party.members.pop(party.slots[-1], None):
            self.academy.remove(latecomer)  # sends nothing: its episode has just ended
        self.academy.on_episode(Episode(_RESCUE, reward, party.clock))
        self._set_out(party)
