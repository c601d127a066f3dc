"""Needs credit after death: one member of a group gives itself up for the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent, Behavior, Episode
from unity_stub.sensors import Reading, Vector

_SIZE = 3
_DECISIONS = 5
_FATAL_DECISIONS = 2  # only the first decisions can be fatal, so the reward always comes well after
_WAIT, _GIVE_UP = range(2)
_LIVING_REWARD = 0.01
_REWARD_BY_LOSSES = {1: 1.0, 2: 0.5}
_RESCUE = Behavior("Rescue", sensors=(Vector("VectorSensor_size3", 3),), branches=(2,))


@dataclass
class _Group:
    """The state of one group's episode."""

    id: int
    slots: range
    members: dict[int, Agent] = field(default_factory=dict)  # the living, by slot
    awaits_latecomer: bool = True  # the last slot is still to join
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
        self._groups = [
            _Group(academy.new_group(), range(first, first + _SIZE))
            for first in range(0, self.slots, _SIZE)
        ]

    def start(self) -> None:
        self.reset()

    def reset(self) -> None:
        for group in self._groups:
            self._start_episode(group)

    def begin_episode(self, agent: Agent) -> None:
        pass  # the group holds the state

    def observe(self, agent: Agent) -> Sequence[Reading]:
        group = self._groups[agent.slot // _SIZE]
        seen = group.clock / _DECISIONS, group.is_open, agent.slot == group.lever
        return (np.array(seen, np.float32),)

    def act(self, decided: Sequence[Agent]) -> None:
        if decided:  # all of them or none
            for group in self._groups:
                self._advance(group)

    def expert(self, agent: Agent) -> Action:
        at_lever = agent.slot == self._groups[agent.slot // _SIZE].lever
        return Action(discrete=(_GIVE_UP if at_lever else _WAIT,))

    def _start_episode(self, group: _Group) -> None:
        group.lever = group.slots[self.random.integers(_SIZE)]
        group.clock, group.is_open, group.losses = 0, False, 0
        group.awaits_latecomer = group.slots[-1] not in group.members  # a RESET disables nobody
        for slot in group.slots[:-1]:
            if slot not in group.members:
                self._join(group, slot)

    def _join(self, group: _Group, slot: int) -> None:
        group.members[slot] = self.academy.spawn(_RESCUE, slot)
        group.members[slot].group = group.id

    def _advance(self, group: _Group) -> None:
        lost = [
            slot
            for slot, agent in group.members.items()
            if group.clock < _FATAL_DECISIONS and agent.action.discrete[0] == _GIVE_UP
        ]
        # Before anyone leaves, so that terminal observations show what the step did.
        group.clock += 1
        group.is_open |= group.lever in lost
        group.losses += len(lost)
        for slot in lost:
            self.academy.remove(group.members.pop(slot))
        for agent in group.members.values():
            agent.reward += _LIVING_REWARD
        if group.awaits_latecomer:
            group.awaits_latecomer = False
            self._join(group, group.slots[-1])
        if group.clock == _DECISIONS or not group.members:
            self._finish(group)

    def _finish(self, group: _Group) -> None:
        reward = _REWARD_BY_LOSSES.get(group.losses, 0.0) if group.is_open else 0.0
        for agent in group.members.values():
            agent.group_reward += reward
            self.academy.end_episode(agent)
        if latecomer := group.members.pop(group.slots[-1], None):
            self.academy.remove(latecomer)  # sends nothing: its episode has just ended
        self.academy.on_episode(Episode(_RESCUE, reward, group.clock))
        self._start_episode(group)
