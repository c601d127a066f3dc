"""How well a behavior is doing: its best checkpoint, and the reasons to stop early."""

from __future__ import annotations

import dataclasses
from collections import deque
from statistics import fmean

import numpy as np

from simherd.learning.rollout import Rollout
from simherd.settings.run import SimherdSettings
from simherd.specs import Array
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.curriculum import Curriculum

WINDOW = 100
"""Episodes, all of one lesson."""


class Scores:
    def __init__(self, settings: SimherdSettings, curriculum: Curriculum) -> None:
        self.best: Checkpoint | None = None
        self._settings = settings
        self._curriculum = curriculum
        self._rewards: deque[float] = deque(maxlen=WINDOW)
        self._lessons = dict(curriculum.numbers)
        self._judged_step = 0

    @property
    def reward(self) -> float | None:
        """The mean of the latest episodes, own and group reward together."""
        return fmean(self._rewards) if self._rewards else None

    def note(self, rollout: Rollout) -> None:
        if self._lessons != self._curriculum.numbers:
            self._lessons = dict(self._curriculum.numbers)
            self._rewards.clear()
        rewards = rollout.episodes.reward + rollout.episodes.group_reward
        self._rewards.extend(rewards[stayed_to_the_end(rollout)][-WINDOW:].tolist())

    def judge(self, acting: Checkpoint, rating: float | None) -> None:
        """Credits the latest episodes to the weights that are `acting`.

        A later lesson beats any earlier one. In self-play the rating counts, not the reward.
        A mean of fewer episodes is mostly luck, and stands only until there is a full window.
        """
        if not self._rewards:
            return
        self._judged_step = acting.step
        score = self.reward if rating is None else rating
        candidate = dataclasses.replace(
            acting, score=score, scored_episodes=len(self._rewards), lessons=self._lessons
        )
        if not self.best or _rank(candidate) > _rank(self.best):
            self.best = candidate

    def reason_to_stop(self, step: int) -> str | None:
        target, plateau = self._settings.stop_at_reward, self._settings.stop_on_plateau
        if len(self._rewards) < WINDOW:
            return None
        is_last_lesson = self._curriculum.is_complete and self._lessons == self._curriculum.numbers
        if target is not None and is_last_lesson and fmean(self._rewards) >= target:
            return "target_reward"
        # Not up to `step`: the newest weights are judged only after a buffer, and may be the best.
        best, judged = self.best, min(step, self._judged_step)
        if plateau and best and best.scored_episodes == WINDOW and judged - best.step >= plateau:
            return "plateau"
        return None


def stayed_to_the_end(rollout: Rollout) -> Array:
    """For each episode, whether its group ended with it. Who left early missed how that fared."""
    if not rollout.mates:
        return np.ones(len(rollout.episodes.reward), np.bool_)
    return ~rollout.mates.go_on[rollout.last_trajectories]


def _rank(checkpoint: Checkpoint) -> tuple[bool, int, float]:
    is_sure = checkpoint.scored_episodes == WINDOW
    return is_sure, sum(checkpoint.lessons.values()), checkpoint.score or 0.0
