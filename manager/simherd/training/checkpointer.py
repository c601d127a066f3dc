"""One behavior's state in training, and its way into checkpoints and back."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

import numpy as np

from simherd.algorithms.base import Algorithm
from simherd.checkpoints import restore
from simherd.checkpoints.behavior_files import SavedCheckpoint
from simherd.checkpoints.format import Checkpoint, detached
from simherd.checkpoints.saver import Saver, UnsavedBehavior
from simherd.diagnosis.evidence import KnownFailure
from simherd.reporting.timers import Timers
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.training.curriculum import Curriculum
from simherd.training.metrics import Scores
from simherd.training.self_play import League, SelfPlay

_NAN_IN_A_PLUGIN = (
    "Look in your plug-in for a division by 0, or a logarithm or root of 0 or less. If it has "
    "none, lower learning_rate or set `normalize: true`. Then resume from the last checkpoint."
)
_log = logging.getLogger("simherd.training.behavior")


@dataclass(kw_only=True)
class BehaviorState:
    """All that a checkpoint records of one behavior, while it is in memory."""

    name: str
    settings: BehaviorSettings
    algorithm: Algorithm
    league: League | None
    """Its snapshots and ratings, in self-play."""
    package: str | None
    """The version of Unity's ML-Agents package, which exported models must fit."""
    step: int = 0
    updates: int = 0


class Checkpointer:
    """Makes one behavior's checkpoints, saves them, and keeps the last finite one in memory.

    Call `start` before use. No method may be called while an update is running.
    """

    def __init__(
        self,
        *,
        state: BehaviorState,
        saver: Saver | None,
        scores: Scores,
        curriculum: Curriculum,
        self_play: SelfPlay,
        timers: Timers,
    ) -> None:
        """`saver` is None in inference, which writes nothing."""
        self._state = state
        self._saver = saver
        self._scores = scores
        self._curriculum = curriculum
        self._self_play = self_play
        self._timers = timers
        self._rewards_since_update: list[float] = []
        self._saved_at: object = None
        self._finally_saved_at: object = None
        # A resume after an early kill must not miss what only this command line says.
        self._must_save_soon = curriculum.has_chosen_lessons

    @property
    def is_read_only(self) -> bool:
        return self._saver is None

    @property
    def unsaved(self) -> UnsavedBehavior:
        """What `save_after_failure` has tried to write, to be written somewhere else."""
        return UnsavedBehavior(self._last_finite, self._scores.best, self._saver)

    def start(self, saved: SavedCheckpoint | None, initial: SavedCheckpoint | None) -> None:
        """Loads the behavior's own `saved` checkpoint, or else another run's `initial` weights."""
        state = self._state
        if saved:
            self._resume(saved)
        elif initial:
            restore.initialize(state.algorithm, initial, state.name, only_acts=self.is_read_only)
            self._must_save_soon = True
        if state.league and not state.league.snapshots:
            state.league.take_snapshot()
        self._last_finite = self._checkpoint()
        if self._saver:
            self._scores.best = self._saver.start(self._last_finite, saved)

    def note_rollout(self, rollout: Rollout) -> None:
        self._rewards_since_update += rollout.episodes.reward.tolist()

    def before_update(self) -> None:
        """Credits the latest episodes to the weights that are about to change."""
        self._score_last_finite()

    def after_update(self) -> None:
        """Counts the update and remembers its weights. Raises if those are not finite."""
        self._require_finite()
        self._state.updates += 1
        self._last_finite = self._checkpoint()
        self._rewards_since_update = []

    def take_early_save(self) -> bool:
        """Returns True once if the command line gave weights or lessons that are not yet saved."""
        must_save, self._must_save_soon = self._must_save_soon, False
        return must_save

    def save(self, final: bool) -> None:
        """Writes a numbered checkpoint and its model, unless a final one has the same state."""
        if not self._saver or self._position == self._finally_saved_at:
            return
        self._require_finite()
        rewards, self._last_finite = self._rewards_since_update, self._checkpoint()
        if final and rewards:  # Without any, these weights have not played yet.
            self._score_last_finite()
        with self._timers.timing("saving"):
            reward = float(np.mean(rewards)) if rewards else None
            best = self._scores.best
            self._saver.write_numbered(self._last_finite, best, reward=reward, final=final)
        self._saved_at = self._position
        self._finally_saved_at = self._position if final else None

    def save_latest(self) -> None:
        """Writes only checkpoint.pt, and only if something has changed since the last save."""
        if self._saver and self._state.step and self._position != self._saved_at:
            self._require_finite()
            self._last_finite = self._checkpoint()
            with self._timers.timing("saving"):
                self._saver.write_latest(self._last_finite, self._scores.best)
            self._saved_at = self._position

    def save_after_failure(self) -> None:
        """Saves the newest finite weights that can still be read."""
        try:
            if not self._state.algorithm.is_finite():
                self._roll_back()
            self._checkpoint()  # Only to see whether the weights can still be read.
        except Exception:  # A GPU that has failed gives nothing back, but our copy is on the CPU.
            if self._saver and self._last_finite.step:
                best = self._scores.best
                self._saver.write_numbered(self._last_finite, best, reward=None, final=True)
            return
        if self._state.step:
            self.save(final=True)

    @property
    def _position(self) -> object:
        """Changes whenever there is more to save. Ratings move even while the step does not."""
        league = self._state.league
        return self._state.step, league and [each.rating for each in league.policies]

    def _resume(self, saved: SavedCheckpoint) -> None:
        state, checkpoint = self._state, saved.checkpoint
        restore.resume(state.algorithm, saved, state.settings, only_acts=self.is_read_only)
        state.step, state.updates = checkpoint.step, checkpoint.updates
        state.algorithm.resume_at(state.step)
        _log.info("%s continues from step %d (%s).", state.name, state.step, saved.path)
        if state.league:
            state.league.load_state(checkpoint.self_play)
        self._saved_at = self._position

    def _roll_back(self) -> None:
        state, checkpoint = self._state, self._last_finite
        state.algorithm.load(checkpoint.weights, checkpoint.optimizers)
        state.step, state.updates = checkpoint.step, checkpoint.updates
        if state.league:
            state.league.snapshots.clear()
            state.league.load_state(checkpoint.self_play)

    def _score_last_finite(self) -> None:
        league = self._state.league
        self._scores.update_best(self._last_finite, league.skill if league else None)

    def _require_finite(self) -> None:
        state = self._state
        if not state.algorithm.is_finite():
            raise KnownFailure(
                "nan-action",
                f"The policy of behavior {state.name} became NaN or infinite at step {state.step}. "
                f"Its last finite weights are those of step {self._last_finite.step}.",
                _NAN_IN_A_PLUGIN if state.settings.has_plugins else None,
            )

    def _checkpoint(self) -> Checkpoint:
        state, algorithm = self._state, self._state.algorithm
        optimizers = {name: each.state() for name, each in algorithm.optimizers.items()}
        league = state.league.state() if state.league else {}
        return Checkpoint(
            behavior=state.name,
            step=state.step,
            updates=state.updates,
            spec=algorithm.actor.spec,
            trainer_type=state.settings.trainer_type,
            network_settings=state.settings.network_settings.model_dump(mode="json"),
            weights=detached(algorithm.networks.state_dict()),
            optimizers=detached(optimizers),
            lessons=dict(self._curriculum.numbers),
            self_play={"learning_team": self._self_play.learning_team} | league,
            saved_at=time.time(),
            package=state.package,
        )
