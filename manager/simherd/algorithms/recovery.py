"""`recover`: notices from the episodes' rewards that learning has stalled or collapsed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from simherd.rollouts.rollout import Rollout

_FEWEST_EPISODES = 30
_TRIMMED = 0.05
"""This share of the highest and of the lowest rewards is capped, since they may be glitches."""
_SURE = 5.5
"""In standard errors. A run is looked at hundreds of times, and must not cry wolf."""
_LOST_SHARE_OF_GAIN, _LOST_SHARE_OF_REWARD = 0.5, 0.25
_CUT, _REGAIN = 0.5, 1.1
_FEWEST_STALLED_ROUNDS, _FEWEST_STALLED_UPDATES = 3, 20
_RELIABLE_SPREAD, _TOLERATED_WEAR = 0.02, 0.01
"""Both are shares of all that the run has gained."""
_MOST_RETURNS_IN_A_ROW = 3
_LAST_EXPLORING = 0.75
"""Of `max_steps`. The rest of a run is for settling."""
_LEAST_EXPLORING_BETA, _EXPLORING_BETA_FACTOR = 0.05, 4


class Score(NamedTuple):
    """The mean reward of one round of episodes."""

    mean: float
    error: float
    spread: float
    with_failures: float
    """The mean in which even rare low rewards count in full."""

    @classmethod
    def of(cls, rewards: Sequence[float]) -> Score:
        capped = np.clip(rewards, *np.quantile(rewards, [_TRIMMED, 1 - _TRIMMED]))
        spread = float(capped.std())
        with_failures = float(np.minimum(rewards, capped).mean())
        return cls(float(capped.mean()), spread / math.sqrt(len(capped)), spread, with_failures)

    def beats(self, other: Score, errors: float, at_least: float = 0.0) -> bool:
        return self.mean - other.mean > max(errors * math.hypot(self.error, other.error), at_least)


class _Snapshot(NamedTuple):
    """The weights with which a round of episodes began."""

    step: int
    weights: list[dict[str, Tensor]]


class Recovery:
    """Goes back to earlier weights after a collapse, and explores more during a stall.

    It compares rounds of episodes. A round is long enough for every agent to end one, because the
    episodes that end first are no fair sample. A new lesson starts the comparison afresh.
    """

    def __init__(self, networks: Sequence[nn.Module], max_steps: int) -> None:
        self.rate_share = 1.0
        """The share of the learning rate to use."""
        self.is_exploring = False
        self._networks = networks
        self._last_exploring = _LAST_EXPLORING * max_steps
        self._lesson = 0
        self._start_lesson()

    def _start_lesson(self) -> None:
        self._rewards: list[float] = []
        self._agents: set[int] = set()
        self._longest = self._lesson_began = 0
        self._round_start: _Snapshot | None = None
        self._first: Score | None = None
        self._to_beat: Score | None = None
        self._best: tuple[Score, _Snapshot] | None = None
        self._reliable: tuple[Score, _Snapshot] | None = None
        self._returns_in_a_row = 0
        self._restart_patience(0)

    def beta(self, usual: float) -> float:
        raised = max(_EXPLORING_BETA_FACTOR * usual, _LEAST_EXPLORING_BETA)
        return raised if self.is_exploring else usual

    def lambd(self, usual: float) -> float:
        """A stalled critic may hide the way on, so rewards then count from twice as far ahead."""
        return (1 + usual) / 2 if self.is_exploring else usual

    def note(self, rollout: Rollout) -> None:
        episodes = rollout.episodes
        if episodes.lesson is not None and episodes.lesson.max(initial=0) > self._lesson:
            self._lesson = int(episodes.lesson.max())
            self._start_lesson()
        counts = rollout.stayed_to_the_end & episodes.began_under(self._lesson)
        self._rewards += (episodes.reward + episodes.group_reward)[counts].tolist()
        self._longest = max(self._longest, int(episodes.length.max(initial=0)))
        self._agents.update(rollout.agent.tolist())

    def after_update(self, step: int) -> str | None:
        """Acts if a round has ended. Returns what to tell the user, after the behavior's name."""
        start, agents, self._agents = self._round_start, len(self._agents), set()
        self._updates_waited += 1
        if not start:
            self._round_start, self._lesson_began = self._snapshot(step), step
            self._restart_patience(step)
        if not start or len(self._rewards) < _FEWEST_EPISODES:
            return None
        if step - start.step < agents * self._longest:
            return None
        score, self._rewards, self._longest = Score.of(self._rewards), [], 0
        self._first = self._first or score
        self._note_if_reliable(score, start, gain=score.mean - self._first.mean)
        notice = self._undo_collapse(score, step) or self._watch_for_stall(score, step)
        if not notice and (not self._best or score.mean > self._best[0].mean):
            self._best = score, start
        self._round_start = self._snapshot(step)
        return notice

    def _undo_collapse(self, score: Score, step: int) -> str | None:
        self.rate_share = min(1.0, self.rate_share * _REGAIN)
        if not self._best or not self._first:
            return None
        best, snapshot = self._best
        gain = best.mean - self._first.mean
        loss = max(_LOST_SHARE_OF_GAIN * gain, _LOST_SHARE_OF_REWARD * abs(best.mean))
        if not best.beats(score, _SURE, at_least=loss):
            return None
        self._restore(snapshot)
        self.rate_share *= _CUT
        # The game may have become harder. Then those weights score no better, and must not return.
        self._best = self._to_beat = self._reliable = None
        self._restart_patience(step)
        return (
            f"fell from a mean reward of {best.mean:.4g} to {score.mean:.4g}. It goes back to its "
            f"weights of step {snapshot.step}, and learns at half the rate for a while."
        )

    def _watch_for_stall(self, score: Score, step: int) -> str | None:
        self._rounds_waited += 1
        if not self._to_beat or score.beats(self._to_beat, 1.0):
            self._to_beat = score
            self._restart_patience(step)
        has_waited = (
            self._rounds_waited >= _FEWEST_STALLED_ROUNDS
            and self._updates_waited >= _FEWEST_STALLED_UPDATES
            and 2 * (step - self._waiting_since) >= self._waiting_since - self._lesson_began
        )
        if step >= self._last_exploring or (has_waited and self.is_exploring):
            self._restart_patience(step)
            return self._return_to_reliable(score)
        if has_waited:
            self._restart_patience(step)
            self.is_exploring = True
            return (
                f"has not got past a mean reward of {self._to_beat.mean:.4g}. It explores more for "
                "a while, in case it can do better."
            )
        return None

    def _note_if_reliable(self, score: Score, start: _Snapshot, gain: float) -> None:
        """A policy with uneven rewards may still be learning slowly, and is never gone back to."""
        is_as_good = not self._reliable or score.with_failures >= self._reliable[0].with_failures
        if is_as_good and score.spread < _RELIABLE_SPREAD * gain:
            self._reliable = score, start

    def _return_to_reliable(self, score: Score) -> str | None:
        """Once a task is solved, advantages are mostly noise, and updates wear the policy down."""
        if not self._reliable or not self._first:
            return None
        reliable, snapshot = self._reliable
        tolerance = _TOLERATED_WEAR * (reliable.mean - self._first.mean)
        if score.with_failures >= reliable.with_failures - tolerance:
            self._returns_in_a_row = 0
            return None
        self._restore(snapshot)
        self.rate_share *= _CUT
        self._returns_in_a_row += 1
        if self._returns_in_a_row == _MOST_RETURNS_IN_A_ROW:  # The game has become harder.
            self._reliable, self._returns_in_a_row = None, 0
        return f"did better with its weights of step {snapshot.step}, and goes back to those."

    def _restart_patience(self, step: int) -> None:
        self.is_exploring = False
        self._waiting_since, self._rounds_waited, self._updates_waited = step, 0, 0

    def _restore(self, snapshot: _Snapshot) -> None:
        for network, weights in zip(self._networks, snapshot.weights, strict=True):
            network.load_state_dict(weights)

    def _snapshot(self, step: int) -> _Snapshot:
        states = (network.state_dict() for network in self._networks)
        return _Snapshot(step, [{key: each.clone() for key, each in own.items()} for own in states])
