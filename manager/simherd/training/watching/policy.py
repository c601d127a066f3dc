"""Finds a policy that has stopped exploring, is stuck at its bounds, or has got worse."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from mlagents_envs.base_env import ActionSpec

from simherd.algorithms.recovery import Score
from simherd.networks.gaussians import ACTION_RANGE
from simherd.reporting.findings import Finding
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings

_FEWEST_EPISODES, _FEWEST_STEPS = 30, 256
"""In a round."""
_BETTER, _SURE = 3.0, 5.5
"""In standard errors."""
_LASTING_STEPS, _LASTING_ROUNDS = 4000, 3
_COLLAPSED_SHARE, _COLLAPSED_STD = 0.05, 0.1
_AT_ONE_BOUND, _AT_EITHER_BOUND = 0.95, 0.9
_TANH_BOUND = 0.995
_UNEXPLAINED, _UPDATES_JUDGED = 0.02, 8
_FEWEST_STEPS_FOR_THE_CRITIC, _MOST_STEPS_FOR_THE_CRITIC = 15_000, 200_000
_LOST_SHARE_OF_GAIN, _LOST_SHARE_OF_REWARD, _SHARE_OF_RUN_DOWN = 0.5, 0.25, 0.2


class PolicyWatch:
    """Compares rounds of one behavior's episodes under one lesson.

    A round is long enough for every agent to end an episode, because those that end first are no
    fair sample. A good policy may well be certain or need no critic, so those count only while the
    reward is no better than in the first round.
    """

    def __init__(
        self,
        behavior: str,
        actions: ActionSpec,
        settings: BehaviorSettings,
        *,
        is_on_policy: bool,
        is_untrained: bool,
    ) -> None:
        self._behavior = behavior
        self._actions = actions
        self._settings = settings
        self._is_on_policy = is_on_policy
        # In self-play the opponent improves too, and demonstrations make a policy certain.
        self._judges_reward = not settings.self_play and "extrinsic" in settings.reward_signals
        self._expects_gain = (
            is_untrained and self._judges_reward and not settings.behavioral_cloning
        )
        self._bound = ACTION_RANGE if is_on_policy else _TANH_BOUND
        self._steps = 0
        self._first_entropy: float | None = None
        self._explained: deque[float] = deque(maxlen=_UPDATES_JUDGED)
        self._first: Score | None = None
        self._to_beat: Score | None = None
        self._best: tuple[Score, int] | None = None
        self._since: dict[tuple[str, int], tuple[int, int]] = {}
        """For each symptom, the step from which it has held, and for how many rounds."""
        self._start_round()

    def _start_round(self) -> None:
        self._round_began = self._steps
        self._rewards: list[float] = []
        self._longest = self._agents = 0
        self._playing: set[int] = set()
        self._at_high, self._at_low = np.zeros((2, self._actions.continuous_size))

    def note_explained_variance(self, explained: float) -> None:
        self._explained.append(explained)

    def note(self, rollout: Rollout, stamp: int, step: int) -> list[Finding]:
        """Returns what it has found, if this rollout ends a round. `step` is the behavior's."""
        if self._first_entropy is None:
            self._first_entropy = float(rollout.entropy.mean())
        self._steps += len(rollout)
        episodes = rollout.episodes
        counts = rollout.stayed_to_the_end & episodes.began_under(stamp)
        self._rewards += (episodes.reward + episodes.group_reward)[counts].tolist()
        self._longest = max(self._longest, int(episodes.length.max(initial=0)))
        self._playing.update(rollout.agent.tolist())
        # Agents that return under new ids would make a round endless, so those that left go.
        self._agents = max(self._agents, len(self._playing))
        self._playing.difference_update(
            rollout.agent[~rollout.continues].tolist(), rollout.abandoned
        )
        self._at_high += (rollout.continuous >= self._bound).sum(0)
        self._at_low += (rollout.continuous <= -self._bound).sum(0)
        span = self._steps - self._round_began
        if len(self._rewards) < _FEWEST_EPISODES or span < max(
            _FEWEST_STEPS, self._agents * self._longest
        ):
            return []
        score = Score.of(self._rewards)
        self._first = self._first or score
        self._expects_gain &= not score.beats(self._first, _BETTER)
        has_risen = self._to_beat is None or score.beats(self._to_beat, _BETTER)
        self._to_beat = score if has_risen else self._to_beat
        findings = [*self._stuck_actions(span, has_risen), *self._fall(score, step)]
        if self._expects_gain and self._is_on_policy:
            findings += [*self._collapsed_entropy(rollout, score, step), *self._idle_critic(step)]
        self._start_round()
        return findings

    def _lasts(self, symptom: tuple[str, int], holds: bool, steps: float = _LASTING_STEPS) -> bool:
        if not holds:
            self._since.pop(symptom, None)
            return False
        since, rounds = self._since.get(symptom, (self._steps, 0))
        self._since[symptom] = since, rounds + 1
        return rounds + 1 >= _LASTING_ROUNDS and self._steps - since >= steps

    def _stuck_actions(self, steps: int, has_risen: bool) -> Iterator[Finding]:
        highs, lows = (self._at_high / steps).tolist(), (self._at_low / steps).tolist()
        for index, (high, low) in enumerate(zip(highs, lows, strict=True)):
            is_at_one = max(high, low) >= _AT_ONE_BOUND and not has_risen
            # Full force one way or the other is often the best control.
            is_at_either = self._expects_gain and high + low >= _AT_EITHER_BOUND
            if self._lasts(("bound", index), is_at_one or is_at_either):
                where = "-1 or 1" if not is_at_one else "1" if high > low else "-1"
                yield Finding(
                    "action-at-bound",
                    self._behavior,
                    f"continuous action {index} is stuck at its bound. It is {where} in "
                    f"{high + low:.0%} of the steps, and the reward does not rise.",
                    "If the agent needs more force that way, multiply the action by more in "
                    "OnActionReceived. Otherwise lower learning_rate, and set `normalize: true`.",
                    subject=f"continuous action {index}",
                )

    def _collapsed_entropy(self, rollout: Rollout, score: Score, step: int) -> Iterator[Finding]:
        assert self._first_entropy is not None
        first, entropy = self._first_entropy, float(rollout.entropy.mean())
        lost = (1 - _COLLAPSED_SHARE) * first
        if self._actions.continuous_size:  # A Gaussian's entropy is the log of its width.
            of_branches = sum(map(math.log, self._actions.discrete_branches))
            lost = (1 - _COLLAPSED_SHARE) * of_branches - math.log(_COLLAPSED_STD)
        began = self._since.get(("entropy", 0), (self._steps, 0))[0]
        is_early = step - (self._steps - began) <= self._settings.max_steps / 2
        if self._lasts(("entropy", 0), lost > 0 and first - entropy >= lost) and is_early:
            yield Finding(
                "entropy-collapse",
                self._behavior,
                f"its entropy has collapsed early, from {first:.3g} to {entropy:.3g} by step "
                f"{step:,}, while the mean reward ({score.mean:.4g}) has not risen. The agent has "
                "stopped trying other actions.",
                "Raise beta or lower learning_rate, and start anew. Check that no penalty makes "
                "doing nothing the safest choice.",
            )

    def _idle_critic(self, step: int) -> Iterator[Finding]:
        patience = min(self._settings.max_steps / 2, _MOST_STEPS_FOR_THE_CRITIC)
        has_waited = self._steps >= max(patience, _FEWEST_STEPS_FOR_THE_CRITIC)
        is_judged = has_waited and len(self._explained) == _UPDATES_JUDGED
        if is_judged and (explained := fmean(self._explained)) < _UNEXPLAINED:
            yield Finding(
                "critic-explains-nothing",
                self._behavior,
                f"its critic explains nothing. Policy/Explained Variance was {explained:.2f} "
                f"over the last {_UPDATES_JUDGED} updates, and the reward has not risen in "
                f"{step:,} steps.",
                "Add in CollectObservations what the reward depends on, such as the target's "
                "position and the agent's velocity. If that is there, check that learning_rate is "
                "not far from 3e-4, and set `normalize: true`.",
            )

    def _fall(self, score: Score, step: int) -> Iterator[Finding]:
        assert self._first
        if not self._best or score.mean > self._best[0].mean:
            self._best = score, step
        best, best_step = self._best
        gain = best.mean - self._first.mean
        loss = max(_LOST_SHARE_OF_GAIN * gain, _LOST_SHARE_OF_REWARD * abs(best.mean))
        is_down = self._judges_reward and best.beats(score, _SURE, at_least=loss)
        if self._lasts(("fall", 0), is_down, max(_LASTING_STEPS, _SHARE_OF_RUN_DOWN * self._steps)):
            yield Finding(
                "reward-fell",
                self._behavior,
                f"its mean reward fell from {best.mean:.4g} at step {best_step:,} to "
                f"{score.mean:.4g}, and has stayed down until step {step:,}.",
                "Resume from a checkpoint before the fall (--resume-step), with a lower "
                "learning_rate. The run's best model is kept either way. Check that "
                "OnEpisodeBegin resets everything, so that the scene does not drift.",
            )
