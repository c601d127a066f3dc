"""Plays until every behavior that has a model has finished its episodes."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps

from simherd.cli.evaluation.figures import Episode, EpisodeSample
from simherd.errors import EnvExitedError, SettingsError
from simherd.herd.deadline import LOOK_S, Deadline
from simherd.herd.events import Event, Outcome
from simherd.herd.manager import EnvManager
from simherd.reporting.failures import FailureReports, what_next
from simherd.rollouts.open_episodes import GROUP, OWN, STEPS, AgentSteps, OpenEpisodes, agent_keys
from simherd.rollouts.row_pool import NO_ROW
from simherd.specs import Array, split_behavior_key
from simherd.unity.entity_layout import describe_layout, scrambles_entities
from simherd.unity.images import FloatOrder, forced_order_warning
from simherd.unity_models.model import Model

_PROGRESS_EVERY_S = 10.0
_VANISHED_AFTER_STEPS = 10_000
_SWEEP_STEPS = 500
_log = logging.getLogger("simherd.evaluation.play")


class Team:
    """Plays the agents of one behavior and team with a model, and reports their episodes."""

    def __init__(self, model: Model, episodes: int, package: str | None = None) -> None:
        self.sample = EpisodeSample(episodes)
        self._package = package
        self._endings = 0
        self._model = model
        self._episodes = OpenEpisodes()
        self._pool = self._episodes.pool
        self._pool.add_column("memory", np.zeros((1, model.memory_size), np.float32))
        self._pool.add_column("group", np.zeros(1, np.int32))

    def step(self, event: Event, key: str) -> ActionTuple | None:
        """Notes this team's part of a step, and returns its actions if any agent decides."""
        decisions, terminals = event.steps[key]
        deciding = _agent_steps(event.worker_id, decisions)
        is_live = np.ones(len(decisions), np.bool_)
        if superseded := event.superseded.get(key):  # They start nothing, but have earned rewards.
            is_live[superseded] = False
            rewards = np.stack([deciding.reward, deciding.group_reward], 1)
            self._episodes.add_to_totals(deciding.keys[superseded], rewards[superseded])
        if len(terminals):
            self._end_episodes(event.worker_id, terminals)
        if not len(decisions):
            return None
        memory = self._episodes.latest("memory", deciding.keys)
        actions, memory = self._model.act(decisions, memory, self._package)
        self._note_decisions(deciding.only(is_live), memory[is_live], decisions.group_id[is_live])
        return actions

    def cut_off(self, worker_id: int, agent_id: int | None = None) -> None:
        """Gives up the open episodes of a worker, or of only one of its agents."""
        if agent_id is None:
            keys, _ = self._episodes.agents_of(worker_id)
        else:
            keys = agent_keys(worker_id, np.array([agent_id], np.int32))
        self.sample.lose(keys.tolist())
        self._release(self._episodes.drop(keys))

    def end_vanished(self, worker_id: int) -> bool:
        """Ends the episodes of agents that have long been silent. Returns whether there were any.

        Training gives up on such agents far sooner where there are many, to bound its memory. That
        would falsify the figures, and here an agent costs only one row.
        """
        keys, _, silence = self._episodes.sweep(worker_id)
        has_vanished = silence >= _VANISHED_AFTER_STEPS // _SWEEP_STEPS
        no_reward = np.zeros(np.count_nonzero(has_vanished), np.float32)
        vanished = AgentSteps(keys[has_vanished], [], no_reward, no_reward)
        _, last, totals = self._episodes.end(vanished)
        left_early = self._pool.columns["group"][last] != 0
        self._report(vanished.keys, totals, left_early, endings=[()] * len(last))
        self._release(last)
        return bool(len(last))

    def _note_decisions(self, deciding: AgentSteps, memory: Array, groups: Array) -> None:
        last, rows, beginning = self._episodes.decide(deciding)
        columns = self._pool.columns
        columns["memory"][rows] = memory
        columns["group"][rows] = np.where(groups, groups, columns["group"][last])
        self.sample.begin(deciding.keys[beginning].tolist(), playing=len(self._episodes.last_row))
        self._release(last)

    def _end_episodes(self, worker_id: int, terminals: TerminalSteps) -> None:
        ended = _agent_steps(worker_id, terminals)
        had_episode, last, totals = self._episodes.end(ended)
        _, still_playing = self._episodes.agents_of(worker_id)
        groups = terminals.group_id[had_episode]
        left_early = (groups != 0) & np.isin(groups, self._pool.columns["group"][still_playing])
        self._endings += 1
        endings = [(self._endings, group) if group else () for group in groups.tolist()]
        self._report(ended.keys[had_episode], totals, left_early, endings)
        self._release(last)

    def _report(
        self, keys: Array, totals: Array, left_early: Array, endings: Sequence[tuple[int, ...]]
    ) -> None:
        columns = keys.tolist(), totals.tolist(), left_early.tolist(), endings
        for key, total, left, ending in zip(*columns, strict=True):
            self.sample.end(key, Episode(total[OWN], total[GROUP], int(total[STEPS]), left, ending))

    def _release(self, rows: Array) -> None:
        self._pool.release(rows[rows != NO_ROW])


class Evaluation:
    """Steps a herd, and gives each behavior and team that appears the model that is for it."""

    def __init__(
        self, models: Mapping[str, Model], episodes: int, any_name: bool, image_order: FloatOrder
    ) -> None:
        """`models` are by behavior. With `any_name`, the one model plays whatever it fits."""
        self._models = models
        self._episodes = episodes
        self._any_name = any_name
        self._image_order = image_order
        self._teams: dict[str, Team] = {}
        self._without_model: dict[str, str] = {}
        self._failures = FailureReports()
        self._steps: Counter[int] = Counter()
        self._warned_of_vanishing: set[str] = set()

    def run(self, herd: EnvManager, patience_s: float) -> dict[str, EpisodeSample]:
        """Plays, and returns the episodes by behavior and team.

        A behavior that has not appeared after `patience_s` is not waited for.
        """
        patience: Deadline | None = None
        next_report = time.monotonic() + _PROGRESS_EVERY_S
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
                return {key: team.sample for key, team in sorted(self._teams.items())}
            if patience and now > next_report:
                next_report = now + _PROGRESS_EVERY_S
                _log.info("%s", self._progress_line(patience_s))

    def _progress_line(self, patience_s: float) -> str:
        fewest = min((len(team.sample.finished) for team in self._teams.values()), default=None)
        if fewest is not None and fewest < self._episodes:
            return f"{fewest} of {self._episodes} episodes are finished."
        return (
            f"Waiting up to {patience_s:.0f} s in all for another behavior to appear (see "
            "--timeout-wait)."
        )

    def _is_over(self, has_waited: bool) -> bool:
        if not self._teams and has_waited:
            reasons = "; ".join(f"{key}: {why}" for key, why in self._without_model.items())
            raise SettingsError(
                f"No behavior could be played ({reasons}). Check --env and --behavior."
            )
        if not self._teams or not all(team.sample.is_complete for team in self._teams.values()):
            return False
        absent = self._models.keys() - {split_behavior_key(key)[0] for key in self._teams}
        if absent and has_waited and not self._any_name:
            _log.warning("%s never appeared.", ", ".join(sorted(absent)))
        return self._any_name or has_waited or not absent

    def _answer(self, event: Event, package: str | None) -> dict[str, ActionTuple]:
        if event.first:
            for team in self._teams.values():
                team.cut_off(event.worker_id)
        for key in sorted(event.steps.keys() - self._teams.keys() - self._without_model.keys()):
            self._assign_model(key, event.specs[key], package)
            if warning := forced_order_warning(package, self._image_order, event.steps[key][0].obs):
                _log.warning("%s", warning)
        self._steps[event.worker_id] += 1
        chosen = {
            key: self._teams[key].step(event, key) for key in event.steps if key in self._teams
        }
        if self._steps[event.worker_id] % _SWEEP_STEPS == 0:
            self._end_vanished(event.worker_id)
        return {key: actions for key, actions in chosen.items() if actions}

    def _end_vanished(self, worker_id: int) -> None:
        for key, team in self._teams.items():
            if team.end_vanished(worker_id) and key not in self._warned_of_vanishing:
                self._warned_of_vanishing.add(key)
                _log.warning(
                    "Agents of %s have sent nothing for %d steps, and never ended their episodes. "
                    "Those count as ended, with the reward that they had by then.",
                    key,
                    _VANISHED_AFTER_STEPS,
                )

    def _assign_model(self, key: str, spec: BehaviorSpec, package: str | None) -> None:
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
            self._teams[key] = Team(model, self._episodes, package)
        else:
            self._without_model[key] = reason
            _log.warning("Behavior %s acts with zeros, as %s.", key, reason)

    def _on_exit(self, event: Event, is_alone: bool) -> None:
        assert event.cause
        if event.outcome is Outcome.FATAL:
            raise EnvExitedError(event.cause)
        next_step = f"{what_next(event, is_alone)} Its open episodes are not counted."
        self._failures.report(event.worker_id, event.cause, next_step)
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


def _agent_steps(worker_id: int, steps: DecisionSteps | TerminalSteps) -> AgentSteps:
    return AgentSteps(agent_keys(worker_id, steps.agent_id), [], steps.reward, steps.group_reward)
