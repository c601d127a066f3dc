"""Plays until every behavior that has a model has finished its episodes."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping

import numpy as np
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps

from simherd.errors import EnvExitedError, SettingsError
from simherd.evaluation.model import Model
from simherd.evaluation.tally import Agent, Tally
from simherd.herd.deadline import LOOK_S, Deadline
from simherd.herd.events import Event, Outcome
from simherd.herd.manager import EnvManager
from simherd.reporting.failures import FailureReports
from simherd.reporting.what_next import what_next
from simherd.specs import Array, split_behavior_key
from simherd.unity.entity_layout import describe_layout, scrambles_entities
from simherd.unity.images import FloatOrder, forced_order_warning

_NEWS_EVERY_S = 10.0
_VANISHED_AFTER_STEPS, _SWEEP_STEPS = 10_000, 500
_log = logging.getLogger(__name__)


class _Team:
    """The agents of one behavior and team: their model, memories and episodes."""

    def __init__(self, model: Model, episodes: int, package: str | None = None) -> None:
        self.tally = Tally(episodes)
        self._package = package
        self._model = model
        self._groups: dict[Agent, int] = {}
        self._memory: dict[Agent, Array] = {}
        self._last_decided: dict[Agent, int] = {}

    def step(self, event: Event, key: str, worker_step: int = 0) -> ActionTuple | None:
        decisions, terminals = event.steps[key]
        agents, rewards = _entries(event.worker_id, decisions)
        superseded = event.superseded.get(key, [])
        for row in superseded:
            self.tally.earn(agents[row], rewards[row], steps=0)
        if len(terminals):
            self._end_episodes(event.worker_id, terminals)
        if not agents:
            return None
        live = [row for row in range(len(agents)) if row not in superseded]
        self.tally.decide([agents[row] for row in live], [rewards[row] for row in live])
        blank = np.zeros(self._model.memory_size, np.float32)
        before = np.stack([self._memory.get(agent, blank) for agent in agents])
        actions, after = self._model.act(decisions, before, self._package)
        self._memory.update({agents[row]: after[row] for row in live})
        self._last_decided.update({agents[row]: worker_step for row in live})
        groups = decisions.group_id.tolist()
        self._groups.update({agents[row]: groups[row] for row in live if groups[row]})
        return actions

    def _end_episodes(self, worker_id: int, terminals: TerminalSteps) -> None:
        agents, rewards = _entries(worker_id, terminals)
        self._forget(agents)
        going_on = {group for agent, group in self._groups.items() if agent[0] == worker_id}
        for agent, reward, group in zip(agents, rewards, terminals.group_id.tolist(), strict=True):
            self.tally.end(agent, reward, left_early=group in going_on)

    def cut_off(self, worker_id: int, agent_id: int | None = None) -> None:
        agents = [a for a in self.tally.agents_of(worker_id) if agent_id in (None, a[1])]
        self.tally.lose(agents)
        self._forget(agents)

    def end_vanished(self, worker_id: int, before_step: int) -> bool:
        """Ends the episodes of agents that last decided before that step. Returns if any did."""
        agents = [a for a in self.tally.agents_of(worker_id) if self._last_decided[a] < before_step]
        for agent in agents:
            self.tally.end(agent, (0.0, 0.0), left_early=agent in self._groups)
        self._forget(agents)
        return bool(agents)

    def _forget(self, agents: list[Agent]) -> None:
        for agent in agents:
            self._memory.pop(agent, None)
            self._groups.pop(agent, None)
            self._last_decided.pop(agent, None)


class Play:
    def __init__(
        self, models: Mapping[str, Model], episodes: int, any_name: bool, image_order: FloatOrder
    ) -> None:
        """`models` are by behavior. With `any_name`, the one model plays whatever it fits."""
        self._models = models
        self._episodes = episodes
        self._any_name = any_name
        self._image_order = image_order
        self._teams: dict[str, _Team] = {}
        self._passed_over: dict[str, str] = {}
        self._failures = FailureReports()
        self._steps: Counter[int] = Counter()
        self._warned_of_vanishing: set[str] = set()

    def run(self, herd: EnvManager, patience_s: float) -> dict[str, Tally]:
        """By behavior and team. One that has not appeared after `patience_s` is not waited for."""
        patience: Deadline | None = None
        news = time.monotonic() + _NEWS_EVERY_S
        while True:
            for event in herd.poll(LOOK_S):
                if event.cause:
                    self._on_exit(event, is_alone=len(herd.workers) == 1)
                else:
                    patience = patience or Deadline(patience_s)
                    herd.act(event, self._answer(event, herd.versions.get("package")))
            self._failures.flush()
            now = time.monotonic()
            if patience and self._is_over(has_waited=not patience.next_wait()):
                self._failures.flush(everything=True)
                return {key: team.tally for key, team in sorted(self._teams.items())}
            if patience and now > news:
                news = now + _NEWS_EVERY_S
                _log.info("%s", self._news(patience_s))

    def _news(self, patience_s: float) -> str:
        fewest = min((len(team.tally.finished) for team in self._teams.values()), default=None)
        if fewest is not None and fewest < self._episodes:
            return f"{fewest} of {self._episodes} episodes are finished."
        return (
            f"Waiting up to {patience_s:.0f} s in all for another behavior to appear (see "
            "--timeout-wait)."
        )

    def _is_over(self, has_waited: bool) -> bool:
        if not self._teams and has_waited:
            reasons = "; ".join(f"{key}: {why}" for key, why in self._passed_over.items())
            raise SettingsError(
                f"No behavior could be played ({reasons}). Check --env and --behavior."
            )
        if not self._teams or not all(team.tally.is_complete for team in self._teams.values()):
            return False
        absent = self._models.keys() - {split_behavior_key(key)[0] for key in self._teams}
        if absent and has_waited and not self._any_name:
            _log.warning("%s never appeared.", ", ".join(sorted(absent)))
        return self._any_name or has_waited or not absent

    def _answer(self, event: Event, package: str | None) -> dict[str, ActionTuple]:
        if event.first:
            for team in self._teams.values():
                team.cut_off(event.worker_id)
        for key in sorted(event.steps.keys() - self._teams.keys() - self._passed_over.keys()):
            self._cast(key, event.specs[key], package)
            if warning := forced_order_warning(package, self._image_order, event.steps[key][0].obs):
                _log.warning("%s", warning)
        self._steps[event.worker_id] += 1
        step = self._steps[event.worker_id]
        chosen = {
            key: self._teams[key].step(event, key, step)
            for key in event.steps
            if key in self._teams
        }
        if step % _SWEEP_STEPS == 0:
            self._end_vanished(event.worker_id, step - _VANISHED_AFTER_STEPS)
        return {key: actions for key, actions in chosen.items() if actions}

    def _end_vanished(self, worker_id: int, before_step: int) -> None:
        for key, team in self._teams.items():
            if team.end_vanished(worker_id, before_step) and key not in self._warned_of_vanishing:
                self._warned_of_vanishing.add(key)
                _log.warning(
                    "Agents of %s have sent nothing for %d steps, and never ended their episodes. "
                    "Those count as ended, with the reward that they had by then.",
                    key,
                    _VANISHED_AFTER_STEPS,
                )

    def _cast(self, key: str, spec: BehaviorSpec, package: str | None) -> None:
        model = self._models.get(split_behavior_key(key)[0])
        if model and (difference := model.difference_from(spec)):
            raise SettingsError(
                f"{model.label} does not fit behavior {key}: {difference}. Use the build that it "
                "was trained on."
            )
        reason = f"there are models only for {', '.join(self._models)}"
        if not model and self._any_name:
            (only,) = self._models.values()
            difference = only.difference_from(spec)
            model, reason = None if difference else only, f"{only.label} does not fit: {difference}"
        if model:
            _warn_of_other_layout(model, package)
            self._teams[key] = _Team(model, self._episodes, package)
        else:
            self._passed_over[key] = reason
            _log.warning("Behavior %s acts with zeros, as %s.", key, reason)

    def _on_exit(self, event: Event, is_alone: bool) -> None:
        assert event.cause
        if event.outcome is Outcome.FATAL:
            raise EnvExitedError(event.cause)
        sequel = f"{what_next(event, is_alone)} Its open episodes are not counted."
        self._failures.report(event.worker_id, event.cause, sequel)
        for team in self._teams.values():
            team.cut_off(event.worker_id, event.env_index)


def _warn_of_other_layout(model: Model, package: str | None) -> None:
    is_scrambled = scrambles_entities(package)
    if model.expects_scrambled_entities not in (None, is_scrambled):
        _log.warning(
            "%s was made for the Buffer Sensor layout of Unity %s, but the simulator has %s. It "
            "sees its entities scrambled, here as in Unity. Export it again with --package %s.",
            model.label,
            describe_layout(not is_scrambled),
            f"package {package}" if package else "the layout of later packages",
            package or "4.0.0",
        )


def _entries(
    worker_id: int, steps: DecisionSteps | TerminalSteps
) -> tuple[list[Agent], list[tuple[float, float]]]:
    rewards = zip(steps.reward.tolist(), steps.group_reward.tolist(), strict=True)
    return [(worker_id, agent_id) for agent_id in steps.agent_id.tolist()], list(rewards)
