"""How well a behavior is doing: its best checkpoint, and the reasons to stop early."""

from __future__ import annotations

import dataclasses
import logging
from collections import deque
from statistics import fmean

from simherd.learning.rollout import Rollout
from simherd.settings.run import SimherdSettings
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.curriculum import Curriculum
from simherd.training.robust_mean import robust_mean

WINDOW = 100
"""Episodes, all begun under one lesson."""
_OUT_OF_REACH = 1000
"""A stored score that is this many times any episode's reward came from an outlier."""
_log = logging.getLogger(__name__)


class Scores:
    """One behavior's latest rewards, and the checkpoint that has done best."""

    def __init__(self, settings: SimherdSettings, curriculum: Curriculum) -> None:
        self.best: Checkpoint | None = None
        self._settings = settings
        self._curriculum = curriculum
        self._rewards: deque[float] = deque(maxlen=WINDOW)
        self._lessons = dict(curriculum.numbers)
        self._judged_step = 0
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

    def judge(self, acting: Checkpoint, rating: float | None) -> None:
        """Credits the latest episodes to the weights that are `acting`.

        A later lesson beats any earlier one. A `rating` counts in place of the reward.
        A mean of fewer episodes is mostly luck, and stands only until there is a full window.
        """
        if not self._rewards:
            return
        if len(self._rewards) == WINDOW:
            self._judged_step = acting.step
        score = self._robust_reward if rating is None else rating
        candidate = dataclasses.replace(
            acting, score=score, scored_episodes=len(self._rewards), lessons=self._lessons
        )
        if rating is None and is_rated(candidate):
            self_play = acting.self_play | {"scored_by_reward": True}
            candidate = dataclasses.replace(candidate, self_play=self_play)
        if not self.best or self._is_outlier(self.best) or _beats(candidate, self.best):
            self.best, self._has_checked_stored_best = candidate, True

    def reason_to_stop(self, step: int) -> str | None:
        target, plateau = self._settings.stop_at_reward, self._settings.stop_on_plateau
        if len(self._rewards) < WINDOW:
            return None
        is_last_lesson = self._curriculum.is_complete and self._lessons == self._curriculum.numbers
        if target is not None and is_last_lesson and self._robust_reward >= target:
            return "target_reward"
        # Not up to `step`: the newest weights are judged only after a buffer, and may be the best.
        best, judged = self.best, min(step, self._judged_step)
        if plateau and best and best.scored_episodes == WINDOW and judged - best.step >= plateau:
            return "plateau"
        return None

    def _is_outlier(self, best: Checkpoint) -> bool:
        """Asked once, of a best that a resume has found: its score may be a plain mean."""
        if self._has_checked_stored_best or len(self._rewards) < WINDOW or not any(self._rewards):
            return False
        self._has_checked_stored_best = True
        largest = max(map(abs, self._rewards))
        if is_rated(best) or best.lessons != self._lessons:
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


def is_rated(best: Checkpoint) -> bool:
    """Whether its score is an ELO and not a mean reward."""
    return "elo" in best.self_play and not best.self_play.get("scored_by_reward")


def _beats(candidate: Checkpoint, best: Checkpoint) -> bool:
    if is_rated(candidate) != is_rated(best):  # The best's measure no longer holds.
        return _rank(candidate)[:2] >= _rank(best)[:2]
    return _rank(candidate) > _rank(best)


def _rank(checkpoint: Checkpoint) -> tuple[bool, int, float]:
    is_sure = checkpoint.scored_episodes == WINDOW
    return is_sure, sum(checkpoint.lessons.values()), checkpoint.score or 0.0
