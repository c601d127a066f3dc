"""Feeds the rollouts of one behavior in training to all the checks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from simherd.algorithms.stats import UpdateStats
from simherd.reporting.findings import Finding, FindingLog
from simherd.rollouts.rollout import Rollout
from simherd.training.checkpointer import BehaviorState
from simherd.training.curriculum import Curriculum
from simherd.training.watching.lessons import LessonWatch
from simherd.training.watching.observations import ObservationWatch
from simherd.training.watching.policy import PolicyWatch
from simherd.training.watching.rewards import RewardWatch

ENDLESS_DECISIONS = 5100
"""Unity's examples have a Max Step of up to 5,000, and an agent may decide at each of those."""
_ENDLESS_IN_A_WHOLE_RUN = 500
_FIRST_LOOK, _LOOK_GROWTH = 2000, 1.1
_WAITED_STEPS, _WAITED_EPISODES, _MOST_STEPS_WAITED = 10_000, 300, 100_000


class BehaviorWatch:
    """Tells why a behavior does not learn, as soon as the evidence is there."""

    def __init__(
        self, state: BehaviorState, curriculum: Curriculum, log: FindingLog, is_untrained: bool
    ) -> None:
        """Some checks need an untrained policy, since a good one may always do the same."""
        self._state = state
        self._curriculum = curriculum
        self._log = log
        self._is_untrained = is_untrained
        spec, settings = state.algorithm.actor.spec, state.settings
        self._observations = ObservationWatch(
            state.name, spec, settings.network_settings.normalize, curriculum.has_lessons
        )
        self._rewards = RewardWatch(state.name, settings, curriculum.has_lessons)
        self._decisions: Counter[int] = Counter()
        """Of each agent, until any episode has ended."""
        self._next_look = _FIRST_LOOK
        self._start_lesson(is_untrained)

    def note(self, rollout: Rollout) -> None:
        """Call it after the behavior's step has been raised."""
        state, episodes, observations = self._state, rollout.episodes, self._observations
        if self._stamp != self._curriculum.stamp:
            self._start_lesson(is_untrained=False)
        agents = (
            rollout.agent.repeat(rollout.lengths).tolist() if observations.follows_agents else ()
        )
        observations.note(rollout.observations, agents)
        self._rewards.note_rewards(rollout.reward + rollout.group_reward)
        self._rewards.note_episodes(
            episodes.reward + episodes.group_reward, episodes.length, rollout.terminated
        )
        if not self._rewards.episodes:
            self._count_decisions(rollout)
        if self._curriculum.has_lessons:
            self._lessons.note(rollout, self._stamp)
        self._log.tell(self._policy.note(rollout, self._stamp, state.step), state.step)
        is_over = state.step > state.settings.max_steps and self._rewards.steps >= _FIRST_LOOK
        if self._rewards.steps >= self._next_look or is_over:
            self._next_look = round(_LOOK_GROWTH * self._rewards.steps)
            self._log.tell(self._findings(is_over), state.step)

    def note_update(self, stats: UpdateStats) -> None:
        explained = stats.constants.get("Policy/Explained Variance")
        is_explained_otherwise = self._rewards.lacks_signal or self._observations.follows_agents
        if explained is not None and np.isfinite(explained) and not is_explained_otherwise:
            self._policy.note_explained_variance(explained)

    def _start_lesson(self, is_untrained: bool) -> None:
        state, self._stamp = self._state, self._curriculum.stamp
        self._lessons = LessonWatch(state.name, state.settings.max_steps)
        self._policy = PolicyWatch(
            state.name,
            state.algorithm.actor.spec.action_spec,
            state.settings,
            is_on_policy=state.algorithm.is_on_policy,
            is_untrained=is_untrained,
        )

    def _count_decisions(self, rollout: Rollout) -> None:
        trajectories = (rollout.agent.tolist(), rollout.lengths.tolist(), rollout.begins.tolist())
        for agent, length, begins in zip(*trajectories, strict=True):
            self._decisions[agent] = length + (0 if begins else self._decisions[agent])

    def _findings(self, is_over: bool) -> Iterator[Finding]:
        state, rewards = self._state, self._rewards
        has_waited = is_over or rewards.steps >= _MOST_STEPS_WAITED
        has_waited |= rewards.steps >= _WAITED_STEPS and rewards.episodes >= _WAITED_EPISODES
        yield from self._observations.findings(rewards.episodes if has_waited else 0)
        yield from rewards.findings(has_waited and self._is_untrained)
        longest = 0 if rewards.episodes else max(self._decisions.values(), default=0)
        if longest >= (_ENDLESS_IN_A_WHOLE_RUN if is_over else ENDLESS_DECISIONS):
            yield rewards.endless_episodes(longest)
        for name, lesson in self._curriculum.lessons_waiting_for(state.name).items():
            yield from self._lessons.findings(name, lesson, state.settings.max_steps - state.step)
