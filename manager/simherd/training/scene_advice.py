"""Warns when what a scene sends and a behavior's settings do not go together."""

from __future__ import annotations

import logging

import numpy as np

from simherd.learning.normalizer import LARGEST_SIGNAL_INPUT
from simherd.learning.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.settings.behavior import LearnedRewardSettings

_LONGEST_WAIT_FOR_GROUPS = 10_000
_log = logging.getLogger(__name__)


class SceneAdvice:
    """Watches one behavior's rollouts, and says each thing once."""

    def __init__(self, behavior: str, settings: BehaviorSettings) -> None:
        self._behavior = behavior
        self._trainer_type = settings.trainer_type
        self._watches_groups = True
        self._steps_left_for_groups = min(settings.max_steps, _LONGEST_WAIT_FOR_GROUPS)
        self._unnormalized = [
            f"reward_signals.{name}.network_settings.normalize"
            for name, signal in settings.reward_signals.items()
            if isinstance(signal, LearnedRewardSettings) and not signal.network_settings.normalize
        ]

    def note(self, rollout: Rollout) -> None:
        if self._watches_groups and self._trainer_type == "poca":
            self._expect_groups(rollout)
        elif self._watches_groups and rollout.group_reward.any():
            self._watches_groups = False
            _log.warning(
                "Behavior %s gets group rewards, but %s knows no groups: each agent takes them as "
                "its own, and one that leaves early misses them. Set `trainer_type: poca`.",
                self._behavior,
                self._trainer_type,
            )
        if self._unnormalized:
            self._check_signal_inputs(rollout)

    def _expect_groups(self, rollout: Rollout) -> None:
        self._steps_left_for_groups -= len(rollout)
        if rollout.group.any():
            self._watches_groups = False
        elif self._steps_left_for_groups <= 0:
            self._watches_groups = False
            _log.warning(
                "Behavior %s trains with poca, but none of its agents has been in a group so far. "
                "Register them with a SimpleMultiAgentGroup, or use ppo, which is faster.",
                self._behavior,
            )

    def _check_signal_inputs(self, rollout: Rollout) -> None:
        vectors = [values for values in rollout.observations if values.ndim == 2]
        largest = max((np.abs(values).max(initial=0) for values in vectors), default=0)
        if largest > LARGEST_SIGNAL_INPUT:
            _log.warning(
                "Behavior %s has observations of %.3g, which drown a reward signal that does not "
                "normalize them. Set %s to true.",
                self._behavior,
                largest,
                " and ".join(self._unnormalized),
            )
            self._unnormalized = []
