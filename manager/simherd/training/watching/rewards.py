"""Finds rewards that never come, never vary or are out of scale, and episodes of a wrong length."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from simherd.reporting.findings import Finding
from simherd.settings import BehaviorSettings
from simherd.specs import Array

_FEWEST_EPISODES, _FEWEST_SHORT_EPISODES = 20, 100
_LARGE, _FEWEST_LARGE, _TINY = 1000.0, 5, 1e-4
_ALIKE = 1e-5
"""Sums of the same rewards may be rounded differently."""


class RewardWatch:
    """Follows one behavior's rewards and episodes, own and group reward together."""

    def __init__(
        self,
        behavior: str,
        settings: BehaviorSettings,
        has_lessons: bool,
        awaits_recipe: bool = False,
    ) -> None:
        """It `awaits_recipe` if the fast recipe has yet to be applied to the settings."""
        self.steps = self.episodes = 0
        self._behavior = behavior
        self._has_lessons = has_lessons
        extrinsic = settings.reward_signals.get("extrinsic")
        self._strength = abs(extrinsic.strength) if extrinsic else 0.0
        others = settings.reward_signals.keys() - {"extrinsic"}
        self._has_other_teacher = bool(others or settings.behavioral_cloning)
        normalizes = getattr(settings.hyperparameters, "normalize_values", None)
        self._minds_scale = normalizes is None or not (normalizes or awaits_recipe)
        self._rewards = self._returns = self._lengths = (np.inf, -np.inf)
        """The lowest and the highest so far."""
        self._large_rewards = 0
        self._has_terminated = False

    def note_rewards(self, rewards: Array) -> None:
        """Takes the reward that followed each of some actions."""
        if len(rewards):
            self.steps += len(rewards)
            self._rewards = _widened(self._rewards, rewards)
            if self._largest * self._strength >= _LARGE:
                self._large_rewards += int((np.abs(rewards) * self._strength >= _LARGE).sum())

    def note_episodes(self, returns: Array, lengths: Array, terminated: Array) -> None:
        if len(returns):
            self.episodes += len(returns)
            self._returns = _widened(self._returns, returns)
            self._lengths = _widened(self._lengths, lengths)
            self._has_terminated |= bool(terminated.any())

    @property
    def lacks_signal(self) -> bool:
        """Whether every way of acting has so far been worth the same."""
        if not self.steps or not self._strength or self._has_other_teacher:
            return False
        if _is_alike(self._rewards) and not (self._largest and self._has_terminated):
            return True
        # The same pay for each step still teaches an agent to last, or to hurry.
        return (
            self.episodes >= _FEWEST_EPISODES
            and _is_alike(self._returns)
            and _is_alike(self._lengths)
        )

    def findings(self, has_waited: bool) -> Iterator[Finding]:
        """It `has_waited` if even a rare reward should have come by now."""
        if has_waited and self.lacks_signal:
            yield self._no_signal()
        largest = self._largest
        is_large = self._large_rewards >= _FEWEST_LARGE
        is_tiny = has_waited and 0 < largest * self._strength < _TINY and not self.lacks_signal
        if self._minds_scale and (is_large or is_tiny):
            yield Finding(
                "reward-scale",
                self._behavior,
                f"its rewards are far out of scale. The largest in {self.steps:,} steps had a size "
                f"of {largest:.3g}, and a critic learns best from rewards between -1 and 1.",
                "Scale what you pass to AddReward and SetReward, or set the `strength` of the "
                f"extrinsic reward signal to about {1 / largest:.1g}.",
            )
        is_one_step = self.episodes >= _FEWEST_SHORT_EPISODES and self._lengths[1] <= 1
        if is_one_step and not self._has_lessons:  # A first lesson may well be one choice.
            yield Finding(
                "one-step-episodes",
                self._behavior,
                f"all {self.episodes:,} episodes have lasted one step.",
                "Unless one decision is the whole task, check that OnEpisodeBegin undoes whatever "
                "calls EndEpisode, and that Max Step is well above the Decision Period.",
            )

    def endless_episodes(self, decisions: int) -> Finding:
        return Finding(
            "endless-episodes",
            self._behavior,
            f"its episodes seem never to end: none has in {decisions:,} decisions of one agent. "
            "Until one does, there is no mean reward, and an agent that is stuck stays so.",
            "Set or lower Max Step on the Agent, or call EndEpisode when it has won or lost.",
        )

    @property
    def _largest(self) -> float:
        return max(map(abs, self._rewards)) if self.steps else 0.0

    def _no_signal(self) -> Finding:
        seen = f"{self.steps:,} steps and {self.episodes:,} episodes"
        if_rare = (
            "If success is only rare, begin with an easier lesson, or add curiosity or "
            "demonstrations."
        )
        if not self._largest:
            return Finding(
                "no-reward",
                self._behavior,
                f"no reward has come in {seen}.",
                f"Check that AddReward or SetReward is reached, before EndEpisode. {if_rare}",
            )
        fix = (
            "Make the reward depend on what the agent does. SetReward replaces what AddReward has "
            f"added since the last decision. {if_rare}"
        )
        if _is_alike(self._rewards):
            evidence = f"every step has paid {self._rewards[0]:.4g}"
            if self.episodes and not self._has_terminated:
                evidence += ", and no episode has ended before its time limit"
                fix = f"{if_rare} Otherwise, check that winning or losing is paid."
        else:
            evidence = f"every episode has paid {self._returns[0]:.4g}, and lasted equally long"
        return Finding(
            "constant-reward",
            self._behavior,
            f"its rewards never vary. In {seen}, {evidence}.",
            fix,
        )


def _widened(span: tuple[float, float], values: Array) -> tuple[float, float]:
    return min(span[0], float(values.min())), max(span[1], float(values.max()))


def _is_alike(span: tuple[float, float]) -> bool:
    return span[1] - span[0] <= _ALIKE * abs(span[1])
