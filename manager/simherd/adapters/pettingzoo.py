"""One simulator as a PettingZoo `ParallelEnv`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps
from pettingzoo import ParallelEnv

from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.agent_tracking import VANISHED_ADVICE, AgentPositions, SilenceWatch
from simherd.adapters.supervision import CAUSE_KEY, STATS_KEY, Supervisor
from simherd.errors import ActionError, UsageError
from simherd.herd.events import Event, EventKind
from simherd.herd.slot import WorkerInfo
from simherd.python_envs.sources import is_built_env
from simherd.specs import Array, split_behavior_key

__all__ = ["HerdParallelEnv"]


@dataclass
class _AgentUpdate:
    """Collects what has happened to one live agent since the last `step` returned."""

    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = field(default_factory=lambda: {"deciding": False})


class HerdParallelEnv(ParallelEnv[str, Any, Any]):  # type: ignore[misc]
    """Agents are named `<behavior>_<n>`, or `<behavior>_team<t>_<n>` outside team 0.

    An agent whose episode has ended stays out until `reset`; in the simulator it goes on with
    neutral actions. A step lasts until a live agent decides or ends. The others then repeat their
    observation with `info["deciding"]` False, and their next action is not used.

    Args:
        source: A Unity source, or a function that returns a `BaseEnv` or a `gymnasium.Env`.
        **options: As for `EnvManager`.
    """

    def __init__(self, source: Any, **options: Any) -> None:
        if isinstance(source, Iterable) and not (callable(source) or is_built_env(source)):
            raise UsageError(
                f"HerdParallelEnv takes one source, not a {type(source).__name__}: "
                'HerdParallelEnv(UnityPlayer("Build/Game")), or HerdParallelEnv(make_env). For '
                "several simulators, make one for each, or use HerdVectorEnv or EnvManager."
            )
        self.metadata = {"name": "simherd", "render_modes": []}
        self.render_mode = None
        self.agents: list[str] = []
        self.possible_agents: list[str] = []
        """Grows if agents appear later than the first step."""
        self._supervisor = Supervisor([source], options, as_agents=True, keeps_stats=True)
        self._spaces: dict[str, AgentSpaces] = {}
        self._spaces_by_key: dict[str, AgentSpaces] = {}
        self._latest: dict[str, list[Array]] = {}
        """Each agent's last observation, as one row of each sensor."""
        self._updates: dict[str, _AgentUpdate] = {}
        self._is_untouched = True
        try:
            self._begin_episode()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._supervisor.herd.workers

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent].observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent].action_space

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        if self._supervisor.restart_episodes(seed, options, self._is_untouched):
            self._begin_episode()
        self._is_untouched = False
        observations, *_, infos = self._report()
        return observations, infos

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if unknown := actions.keys() - self._spaces.keys():
            raise ActionError(f"There is no agent {min(unknown)!r}; there are {self.agents}.")
        self._is_untouched = False
        if self.agents:
            self._answer(actions)
        self._updates = {agent: _AgentUpdate() for agent in self.agents}
        if self.agents:
            self._advance()
        stats = self._supervisor.take_stats(self.workers[0].worker_id)
        if stats and self._updates:
            next(iter(self._updates.values())).info[STATS_KEY] = stats
        return self._report()

    def render(self) -> None:
        """A Unity player draws its own window."""

    def close(self) -> None:
        self._supervisor.close()

    def _begin_episode(self) -> None:
        self._updates = {}
        while not any(update.info["deciding"] for update in self._updates.values()):
            self._updates, self.agents = {}, []
            self._done: set[str] = set()
            self._positions: defaultdict[str, AgentPositions[int]] = defaultdict(AgentPositions)
            self._open = SilenceWatch()
            self._advance()

    def _advance(self) -> None:
        """Steps the simulator until a live agent decides, ends or is lost."""
        self._open_step: Event | None = None
        self._deciding: dict[str, list[str]] = {}
        deadline = None
        while True:
            has_update = False
            for event in self._supervisor.herd.poll():
                if event.kind is EventKind.STEP:
                    has_update = self._observe(event)
                    continue
                cause = self._supervisor.handle_exit(event)
                self._open_step, has_update = None, True
                for update in self._updates.values():
                    update.truncated = not update.terminated
                    update.info = {"deciding": False, CAUSE_KEY: cause}
            if has_update:
                return
            deadline = deadline or time.monotonic() + self._supervisor.herd.timeout
            if self._updates and time.monotonic() > deadline:
                for agent in self._updates:
                    self._truncate_vanished(agent)
                return
            self._answer({})

    def _observe(self, event: Event) -> bool:
        self._open_step, self._deciding = event, {}
        has_update = False
        for key, (decisions, terminals) in event.steps.items():
            if key not in self._spaces_by_key:
                self._spaces_by_key[key] = AgentSpaces(key, event.specs[key], decisions.obs)
            has_update |= self._observe_endings(key, terminals)
            has_update |= self._observe_decisions(key, decisions)
            self._open.note(key, terminals.agent_id.tolist(), decisions.agent_id.tolist())
        for key, agent_id in self._open.end_step():
            position = self._positions[key].release(agent_id)
            if position is not None and (agent := _agent_name(key, position)) not in self._done:
                self._truncate_vanished(agent)
                has_update = True
        return has_update

    def _truncate_vanished(self, agent: str) -> None:
        self._supervisor.warn_once(
            "Agents have stopped deciding with no terminal step, so their episodes are "
            f"truncated. {VANISHED_ADVICE}"
        )
        self._done.add(agent)
        self._updates[agent].truncated = True

    def _observe_endings(self, key: str, terminals: TerminalSteps) -> bool:
        has_update = False
        for row, agent_id in enumerate(terminals.agent_id.tolist()):
            position = self._positions[key].release(agent_id)
            if position is not None and (agent := _agent_name(key, position)) not in self._done:
                self._done.add(agent)
                update = self._note(agent, terminals, row)
                update.truncated = bool(terminals.interrupted[row])
                update.terminated, has_update = not update.truncated, True
        return has_update

    def _observe_decisions(self, key: str, decisions: DecisionSteps) -> bool:
        spaces = self._spaces_by_key[key]
        positions = self._positions[key].assign(decisions.agent_id.tolist())
        names = self._deciding[key] = [_agent_name(key, position) for position in positions]
        allowed = spaces.allowed(decisions)
        live = [(row, agent) for row, agent in enumerate(names) if agent not in self._done]
        for row, agent in sorted(live, key=lambda pair: positions[pair[0]]):
            if agent not in self._spaces:
                self._spaces[agent] = spaces
                self.possible_agents.append(agent)
            update = self._note(agent, decisions, row)
            update.info["deciding"] = True
            if spaces.has_choices:
                update.info["action_mask"] = spaces.sampling_mask(allowed[row])
        return bool(live)

    def _note(self, agent: str, steps: DecisionSteps | TerminalSteps, row: int) -> _AgentUpdate:
        self._latest[agent] = [values[row : row + 1].copy() for values in steps.obs]
        if agent not in self._updates:  # A reward before its first action belongs to no step.
            return self._updates.setdefault(agent, _AgentUpdate())
        update = self._updates[agent]
        update.reward += float(steps.reward[row])
        if steps.group_id[row]:
            update.info["group_reward"] = float(steps.group_reward[row])
        return update

    def _answer(self, actions: Mapping[str, Any]) -> None:
        if self._open_step is None:
            return
        answers: dict[str, ActionTuple] = {}
        for key, names in self._deciding.items():
            spaces = self._spaces_by_key[key]
            answer = answers[key] = spaces.neutral(spaces.allowed(self._open_step.steps[key][0]))
            rows = [row for row, agent in enumerate(names) if agent not in self._done]
            if missing := [names[row] for row in rows if names[row] not in actions]:
                raise ActionError(f"These agents are deciding, but have no action: {missing}.")
            chosen = spaces.actions([actions[names[row]] for row in rows])
            answer.continuous[rows], answer.discrete[rows] = chosen.continuous, chosen.discrete
        self._supervisor.herd.act(self._open_step, answers)

    def _report(self) -> tuple[Any, Any, Any, Any, Any]:
        updates = self._updates
        self.agents = [a for a, each in updates.items() if not (each.terminated or each.truncated)]
        return (
            {agent: self._spaces[agent].observation(self._latest[agent], 0) for agent in updates},
            {agent: each.reward for agent, each in updates.items()},
            {agent: each.terminated for agent, each in updates.items()},
            {agent: each.truncated for agent, each in updates.items()},
            {agent: each.info for agent, each in updates.items()},
        )


def _agent_name(key: str, position: int) -> str:
    name, team = split_behavior_key(key)
    return f"{name}_team{team}_{position}" if team else f"{name}_{position}"
