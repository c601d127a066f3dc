"""Finds lessons that a run cannot reach."""

from __future__ import annotations

import math
from collections.abc import Iterator

from simherd.reporting.findings import Finding
from simherd.rollouts.rollout import Rollout
from simherd.settings import RunSettings
from simherd.settings.parameters import Lesson

_FEWEST_EPISODES = 300
_FEWEST_STEPS, _MOST_STEPS_WAITED = 5_000, 500_000
_PROGRESS = 0.1
"""A new best counts as progress if it closes this share of the gap to the threshold."""


def lessons_beyond_max_steps(settings: RunSettings, behavior: str) -> Iterator[Finding]:
    """What the settings alone tell."""
    max_steps = settings.for_behavior(behavior).max_steps
    for name, parameter in (settings.environment_parameters or {}).items():
        for lesson in parameter.curriculum[:-1]:
            criteria = lesson.completion_criteria
            if not criteria or criteria.behavior_name != behavior:
                continue
            if criteria.measure == "progress" and criteria.threshold >= 1:
                evidence = f"ends at a progress of {criteria.threshold:g}, when training is over"
                fix = "Lower its `threshold`. For `measure: progress`, it is a share of max_steps."
            elif criteria.min_lesson_length > max_steps:
                evidence = (
                    f"needs {criteria.min_lesson_length:,} episodes, but max_steps is {max_steps:,}"
                )
                fix = "Lower its `min_lesson_length`, which counts episodes and not steps."
            else:
                continue
            yield _finding(behavior, name, lesson, evidence, fix)
            break


class LessonWatch:
    """Follows the episodes of one behavior under the present lessons."""

    def __init__(self, behavior: str, max_steps: int) -> None:
        self._behavior = behavior
        self._max_steps = max_steps
        self._steps = self._episodes = 0
        self._records: list[tuple[int, float]] = [(0, -math.inf)]
        """Each episode that was the best so far, with its step."""

    def note(self, rollout: Rollout, stamp: int) -> None:
        self._steps += len(rollout)
        episodes = rollout.episodes
        if (counts := episodes.began_under(stamp)).any():
            self._episodes += int(counts.sum())
            # A lesson goes by one kind of reward. Zeros for the other kind say nothing.
            kinds = [each for each in (episodes.reward, episodes.group_reward) if each.any()]
            best = max((float(each[counts].max()) for each in kinds), default=0.0)
            if best > self._records[-1][1]:
                self._records.append((self._steps, best))

    def findings(self, name: str, lesson: Lesson, steps_left: int) -> Iterator[Finding]:
        criteria, best = lesson.completion_criteria, self._records[-1][1]
        patience = max(_FEWEST_STEPS, min(self._max_steps // 4, _MOST_STEPS_WAITED))
        if not criteria or not self._episodes or self._steps < patience:
            return
        length = self._steps / self._episodes
        # Episodes may get much shorter as the agent learns.
        if (criteria.min_lesson_length - self._episodes) * max(1, length / 4) > max(
            steps_left, patience
        ):
            yield _finding(
                self._behavior,
                name,
                lesson,
                f"needs {criteria.min_lesson_length:,} episodes. They take {length:.0f} steps "
                "each, so max_steps comes first",
                "Lower its `min_lesson_length`, or raise max_steps.",
            )
        earlier = max(reward for step, reward in self._records if step <= self._steps // 2)
        gap = criteria.threshold - best
        is_stuck = gap >= 0 and best - earlier <= _PROGRESS * gap
        if criteria.measure == "reward" and self._episodes >= _FEWEST_EPISODES and is_stuck:
            yield _finding(
                self._behavior,
                name,
                lesson,
                f"needs a mean reward above {criteria.threshold:g}, but the best of "
                f"{self._episodes:,} episodes had {best:.4g}, and that has stopped rising",
                "Lower its `threshold` to below what a good episode can earn, or make it easier.",
            )


def _finding(behavior: str, name: str, lesson: Lesson, evidence: str, fix: str) -> Finding:
    return Finding(
        "unreachable-lesson",
        behavior,
        f"the lesson after {lesson.name!r} of {name} cannot be reached. "
        f"{lesson.name!r} {evidence}.",
        fix,
        subject=f"{lesson.name} of {name}",
    )
