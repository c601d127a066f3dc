"""One behavior's statistics, written at each multiple of `summary_freq`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from simherd.learning.rollout import Rollout
from simherd.reporting.stats import REWARD, StatsBook, StatsWriter, Summary
from simherd.reporting.timers import Timers
from simherd.settings import BehaviorSettings
from simherd.specs import Array


class Summaries:
    def __init__(
        self,
        behavior: str,
        settings: BehaviorSettings,
        step: int,
        writers: Sequence[StatsWriter],
        timers: Timers,
        constants: Mapping[str, float],
    ) -> None:
        """`constants` go into every summary."""
        self.book = StatsBook()
        self._behavior = behavior
        self._frequency = settings.summary_freq
        self._strength = settings.reward_signals["extrinsic"].strength
        self._step = step
        self._writers = writers
        self._timers = timers
        self._constants = constants

    @property
    def steps_until_next(self) -> int:
        return self._frequency - self._step % self._frequency

    def add(self, rollout: Rollout, per_row: Mapping[str, Array], is_training: bool) -> None:
        """A rollout that crosses a multiple is divided there, between the two summaries."""
        episodes, book = rollout.episodes, self.book
        start = 0
        while start < len(rollout):
            end = min(len(rollout), start + self.steps_until_next)
            for tag, values in {"Policy/Entropy": rollout.entropy, **per_row}.items():
                book.add(tag, values[start:end])
            ended = slice(*np.searchsorted(episodes.ended_at, [start, end], side="right"))
            whole_reward = episodes.reward[ended] + episodes.group_reward[ended]
            book.add(REWARD, episodes.reward[ended], "histogram")
            book.add("Policy/Extrinsic Reward", whole_reward * self._strength)
            book.add("Environment/Episode Length", episodes.length[ended] - 1)
            self._step += end - start
            start = end
            if self._step % self._frequency == 0:
                self._write(is_training)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _write(self, is_training: bool) -> None:
        for tag, value in self._constants.items():
            self.book.add(tag, value, "latest")
        elapsed = self._timers.elapsed_s
        summary = Summary(self._behavior, self._step, elapsed, is_training, self.book.take())
        for writer in self._writers:
            writer.write(summary)
