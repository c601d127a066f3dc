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
from simherd.adapters.roster import Roster
from simherd.adapters.supervision import CAUSE_KEY, Supervision
from simherd.adapters.vanished import ADVICE, OpenEpisodes
from simherd.errors import ActionError, UsageError
from simherd.herd.events import Event, EventKind
from simherd.herd.slot import WorkerInfo
from simherd.hosts.python.env_kinds import is_built_env
from simherd.specs import Array, split_behavior_key

__all__ = ["HerdParallelEnv"]


@dataclass
class _News:
    """What has happened to one live agent since the caller last heard."""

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
        self._supervision = Supervision([source], options, as_agents=True)
        self._spaces: dict[str, AgentSpaces] = {}
        self._spaces_by_key: dict[str, AgentSpaces] = {}
        self._latest: dict[str, list[Array]] = {}
        """Each agent's last observation, as one row of each sensor."""
        self._news: dict[str, _News] = {}
        self._is_untouched = True
        try:
            self._begin_episode()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._supervision.herd.workers

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent].observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[agent].action_space

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        if self._supervision.restart_episodes(seed, options, self._is_untouched):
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
        self._news = {agent: _News() for agent in self.agents}
        if self.agents:
            self._advance()
        return self._report()

    def render(self) -> None:
        """A Unity player draws its own window."""

    def close(self) -> None:
        self._supervision.close()

    def _begin_episode(self) -> None:
        self._news = {}
        while not any(news.info["deciding"] for news in self._news.values()):
            self._news, self.agents = {}, []
            self._out: set[str] = set()
            self._rosters: defaultdict[str, Roster[int]] = defaultdict(Roster)
            self._open = OpenEpisodes()
            self._advance()

    def _advance(self) -> None:
        """Until there is news of a live agent."""
        self._turn: Event | None = None
        self._deciding: dict[str, list[str]] = {}
        deadline = None
        while True:
            has_news = False
            for event in self._supervision.herd.poll():
                if event.kind is EventKind.STEP:
                    has_news = self._observe(event)
                    continue
                cause = self._supervision.absorb_exit(event)
                self._turn, has_news = None, True
                for news in self._news.values():
                    news.truncated = not news.terminated
                    news.info = {"deciding": False, CAUSE_KEY: cause}
            if has_news:
                return
            deadline = deadline or time.monotonic() + self._supervision.herd.timeout
            if self._news and time.monotonic() > deadline:
                for agent in self._news:
                    self._give_up_on(agent)
                return
            self._answer({})

    def _observe(self, event: Event) -> bool:
        self._turn, self._deciding = event, {}
        has_news = False
        for key, (decisions, terminals) in event.steps.items():
            if key not in self._spaces_by_key:
                self._spaces_by_key[key] = AgentSpaces(key, event.specs[key], decisions.obs)
            has_news |= self._observe_endings(key, terminals)
            has_news |= self._observe_decisions(key, decisions)
            self._open.note(key, terminals.agent_id.tolist(), decisions.agent_id.tolist())
        for key, agent_id in self._open.end_step():
            place = self._rosters[key].vacate(agent_id)
            if place is not None and (agent := _agent_name(key, place)) not in self._out:
                self._give_up_on(agent)
                has_news = True
        return has_news

    def _give_up_on(self, agent: str) -> None:
        self._supervision.warn_once(
            "Agents have stopped deciding with no terminal step, so their episodes are "
            f"truncated. {ADVICE}"
        )
        self._out.add(agent)
        self._news[agent].truncated = True

    def _observe_endings(self, key: str, terminals: TerminalSteps) -> bool:
        has_news = False
        for row, agent_id in enumerate(terminals.agent_id.tolist()):
            place = self._rosters[key].vacate(agent_id)
            if place is not None and (agent := _agent_name(key, place)) not in self._out:
                self._out.add(agent)
                news = self._note(agent, terminals, row)
                news.truncated = bool(terminals.interrupted[row])
                news.terminated, has_news = not news.truncated, True
        return has_news

    def _observe_decisions(self, key: str, decisions: DecisionSteps) -> bool:
        spaces = self._spaces_by_key[key]
        places = self._rosters[key].seat(decisions.agent_id.tolist())
        names = self._deciding[key] = [_agent_name(key, place) for place in places]
        allowed = spaces.allowed(decisions)
        live = [(row, agent) for row, agent in enumerate(names) if agent not in self._out]
        for row, agent in sorted(live, key=lambda pair: places[pair[0]]):
            if agent not in self._spaces:
                self._spaces[agent] = spaces
                self.possible_agents.append(agent)
            news = self._note(agent, decisions, row)
            news.info["deciding"] = True
            if spaces.has_choices:
                news.info["action_mask"] = spaces.sampling_mask(allowed[row])
        return bool(live)

    def _note(self, agent: str, steps: DecisionSteps | TerminalSteps, row: int) -> _News:
        self._latest[agent] = [values[row : row + 1].copy() for values in steps.obs]
        if agent not in self._news:  # A reward before its first action belongs to no step.
            return self._news.setdefault(agent, _News())
        news = self._news[agent]
        news.reward += float(steps.reward[row])
        if steps.group_id[row]:
            news.info["group_reward"] = float(steps.group_reward[row])
        return news

    def _answer(self, actions: Mapping[str, Any]) -> None:
        if self._turn is None:
            return
        answers: dict[str, ActionTuple] = {}
        for key, names in self._deciding.items():
            spaces = self._spaces_by_key[key]
            answer = answers[key] = spaces.neutral(spaces.allowed(self._turn.steps[key][0]))
            rows = [row for row, agent in enumerate(names) if agent not in self._out]
            if missing := [names[row] for row in rows if names[row] not in actions]:
                raise ActionError(f"These agents are deciding, but have no action: {missing}.")
            chosen = spaces.actions([actions[names[row]] for row in rows])
            answer.continuous[rows], answer.discrete[rows] = chosen.continuous, chosen.discrete
        self._supervision.herd.act(self._turn, answers)

    def _report(self) -> tuple[Any, Any, Any, Any, Any]:
        news = self._news
        self.agents = [a for a, each in news.items() if not (each.terminated or each.truncated)]
        return (
            {agent: self._spaces[agent].observation(self._latest[agent], 0) for agent in news},
            {agent: each.reward for agent, each in news.items()},
            {agent: each.terminated for agent, each in news.items()},
            {agent: each.truncated for agent, each in news.items()},
            {agent: each.info for agent, each in news.items()},
        )


def _agent_name(key: str, place: int) -> str:
    name, team = split_behavior_key(key)
    return f"{name}_team{team}_{place}" if team else f"{name}_{place}"
