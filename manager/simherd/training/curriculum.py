"""Which lesson each environment parameter is at, and how its value reaches the simulators."""

from __future__ import annotations

import logging
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Mapping

from simherd.reporting.stats import robust_mean
from simherd.rollouts.rollout import Rollout
from simherd.settings import RunSettings
from simherd.settings.parameters import (
    CompletionCriteria,
    ConstantParameters,
    GaussianParameters,
    Lesson,
    Sampler,
    UniformParameters,
)
from simherd.side_channels import EnvironmentParametersChannel

_SMOOTHING = 0.25
_EARLIER_EPISODES = 100
"""This many episodes are kept beyond `min_lesson_length`, to tell what is an outlier."""
_log = logging.getLogger(__name__)


class Curriculum:
    """Keeps the lesson of each environment parameter, and the rewards that complete it."""

    def __init__(self, settings: RunSettings) -> None:
        parameters = settings.environment_parameters or {}
        self._lessons = {name: parameter.curriculum for name, parameter in parameters.items()}
        self._chosen = settings.simherd.lessons
        self._chosen_only_for_a_new_run = settings.simherd.resume_if_exists
        self.has_chosen_lessons = bool(self._chosen)
        self.numbers = dict.fromkeys(self._lessons, 0) | self._chosen
        self._smoothed = dict.fromkeys(self._lessons, 0.0)
        self._warned_of: set[str] = set()
        self._stamps: dict[tuple[int, ...], int] = {}
        self._with_own_rewards: set[str] = set()
        self._measures_group: dict[str, bool] = {}
        """Whether its lessons go by group rewards, for each behavior that has had one."""
        self._lengths: dict[str, int] = {}
        for lessons in self._lessons.values():
            for criteria in filter(None, (lesson.completion_criteria for lesson in lessons[:-1])):
                kept = self._lengths.get(criteria.behavior_name, 1)
                self._lengths[criteria.behavior_name] = max(kept, criteria.min_lesson_length)
        self._rewards: dict[str, deque[float]] = {
            name: deque(maxlen=length + _EARLIER_EPISODES) for name, length in self._lengths.items()
        }

    @property
    def stamp(self) -> int:
        """The value of `Episodes.lesson` for an episode that begins under the present lessons."""
        numbers = tuple(self.numbers.values())
        if numbers not in self._stamps:
            self._stamps[numbers] = stamp_of(self.samplers)
        return self._stamps[numbers]

    @property
    def samplers(self) -> dict[str, Sampler]:
        return {name: lesson.value for name, lesson in self._current().items()}

    @property
    def has_lessons(self) -> bool:
        return any(len(lessons) > 1 for lessons in self._lessons.values())

    @property
    def is_complete(self) -> bool:
        return not self._open_criteria()

    @property
    def lesson_names(self) -> dict[str, str]:
        return {
            name: f"{lesson.name} ({self.numbers[name] + 1} of {len(self._lessons[name])})"
            for name, lesson in self._current().items()
            if len(self._lessons[name]) > 1
        }

    @property
    def lesson(self) -> str | None:
        """The present lessons in words, for the report of a failure."""
        current = self._current().items()
        named = [f"{each.name} of {name}" for name, each in current if len(self._lessons[name]) > 1]
        return ", ".join(named) or None

    def waits_for(self, behavior: str) -> bool:
        """Whether some present lesson ends by what this behavior achieves."""
        return bool(self.lessons_waiting_for(behavior))

    def lessons_waiting_for(self, behavior: str) -> dict[str, Lesson]:
        return {
            name: self._lessons[name][self.numbers[name]]
            for name, criteria in self._open_criteria().items()
            if criteria.behavior_name == behavior
        }

    def resume(self, saved: Mapping[str, int]) -> None:
        """Takes the lesson numbers from a checkpoint, except those that `--lesson` has chosen."""
        for name, lessons in self._lessons.items():
            if len(lessons) == 1:
                continue
            if name in self._chosen:
                if not (self._chosen_only_for_a_new_run and name in saved):
                    continue
                _log.info("--lesson %s has served: --resume-if-exists keeps the run's own.", name)
            if name not in saved:
                _log.warning(
                    "The run has no record of the lesson that %s was at, so it starts at the "
                    "first. To choose one: --lesson %s=N",
                    name,
                    name,
                )
            elif saved[name] >= len(lessons):
                _log.warning(
                    "%s was at lesson %d, which is gone; taking the last.", name, saved[name]
                )
            self.numbers[name] = max(0, min(saved.get(name, 0), len(lessons) - 1))

    def warn_of_absent(self, present: Collection[str]) -> None:
        for name, criteria in self._open_criteria().items():
            if criteria.behavior_name not in (*present, *self._warned_of):
                self._warned_of.add(criteria.behavior_name)
                _log.warning(
                    "The lesson of %s waits for behavior %r, but so far there is only %s.",
                    name,
                    criteria.behavior,
                    ", ".join(present),
                )

    def announce(self) -> None:
        for name, lesson in self._current().items():
            if len(self._lessons[name]) > 1:
                _announce(name, lesson)

    def note_rollout(self, behavior: str, rollout: Rollout) -> None:
        """Keeps the rewards of the episodes that began under the present lessons."""
        if behavior not in self._rewards:
            return
        episodes = rollout.episodes
        rewards, counts = episodes.reward, episodes.began_under(self.stamp)
        self._choose_measure(behavior, rollout)
        if self._measures_group.get(behavior):
            rewards, counts = episodes.group_reward, counts & rollout.stayed_to_the_end
        self.note_episodes(behavior, rewards[counts].tolist())

    def note_episodes(self, behavior: str, rewards: Iterable[float]) -> None:
        if behavior in self._rewards:
            self._rewards[behavior].extend(rewards)

    def advance(self, progress: Mapping[str, float], simulator_steps: float) -> tuple[bool, bool]:
        """Moves each parameter on by at most one lesson.

        Returns whether any has moved, and whether that requires a reset.
        """
        moved = needs_reset = False
        for name, criteria in self._open_criteria().items():
            if self._is_met(name, criteria, progress, simulator_steps):
                self.numbers[name] += 1
                moved, needs_reset = True, needs_reset or criteria.require_reset
                _announce(name, self._lessons[name][self.numbers[name]])
        return moved, needs_reset

    def forget_episodes(self) -> None:
        """Drops the kept rewards. Call it after a lesson has changed."""
        for rewards in self._rewards.values():
            rewards.clear()

    def _choose_measure(self, behavior: str, rollout: Rollout) -> None:
        """Goes by agents' own rewards as ML-Agents does, or by group rewards if those are all 0."""
        if rollout.reward.any():
            self._with_own_rewards.add(behavior)
        if behavior not in self._measures_group and not rollout.group_reward.any():
            return
        measures_group = behavior not in self._with_own_rewards
        if self._measures_group.get(behavior) is measures_group:
            return
        if self._measures_group.get(behavior):
            self._rewards[behavior].clear()
        self._measures_group[behavior] = measures_group
        waiting = ", ".join(
            name
            for name, lessons in self._lessons.items()
            if any(_needs_reward_of(behavior, lesson) for lesson in lessons[:-1])
        )
        if waiting and measures_group:
            _log.warning(
                "Behavior %s has had only group rewards, so the lessons of %s go by those.",
                behavior,
                waiting,
            )
        elif waiting:
            _log.warning(
                "The lessons of %s go by the own rewards of behavior %s, and leave out its group "
                "rewards. Choose their thresholds for that, or use `measure: progress`.",
                waiting,
                behavior,
            )

    def _current(self) -> dict[str, Lesson]:
        return {name: self._lessons[name][number] for name, number in self.numbers.items()}

    def _open_criteria(self) -> dict[str, CompletionCriteria]:
        return {
            name: lesson.completion_criteria
            for name, lesson in self._current().items()
            if lesson.completion_criteria and self.numbers[name] < len(self._lessons[name]) - 1
        }

    def _is_met(
        self, name: str, criteria: CompletionCriteria, progress: Mapping[str, float], steps: float
    ) -> bool:
        rewards = self._rewards[criteria.behavior_name]
        if criteria.behavior_name not in progress or len(rewards) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress[criteria.behavior_name] > criteria.threshold
        if not rewards:
            return False
        kept, length = list(rewards), self._lengths[criteria.behavior_name]
        # The threshold shows the scale, even for a lesson's first episode.
        measure = robust_mean(
            kept[-length:],
            earlier=[criteria.threshold, *kept[:-length]],
            in_groups=self._measures_group.get(criteria.behavior_name, False),
        )
        if criteria.signal_smoothing:
            # ML-Agents smooths at every simulator step; this is all of those steps at once.
            measure += (self._smoothed[name] - measure) * _SMOOTHING**steps
            self._smoothed[name] = measure
        return measure > criteria.threshold


def _needs_reward_of(behavior: str, lesson: Lesson) -> bool:
    criteria = lesson.completion_criteria
    return bool(criteria and criteria.measure == "reward" and criteria.behavior_name == behavior)


def _announce(name: str, lesson: Lesson) -> None:
    values = lesson.value.sampler_parameters.model_dump(exclude={"seed"})
    described = ", ".join(f"{key} {value}" for key, value in values.items())
    _log.info("Parameter %r is in lesson %r: %s.", name, lesson.name, described)


def stamp_of(samplers: Mapping[str, Sampler]) -> int:
    """Returns a number for these parameters, on which the trainer and all collectors agree."""
    described = sorted(f"{name!r}{each.model_dump_json()}" for name, each in samplers.items())
    return zlib.crc32("".join(described).encode())


class ParameterSender:
    """Sends the environment parameters to the simulators, starting with each one's first lesson."""

    def __init__(self, settings: RunSettings, run_seed: int) -> None:
        self.channel = EnvironmentParametersChannel()
        given = settings.environment_parameters or {}
        self._seeds = {name: run_seed + index for index, name in enumerate(given)}
        self._sent: dict[str, Sampler] = {}
        self.send({name: parameter.curriculum[0].value for name, parameter in given.items()})

    def send(self, samplers: Mapping[str, Sampler]) -> None:
        """Sends the samplers that have changed. One that is sent again would repeat its values."""
        for name, sampler in samplers.items():
            if self._sent.get(name) != sampler:
                self._sent[name] = sampler
                self._send(name, sampler)
        self.stamp = stamp_of(self._sent)

    def _send(self, name: str, sampler: Sampler) -> None:
        given, channel = sampler.sampler_parameters, self.channel
        seed = self._seeds[name] if given.seed == -1 else given.seed
        if isinstance(given, ConstantParameters):
            channel.set_float_parameter(name, given.value)
        elif isinstance(given, UniformParameters):
            channel.set_uniform_sampler_parameters(name, given.min_value, given.max_value, seed)
        elif isinstance(given, GaussianParameters):
            channel.set_gaussian_sampler_parameters(name, given.mean, given.st_dev, seed)
        else:
            channel.set_multirangeuniform_sampler_parameters(name, given.intervals, seed)
