"""One behavior's statistics, written at each multiple of `summary_freq`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from simherd.learning.carryover import EpisodeSums
from simherd.learning.learner import Absorbed
from simherd.learning.rollout import Rollout
from simherd.reporting.stats import GROUP_REWARD, REWARD, StatsBook, StatsWriter, Summary
from simherd.reporting.timers import Timers
from simherd.settings import BehaviorSettings


class Summaries:
    def __init__(
        self,
        behavior: str,
        settings: BehaviorSettings,
        step: int,
        writers: Sequence[StatsWriter],
        timers: Timers,
        gauges: Callable[[], Mapping[str, float]],
    ) -> None:
        """`gauges` are read for every summary."""
        self.book = StatsBook()
        self._behavior = behavior
        self._frequency = settings.summary_freq
        self._reports_groups = settings.trainer_type == "poca"
        self._step = step
        self._writers = writers
        self._timers = timers
        self._gauges = gauges
        self._sums: defaultdict[str, EpisodeSums] = defaultdict(EpisodeSums)

    @property
    def steps_until_next(self) -> int:
        return self._frequency - self._step % self._frequency

    def add(self, rollout: Rollout, absorbed: Absorbed | None) -> None:
        """A rollout that crosses a multiple is divided there, between the two summaries."""
        episodes, book = rollout.episodes, self.book
        per_row = {"Policy/Entropy": rollout.entropy} | (absorbed.estimates if absorbed else {})
        per_episode = {"Environment/Episode Length": episodes.length - 1}
        for tag, rewards in absorbed.rewards.items() if absorbed else ():
            per_episode[tag] = self._sums[tag].add(rollout, rewards)
        ends_group = rollout.stayed_to_the_end & self._reports_groups
        whole = np.flatnonzero(episodes.is_whole)
        start = 0
        while start < len(rollout):
            end = min(len(rollout), start + self.steps_until_next)
            for tag, values in per_row.items():
                book.add(tag, values[start:end])
            first, last = np.searchsorted(episodes.ended_at[whole], [start, end], side="right")
            ended = whole[first:last]
            for tag, values in per_episode.items():
                book.add(tag, values[ended])
            book.add(REWARD, episodes.reward[ended], "histogram")
            book.add(GROUP_REWARD, episodes.group_reward[ended][ends_group[ended]], "histogram")
            self._step += end - start
            start = end
            if self._step % self._frequency == 0:
                self._write(is_training=absorbed is not None)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _write(self, is_training: bool) -> None:
        for tag, value in self._gauges().items():
            self.book.add(tag, value, "latest")
        elapsed = self._timers.elapsed_s
        summary = Summary(self._behavior, self._step, elapsed, is_training, self.book.take())
        for writer in self._writers:
            writer.write(summary)
