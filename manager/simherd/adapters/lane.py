"""One simulator's share of a batch of agents."""

from __future__ import annotations

from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps

from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.roster import Roster
from simherd.cause import Cause
from simherd.errors import UsageError
from simherd.herd.events import Event
from simherd.specs import Array

USE_THE_MANAGER = (
    "A vector environment needs the same number of agents deciding together in every step. Use "
    "simherd.EnvManager, which takes agents as they come, or HerdParallelEnv."
)


class Lane:
    """Follows the simulator from one moment at which all its agents decide to the next."""

    def __init__(self, worker_id: int, behavior: str, spaces: AgentSpaces) -> None:
        self.turn: Event | None = None
        """The step at which the simulator waits for actions."""
        self.size = 0
        self.observations: list[Array] = []
        self.allowed: Array = np.zeros((0, 0), np.int8)
        self._label = f"behavior {behavior} in worker {worker_id}"
        self._spaces = spaces
        # By id and behavior key, as each team of a BaseEnv may number its agents from 0.
        self._roster: Roster[tuple[int, str]] = Roster()
        self._teams: set[str] = set()
        self._places: dict[str, list[int]] = {}
        self.clear_results()

    def clear_results(self) -> None:
        self.rewards = np.zeros(self.size)
        self.group_rewards = np.zeros(self.size)
        self.endings: dict[int, tuple[Any, bool]] = {}
        """By place: the last observation, and whether the episode was cut off."""
        self.cause: Cause | None = None

    def take_turn(self, actions: ActionTuple) -> dict[str, ActionTuple]:
        """From the order of places to that of the simulator's decisions."""
        return {
            key: ActionTuple(actions.continuous[places], actions.discrete[places])
            for key, places in self._places.items()
        }

    def lose_simulator(self, cause: Cause) -> None:
        self.turn, self.cause = None, self.cause or cause
        for place in set(range(self.size)) - self.endings.keys():
            self.endings[place] = (self._spaces.observation(self.observations, place), True)

    def observe(self, event: Event, keys: list[str]) -> None:
        """`keys` are the behavior's teams in this step. Sets `turn` if its agents decide."""
        if event.first:
            self._roster = Roster()
        for key in keys:
            terminals = event.steps[key][1]
            for row, agent_id in enumerate(terminals.agent_id.tolist()):
                place = self._roster.vacate((agent_id, key))
                if place is not None and place not in self.endings:
                    last = self._spaces.observation(terminals.obs, row)
                    self.endings[place] = (last, bool(terminals.interrupted[row]))
                    self.rewards[place] = terminals.reward[row]
                    self.group_rewards[place] = terminals.group_reward[row]
        if deciding := {key: event.steps[key][0] for key in keys if len(event.steps[key][0])}:
            self._seat(deciding)
            self.turn = event

    def _seat(self, deciding: dict[str, DecisionSteps]) -> None:
        ids = [(each, key) for key, steps in deciding.items() for each in steps.agent_id.tolist()]
        self._teams.update(deciding)
        if len(self._teams) > 1:
            self._follow_team_changes(ids)
        places = self._roster.seat(ids)
        if not self.size:
            self._allocate(len(ids), next(iter(deciding.values())))
        if len(ids) != self.size or self._roster.size != self.size:
            others = "other " if len(ids) == self.size else ""
            raise UsageError(
                f"This scene does not fit a fixed batch: {len(ids)} {others}agents of "
                f"{self._label} asked for a decision, where {self.size} did at first. "
                f"{USE_THE_MANAGER}"
            )
        self._places = {}
        for key, steps in deciding.items():
            own, places = places[: len(steps)], places[len(steps) :]
            self._places[key] = own
            for stored, values in zip(self.observations, steps.obs, strict=True):
                stored[own] = values
            self.allowed[own] = self._spaces.allowed(steps)
            # A reward before an episode's first action belongs to no step.
            goes_on = np.array([place not in self.endings for place in own])
            self.rewards[own] += steps.reward * goes_on
            self.group_rewards[own] += steps.group_reward * goes_on

    def _follow_team_changes(self, ids: list[tuple[int, str]]) -> None:
        """A Unity agent that changes its team keeps its id, and so keeps its place."""
        if newcomers := [each for each in ids if each not in self._roster]:
            present = set(ids)
            for agent_id, key in newcomers:
                for team in sorted(self._teams):
                    if (agent_id, team) not in present:
                        self._roster.rename((agent_id, team), (agent_id, key))

    def _allocate(self, size: int, sample: DecisionSteps) -> None:
        self.size = size
        self.observations = [np.zeros((size, *v.shape[1:]), v.dtype) for v in sample.obs]
        self.allowed = np.zeros((size, self._spaces.allowed(sample).shape[1]), np.int8)
        self.clear_results()
