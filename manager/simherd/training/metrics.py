"""What is measured during training: summaries, the best score, and where the time goes."""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from simherd.algorithms.base import RolloutStats
from simherd.checkpoints.format import Checkpoint
from simherd.reporting.stats import (
    GROUP_REWARD,
    REWARD,
    SPEED,
    StatsAccumulator,
    StatsWriter,
    Summary,
    robust_mean,
)
from simherd.reporting.time_advice import SimulatorKind, TimeSpent, describe_time
from simherd.reporting.timers import Timers
from simherd.reporting.waits import WaitReports
from simherd.rollouts.carryover import EpisodeSums
from simherd.rollouts.rollout import Rollout
from simherd.settings.run import RunSettings, SimherdSettings
from simherd.training.collector import CollectResult
from simherd.training.curriculum import Curriculum
from simherd.training.settings_checks import is_python_env
from simherd.training.updates import IdleCores

WINDOW = 100
"""The number of episodes in a score. All of them began under one lesson."""
_OUT_OF_REACH = 1000
"""A stored score that is this many times any episode's reward came from an outlier."""
_SHORTEST_RUN_S, _SHORTEST_TIMED_S = 2.0, 1e-3
_log = logging.getLogger(__name__)


class Summaries:
    """Gathers one behavior's statistics, and writes them at each multiple of `summary_freq`."""

    def __init__(
        self,
        *,
        behavior: str,
        frequency: int,
        reports_groups: bool,
        step: int,
        writers: Sequence[StatsWriter],
        timers: Timers,
        gauges: Callable[[], Mapping[str, float]],
        keeps_values: bool = False,
    ) -> None:
        """`gauges` returns values, such as lesson numbers, that are read for every summary."""
        self.stats = StatsAccumulator(keeps_values)
        self._behavior = behavior
        self._frequency = frequency
        self._reports_groups = reports_groups
        self._step = step
        self._writers = writers
        self._timers = timers
        self._gauges = gauges
        self._sums: defaultdict[str, EpisodeSums] = defaultdict(EpisodeSums)
        self._timed_from = step, timers.elapsed_s

    @property
    def steps_until_next(self) -> int:
        return self._frequency - self._step % self._frequency

    def add(self, rollout: Rollout, rollout_stats: RolloutStats | None) -> None:
        """Adds a rollout. One that crosses a multiple is divided between the two summaries."""
        episodes, stats = rollout.episodes, self.stats
        per_row = {"Policy/Entropy": rollout.entropy} | (
            rollout_stats.estimates if rollout_stats else {}
        )
        per_episode = {"Environment/Episode Length": episodes.length - 1}
        for tag, rewards in rollout_stats.rewards.items() if rollout_stats else ():
            per_episode[tag] = self._sums[tag].add(rollout, rewards)
        ends_group = rollout.stayed_to_the_end & self._reports_groups
        whole = np.flatnonzero(episodes.is_whole)
        speed = self._speed_until(self._step + len(rollout), self.steps_until_next <= len(rollout))
        start = 0
        while start < len(rollout):
            end = min(len(rollout), start + self.steps_until_next)
            for tag, values in per_row.items():
                stats.add(tag, values[start:end])
            first, last = np.searchsorted(episodes.ended_at[whole], [start, end], side="right")
            ended = whole[first:last]
            for tag, values in per_episode.items():
                stats.add(tag, values[ended])
            stats.add(REWARD, episodes.reward[ended], "histogram")
            stats.add(GROUP_REWARD, episodes.group_reward[ended][ends_group[ended]], "histogram")
            self._step += end - start
            start = end
            if self._step % self._frequency == 0:
                stats.add(SPEED, speed, "latest")
                self._write(is_training=rollout_stats is not None)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _speed_until(self, step: int, restarts: bool) -> float:
        """It is timed between rollouts, since one of them may hold several summaries."""
        (first_step, since), now = self._timed_from, self._timers.elapsed_s
        if restarts:
            self._timed_from = step, now
        return (step - first_step) / max(now - since, _SHORTEST_TIMED_S)

    def _write(self, is_training: bool) -> None:
        for tag, value in self._gauges().items():
            self.stats.add(tag, value, "latest")
        elapsed = self._timers.elapsed_s
        summary = Summary(self._behavior, self._step, elapsed, is_training, self.stats.take())
        for writer in self._writers:
            writer.write(summary)


class Scores:
    """Keeps one behavior's latest rewards and its best checkpoint, and knows when to stop early."""

    def __init__(self, settings: SimherdSettings, curriculum: Curriculum) -> None:
        self.best: Checkpoint | None = None
        self._settings = settings
        self._curriculum = curriculum
        self._rewards: deque[float] = deque(maxlen=WINDOW)
        self._lessons = dict(curriculum.numbers)
        self._scored_step = 0
        self._has_checked_stored_best = False
        self._has_group_rewards = False

    @property
    def reward(self) -> float | None:
        """The mean of the latest episodes, own and group reward together."""
        return fmean(self._rewards) if self._rewards else None

    @property
    def _robust_reward(self) -> float:
        return robust_mean(self._rewards, in_groups=self._has_group_rewards)

    def note(self, rollout: Rollout) -> None:
        if self._lessons != self._curriculum.numbers:
            self._lessons = dict(self._curriculum.numbers)
            self._rewards.clear()
        self._has_group_rewards |= bool(rollout.episodes.group_reward.any())
        rewards = rollout.episodes.reward + rollout.episodes.group_reward
        counts = rollout.stayed_to_the_end & rollout.episodes.began_under(self._curriculum.stamp)
        self._rewards.extend(rewards[counts][-WINDOW:].tolist())

    def update_best(self, acting: Checkpoint, rating: float | None) -> None:
        """Credits the latest episodes to the `acting` weights, and keeps those if they are best.

        A later lesson beats any earlier one. A `rating` counts in place of the reward. A mean of
        fewer episodes is mostly luck, and stands only until there is a full window.
        """
        if not self._rewards:
            return
        if len(self._rewards) == WINDOW:
            self._scored_step = acting.step
        score = self._robust_reward if rating is None else rating
        candidate = dataclasses.replace(
            acting, score=score, scored_episodes=len(self._rewards), lessons=self._lessons
        )
        if rating is None and candidate.is_rated:
            self_play = acting.self_play | {"scored_by_reward": True}
            candidate = dataclasses.replace(candidate, self_play=self_play)
        if not self.best or self._is_outlier(self.best) or _beats(candidate, self.best):
            self.best, self._has_checked_stored_best = candidate, True

    def reason_to_stop(self, step: int) -> str | None:
        """Returns `target_reward` or `plateau` if training should stop for that reason."""
        target, plateau = self._settings.stop_at_reward, self._settings.stop_on_plateau
        if len(self._rewards) < WINDOW:
            return None
        is_last_lesson = self._curriculum.is_complete and self._lessons == self._curriculum.numbers
        if target is not None and is_last_lesson and self._robust_reward >= target:
            return "target_reward"
        # Not up to `step`: the newest weights are judged only after a buffer, and may be the best.
        best, scored = self.best, min(step, self._scored_step)
        if plateau and best and best.scored_episodes == WINDOW and scored - best.step >= plateau:
            return "plateau"
        return None

    def _is_outlier(self, best: Checkpoint) -> bool:
        """Checks once whether a resumed run's best score, perhaps a plain mean, was a glitch."""
        if self._has_checked_stored_best or len(self._rewards) < WINDOW or not any(self._rewards):
            return False
        self._has_checked_stored_best = True
        largest = max(map(abs, self._rewards))
        if best.is_rated or best.lessons != self._lessons:
            return False
        if (best.score or 0.0) <= _OUT_OF_REACH * max(1.0, largest):
            return False
        _log.warning(
            "The best score of %s, %.3g at step %d, must come from an outlier: no reward of the "
            "last %d episodes is beyond %.3g. The best is chosen anew.",
            best.behavior,
            best.score,
            best.step,
            WINDOW,
            largest,
        )
        return True


def _beats(candidate: Checkpoint, best: Checkpoint) -> bool:
    if candidate.is_rated != best.is_rated:  # The best's measure no longer holds.
        return _rank(candidate)[:2] >= _rank(best)[:2]
    return _rank(candidate) > _rank(best)


def _rank(checkpoint: Checkpoint) -> tuple[bool, int, float]:
    is_sure = checkpoint.scored_episodes == WINDOW
    return is_sure, sum(checkpoint.lessons.values()), checkpoint.score or 0.0


class TimeKeeper:
    """Adds the collector's times to timers.json, and gives the advice on speed at a run's end."""

    def __init__(self, timers: Timers, settings: RunSettings) -> None:
        self._timers = timers
        self._kind = _simulator_kind(settings)
        self._is_auto = settings.env_settings.is_auto
        self._failures = 0
        self._cores: IdleCores | None = None
        self._simulator_steps = self._decisions = 0

    def note(self, result: CollectResult) -> None:
        """Adds one result's times. Waiting for a launch or for Play is counted apart."""
        self._cores = self._cores or (IdleCores() if result.new_behaviors else None)
        is_stepping = result.simulator_steps > 0
        self._timers.add("simulators" if is_stepping else "no simulator", result.waiting_s)
        self._timers.add("acting", result.acting_s, result.simulator_steps)
        if result.transport_s:
            self._timers.add("transport", result.transport_s)
        self._simulator_steps += result.simulator_steps
        self._decisions += result.decisions
        self._failures += sum(not event.was_stopped_by_user for event in result.exits)

    def advise(self, waits: WaitReports) -> None:
        seconds = self._timers.seconds
        waiting, acting = seconds("simulators"), seconds("acting")
        waiting += min(seconds("no simulator"), waits.down_s) if self._failures else 0
        learning = seconds("learning") + seconds("advantages")
        if self._cores and waiting + acting + learning >= _SHORTEST_RUN_S and self._decisions:
            collecting = waiting + acting
            spare = self._cores.spare_within(collecting) - acting / collecting
            agents = self._decisions / self._simulator_steps
            spent = TimeSpent(
                simulators=waiting,
                acting=acting,
                learning=learning,
                agents_per_step=agents,
                spare_cores=spare,
                transport=seconds("transport"),
                kind=self._kind,
                failures=self._failures,
                down=waits.down_s,
                held_back=waits.held_back_s,
                is_auto=self._is_auto,
            )
            _log.info("%s", describe_time(spent))


def _simulator_kind(settings: RunSettings) -> SimulatorKind:
    env, own = settings.env_settings, settings.simherd
    if env.env_path is None:
        return "editor" if env.num_envs == 1 else "started by hand"
    if not is_python_env(env.env_path):
        return "build"
    if own.in_process:
        return "in process"
    return "gymnasium" if env.env_path.startswith("gym:") or own.envs_per_worker > 1 else "python"
