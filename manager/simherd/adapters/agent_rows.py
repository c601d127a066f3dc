"""One simulator's share of a vector environment, in which each agent has a row."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.agent_tracking import MOST_SILENT_AGENTS, MOST_SILENT_STEPS, VANISHED_ADVICE
from simherd.cause import Cause
from simherd.herd.events import Event
from simherd.specs import Array

_Agent: TypeAlias = tuple[int, str]
"""An id and a behavior key, as each team of a BaseEnv may number its agents from 0."""
_NO_ROW = -1


@dataclass(slots=True)
class _Episode:
    """One agent's running episode."""

    row: int
    decided_at: int
    began_at: float = field(default_factory=time.monotonic)
    length: int = 0
    reward: float = 0.0
    group_reward: float = 0.0


class Ending(NamedTuple):
    """How an episode ended, with its totals. Its length counts the agent's own decisions."""

    observation: Any
    interrupted: bool
    reward: float
    group_reward: float
    length: int
    seconds: float


class AgentRows:
    """Gives each agent a row for its episode, and gathers what the row's next step returns.

    A row whose agent is not deciding keeps its observation, or has zeros if it has no agent.
    """

    def __init__(
        self, spaces: AgentSpaces, sample: DecisionSteps, size: int, warn: Callable[[str], None]
    ) -> None:
        """With a `size` of 0, it adds a row for each new agent until `grows` is cleared."""
        self.grows = not size
        self.open_step: Event | None = None
        """The step at which the simulator waits for actions."""
        self.observations = [np.zeros((size, *v.shape[1:]), v.dtype) for v in sample.obs]
        self.allowed = np.zeros((size, len(spaces.only_first_allowed)), np.int8)
        self.deciding = np.zeros(size, np.bool_)
        self.rewards, self._carried = np.zeros((2, size, 2))
        """The agent's own and its group's. Those that are carried belong to the next step."""
        self.endings: dict[int, Ending] = {}
        self.late_endings: dict[int, tuple[Ending, Array]] = {}
        """Those that came in a reset step and are still to be told, each with its rewards."""
        self.cause: Cause | None = None
        self.unheard: set[_Agent] = set()
        """The agents that have not decided since the last new one appeared."""
        self._spaces = spaces
        self._warn = warn
        self._steps = 0
        self._teams: set[str] = set()
        self._answered_from: dict[str, tuple[Array, Array]] = {}
        """For each team, the row of each decision, and its action mask."""
        self._forget_agents()

    @property
    def size(self) -> int:
        return len(self.deciding)

    def begin_step(self) -> None:
        self.rewards, self._carried = self._carried, np.zeros_like(self._carried)
        self.endings, self.cause = {}, None

    def begin_reset(self) -> None:
        self.open_step, self.late_endings = None, {}
        self._carried[:] = 0
        self._forget_agents()
        self.begin_step()

    def carry_over(self, rows: Collection[int]) -> None:
        """Moves these rows' rewards to their next step."""
        for row in rows:
            self._carried[row] += self.rewards[row]
            self.rewards[row] = 0

    def answer(self, actions: ActionTuple) -> dict[str, ActionTuple]:
        """Reorders actions from the rows to the simulator's decisions, and closes the step."""
        answers = {}
        for key, (rows, allowed) in self._answered_from.items():
            own = answers[key] = ActionTuple(actions.continuous[rows], actions.discrete[rows])
            if (rowless := rows == _NO_ROW).any():
                neutral = self._spaces.neutral(allowed[rowless])
                own.continuous[rowless], own.discrete[rowless] = (
                    neutral.continuous,
                    neutral.discrete,
                )
        self.open_step = None
        self.deciding[:] = False
        return answers

    def lose_simulator(self, cause: Cause) -> None:
        self.open_step, self.cause = None, self.cause or cause
        for episode in self._episodes.values():
            if episode.row != _NO_ROW and episode.row not in self.endings:
                self._end(episode, self._spaces.observation(self.observations, episode.row), True)
        self._carried[:] = 0
        self._forget_agents()

    def observe(self, event: Event, keys: list[str]) -> None:
        """Records a step of the teams in `keys`. Sets `open_step` if any row is to decide."""
        if event.first:
            self._forget_agents()
        self._steps += 1
        self._answered_from = {}
        self._teams.update(keys)
        if len(self._teams) > 1:
            self._follow_team_changes(event, keys)
        for key in keys:
            decisions, terminals = event.steps[key]
            for index in event.superseded.get(key, ()):
                self._add_reward(key, decisions, index)
            self._record_endings(key, terminals)
        self._find_rows(event, keys)
        for key in keys:
            if len(decisions := event.steps[key][0]):
                self._record_decisions(key, decisions, event.superseded.get(key, ()))
        if self.deciding.any():
            self.open_step = event

    def _forget_agents(self) -> None:
        self._episodes: dict[_Agent, _Episode] = {}
        self._vacant: dict[int, _Agent | None] = dict.fromkeys(range(self.size))
        """The rows with no agent, longest vacant first, each with the agent that it last had."""
        self.deciding[:] = False
        for values in self.observations:
            values[:] = 0

    def _add_reward(self, key: str, steps: DecisionSteps | TerminalSteps, index: int) -> None:
        if episode := self._episodes.get((int(steps.agent_id[index]), key)):
            episode.reward += float(steps.reward[index])
            episode.group_reward += float(steps.group_reward[index])
            if episode.row != _NO_ROW:
                self.rewards[episode.row] += steps.reward[index], steps.group_reward[index]

    def _record_endings(self, key: str, terminals: TerminalSteps) -> None:
        for index, agent_id in enumerate(terminals.agent_id.tolist()):
            self._add_reward(key, terminals, index)
            episode = self._episodes.pop((agent_id, key), None)
            self.unheard.discard((agent_id, key))
            if episode and episode.row != _NO_ROW:
                last = self._spaces.observation(terminals.obs, index)
                self._end(episode, last, bool(terminals.interrupted[index]))
                self._vacant[episode.row] = (agent_id, key)

    def _end(self, episode: _Episode, observation: Any, interrupted: bool) -> None:
        self.endings[episode.row] = Ending(
            observation=observation,
            interrupted=interrupted,
            reward=episode.reward,
            group_reward=episode.group_reward,
            length=episode.length,
            seconds=time.monotonic() - episode.began_at,
        )
        for values in self.observations:
            values[episode.row] = 0

    def _find_rows(self, event: Event, keys: list[str]) -> None:
        """Starts the episodes of the agents that decide for the first time."""
        rowless = sorted(
            (agent_id, key)
            for key in keys
            for index, agent_id in enumerate(event.steps[key][0].agent_id.tolist())
            if (episode := self._episodes.get((agent_id, key))) is None or episode.row == _NO_ROW
            if index not in event.superseded.get(key, ())
        )
        if not rowless:
            return
        last_rows = {agent: row for row, agent in self._vacant.items()}
        by_id = {
            agent[0]: row for agent, row in last_rows.items() if agent and agent not in rowless
        }
        last_rows |= {
            agent: by_id.pop(agent[0])
            for agent in rowless
            if agent not in last_rows and agent[0] in by_id
        }
        if self.grows and (lacking := len(rowless) - len(self._vacant)) > 0:
            self._grow(lacking)
            self.unheard = {*self._episodes, *rowless}
        elif len(rowless) > len(self._vacant):
            self._evict_vanished(len(rowless) - len(self._vacant))
        for agent in sorted(rowless, key=lambda each: each not in last_rows):
            episode = self._episodes.setdefault(agent, _Episode(_NO_ROW, self._steps))
            episode.row = last_rows.get(agent, next(iter(self._vacant), _NO_ROW))
            episode.decided_at = self._steps
            if episode.row == _NO_ROW:
                self._warn(
                    f"The scene has more agents at once than its {self.size} rows. Until a row is "
                    "free, the others take neutral actions. Give the most that it has: agents=N."
                )
            else:
                del self._vacant[episode.row]

    def _grow(self, rows: int) -> None:
        def longer(values: Array) -> Array:
            return np.concatenate([values, np.zeros((rows, *values.shape[1:]), values.dtype)])

        self._vacant |= dict.fromkeys(range(self.size, self.size + rows))
        self.observations = [*map(longer, self.observations)]
        self.allowed, self.deciding = longer(self.allowed), longer(self.deciding)
        self.rewards, self._carried = longer(self.rewards), longer(self._carried)

    def _evict_vanished(self, wanted: int) -> None:
        """Frees the rows of agents that have long been silent, now that others need them."""
        has_piled_up = len(self._episodes) > self.size + MOST_SILENT_AGENTS
        for agent, episode in list(self._episodes.items()):
            is_silent = self._steps - episode.decided_at > MOST_SILENT_STEPS
            if is_silent and episode.row == _NO_ROW and has_piled_up:
                del self._episodes[agent]
            elif is_silent and episode.row != _NO_ROW and wanted > 0:
                self._warn(
                    "Agents have stopped deciding with no terminal step, so their episodes are "
                    f"truncated. {VANISHED_ADVICE}"
                )
                self._end(episode, self._spaces.observation(self.observations, episode.row), True)
                self._vacant[episode.row], wanted = None, wanted - 1
                del self._episodes[agent]

    def _record_decisions(
        self, key: str, decisions: DecisionSteps, superseded: Collection[int]
    ) -> None:
        rows = np.full(len(decisions), _NO_ROW)
        rewards = np.stack([decisions.reward, decisions.group_reward], 1)
        pairs = zip(decisions.agent_id.tolist(), rewards.tolist(), strict=True)
        for index, (agent_id, (reward, group_reward)) in enumerate(pairs):
            if index in superseded:
                continue
            episode = self._episodes[agent_id, key]
            if episode.length:
                episode.reward += reward
                episode.group_reward += group_reward
            # A reward before an episode's first action belongs to no step. And what an agent has
            # earned while it had no row goes with its first step in one.
            if episode.decided_at == self._steps:
                rewards[index] = 0
                if episode.row != _NO_ROW:
                    self._carried[episode.row] += episode.reward, episode.group_reward
            else:
                self.unheard.discard((agent_id, key))
            rows[index], episode.decided_at = episode.row, self._steps
            episode.length += 1
        allowed, has_row = self._spaces.allowed(decisions), rows != _NO_ROW
        self._answered_from[key], own = (rows, allowed), rows[has_row]
        for stored, values in zip(self.observations, decisions.obs, strict=True):
            stored[own] = values[has_row]
        self.allowed[own], self.deciding[own] = allowed[has_row], True
        self.rewards[own] += rewards[has_row]

    def _follow_team_changes(self, event: Event, keys: list[str]) -> None:
        """Keeps the row of a Unity agent that has changed its team, but not its id."""
        present = {
            (agent_id, key)
            for key in keys
            for half in event.steps[key]
            for agent_id in half.agent_id.tolist()
        }
        for agent_id, key in present - self._episodes.keys():
            # In a BaseEnv, a team that waits for its turn may have an agent of the same id.
            for team in sorted(
                self._teams if self._spaces.package else {key for _, key in present}
            ):
                if (agent_id, team) not in present:
                    self._rename((agent_id, team), (agent_id, key))

    def _rename(self, old: _Agent, new: _Agent) -> None:
        if old in self._episodes and new not in self._episodes:
            self._episodes[new] = self._episodes.pop(old)
        if old in self.unheard:
            self.unheard = self.unheard - {old} | {new}
