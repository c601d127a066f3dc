"""The training of one behavior: how many steps to collect, and when to update and save."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Mapping

from torch import Tensor

from simherd.algorithms.stats import UpdateStats
from simherd.checkpoints.behavior_files import BehaviorFiles
from simherd.networks.normalizer_repair import NormalizerRepair
from simherd.rollouts.frames import largest_rollout
from simherd.rollouts.rollout import Rollout
from simherd.training.behavior_checks import SceneAdvice
from simherd.training.checkpointer import BehaviorState, Checkpointer
from simherd.training.collector import PolicyPlan
from simherd.training.metrics import Scores, Summaries
from simherd.training.updates import Updater
from simherd.training.watching.behavior import BehaviorWatch

# ML-Agents updates the normalizer with every trajectory. Small rollouts at first, while it still
# changes fast, come close to that; later ones are large enough to be cheap.
_SMALLEST_ROLLOUT = 32
_LARGEST_ROLLOUT = 2048
_ROLLOUT_SHARE_OF_STEP = 8
_LARGEST_ROLLOUT_IN_A_LESSON = 256
_STOPS = {
    "target_reward": "it has reached --stop-at-reward",
    "plateau": "it has had no new best for the steps of --stop-on-plateau",
}
_log = logging.getLogger(__name__)


class BehaviorTrainer:
    """Takes one behavior's rollouts, and decides when it updates, saves and stops.

    The work itself is done by its `Updater`, `Checkpointer` and `Summaries`. Rollouts queue here
    while an update runs on a thread. Once they would fill the next update, collecting waits too,
    so no step is learned from more than one update later than it would be without threads.
    """

    def __init__(
        self,
        *,
        state: BehaviorState,
        files: BehaviorFiles,
        updater: Updater,
        checkpointer: Checkpointer,
        summaries: Summaries,
        scores: Scores,
        watch: BehaviorWatch,
        seed: int,
        reports_lag: bool,
    ) -> None:
        """`reports_lag` adds a statistic for how many updates old the acting weights were."""
        self.state = state
        self.files = files
        self.checkpointer = checkpointer
        self.summaries = summaries
        self.scores = scores
        self.stopped_by: str | None = None
        """What ended its training before max_steps, if anything did."""
        self._updater = updater
        self._watch = watch
        self._policy_seed = seed
        self._reports_lag = reports_lag
        self._queue: deque[Rollout] = deque()
        self._queue_limit = 0
        """The number of steps that would fill the update after the running one."""
        spec = state.algorithm.actor.spec
        self._largest_rollout = largest_rollout(spec)
        self._scene_advice = SceneAdvice(state.name, state.settings)
        self._repair = NormalizerRepair(
            state.name, spec.observation_specs, state.algorithm.networks
        )

    @property
    def is_training(self) -> bool:
        has_steps_left = self.state.step <= self.state.settings.max_steps
        return has_steps_left and not self.stopped_by and not self.checkpointer.is_read_only

    @property
    def acting_weights(self) -> Mapping[str, Tensor]:
        """The actor's weights after `state.updates` updates."""
        return self._updater.acting_weights

    def steps_wanted(self, lesson_waits: bool) -> int:
        """How many steps to collect before the next update, summary or checkpoint is due.

        Rollouts stay small if a `lesson_waits` for this behavior, so that it ends on time.
        """
        largest = _LARGEST_ROLLOUT_IN_A_LESSON if lesson_waits else _LARGEST_ROLLOUT
        largest = min(largest, self._largest_rollout)
        if not self.is_training:
            return min(self.summaries.steps_until_next, largest)
        if self._updater.is_updating:
            return max(1, min(self._room_in_queue, largest))
        step, settings = self.state.step, self.state.settings
        return min(
            max(_SMALLEST_ROLLOUT, min(step // _ROLLOUT_SHARE_OF_STEP, largest)),
            max(1, self.state.algorithm.steps_until_update),
            self.summaries.steps_until_next,
            settings.checkpoint_interval - step % settings.checkpoint_interval,
            settings.max_steps + 1 - step,
        )

    def plan_policy(self) -> PolicyPlan:
        """Describes an acting policy for the collector. Each one gets a seed of its own."""
        self._policy_seed += 1
        settings, algorithm = self.state.settings, self.state.algorithm
        return PolicyPlan(
            actor=algorithm.actor,
            version=self.state.updates,
            seed=self._policy_seed,
            deterministic=settings.network_settings.deterministic,
            time_horizon=settings.time_horizon,
            tracks_groups=algorithm.needs_groups or settings.self_play is not None,
            is_on_policy=algorithm.is_on_policy,
        )

    def enqueue(self, rollout: Rollout) -> None:
        """Keeps a rollout for the next call of `catch_up`."""
        self._queue.append(rollout)

    def catch_up(self) -> bool:
        """Learns from the queued rollouts. Returns whether `acting_weights` may have changed."""
        updater = self._updater
        if updater.is_updating and not updater.has_result and self._room_in_queue > 0:
            return False
        may_have_changed = updater.is_updating or bool(self._queue)
        self._finish_update()
        while self._queue and not updater.is_updating:
            self._learn_from(self._queue.popleft())
        return may_have_changed

    def save(self, final: bool) -> None:
        """Writes a numbered checkpoint and its model. A `final` one is also `<Behavior>.onnx`."""
        self._finish_update()
        self.checkpointer.save(final)

    def save_latest(self) -> None:
        """Writes only checkpoint.pt."""
        self._finish_update()
        self.checkpointer.save_latest()

    def save_after_failure(self) -> None:
        """Saves even if the failure struck during an update, or has spoiled the weights."""
        self._updater.abandon()
        with contextlib.suppress(Exception):
            self._finish_update()
        self.checkpointer.save_after_failure()

    @property
    def _room_in_queue(self) -> int:
        return self._queue_limit - sum(map(len, self._queue))

    def _learn_from(self, rollout: Rollout) -> None:
        """Past max_steps, and in inference, a rollout is only reported."""
        state = self.state
        self.scores.note(rollout)
        if not self.is_training:
            self.summaries.add(rollout, None)
            return
        self._scene_advice.note(rollout)
        self._repair.observe(rollout.observations)
        rollout_stats = self._updater.add(rollout)
        if self._reports_lag:
            rollout_stats.estimates["Policy/Version Lag"] = state.updates - rollout.policy_version
        step_before = state.step
        state.step += len(rollout)
        self.checkpointer.note_rollout(rollout)
        self.summaries.add(rollout, rollout_stats)
        self._watch.note(rollout)
        if reason := self.scores.reason_to_stop(state.step):
            self.stopped_by = reason
            _log.info("%s stops at step %d: %s.", state.name, state.step, _STOPS[reason])
        if self.is_training and state.algorithm.steps_until_update <= 0:
            self._start_update()
        self._save_if_due(step_before)

    def _save_if_due(self, step_before: int) -> None:
        interval = self.state.settings.checkpoint_interval
        must_save_early = self.checkpointer.take_early_save()
        if not self.is_training:
            self.save(final=True)
        elif self.state.step // interval > step_before // interval:
            self.save(final=False)
        elif must_save_early:
            self.save_latest()

    def _start_update(self) -> None:
        self.checkpointer.before_update()
        self._queue_limit = self.state.algorithm.steps_between_updates
        self._note_update(self._updater.start(self.state.step))

    def _finish_update(self) -> None:
        self._note_update(self._updater.finish())

    def _note_update(self, stats: UpdateStats | None) -> None:
        """`stats` is None if no update has just ended."""
        if stats is not None:
            self.checkpointer.after_update()
            self._watch.note_update(stats)
            if stats.notice:
                _log.info("%s %s", self.state.name, stats.notice)
            for tag, value in stats.means().items():
                self.summaries.stats.add(tag, value)
