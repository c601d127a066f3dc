"""Keeps huge finite values from the networks, and tells exploding physics from a large scene.

Each input has an accepted magnitude. A value far beyond that is capped, which leaves time to see
what it is. If it keeps growing, the physics has exploded, and the simulator is at fault. If it
stays or comes back, it belongs to the scene, and is accepted.

The trainer does this, and not the herd: a finite value harms only what learns from it,
and what is usual in a scene must outlast the restart of a simulator.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mlagents_envs.base_env import DecisionSteps, TerminalSteps

from simherd.algorithms.input_units import LARGE
from simherd.networks.actor_critic import Actor
from simherd.networks.normalizer import RunningMoments
from simherd.networks.outliers import SENTINEL
from simherd.specs import Array, describe_sensor

_RECORD = 2.0
"""A value is followed from this multiple of the accepted magnitude, and of its last record."""
_CAP, _CAP_IF_EXPONENTIAL = 100.0, 16.0
"""As multiples of the accepted magnitude, which is at least 1."""
_SETTLING_STEPS = 32
"""A value that sets no record for this many steps of its simulator has stopped growing."""
_EXPLODED, _MOST_FOR_ONE_JUMP = 9.0, 3.0
"""In powers of ten. One jump, as to a sentinel, is no explosion, however far it goes."""
_SIGHTINGS_OF_AN_OBSERVATION, _SIGHTINGS_OF_A_REWARD = 16, 2
_WORTH_A_WARNING = 1e6
_LARGEST_UNSCALED = 4e9
"""The limit for an input that is not normalized. Beyond it, a gradient's square overflows.

It is a multiple of the first size for a vector's input that is `LARGE` from the start, since the
algorithm scales the weights that read such an input.
"""
_MOST_FOR_A_SHORT_CLIMB = 1e4
"""As a multiple of the accepted magnitude. A fall or a chain of bonuses may well go so far."""
_ORDINARY_REWARD, _ABSURD_REWARD, _UNLEARNABLE_REWARD = 1e9, 1e15, 1e21
_FEWEST_AGENTS_TO_AGREE = 3
_log = logging.getLogger(__name__)


class Explosion(Exception):
    """Raised when the value in one `row` of a simulator's step has exploded."""

    def __init__(self, row: int, summary: str) -> None:
        super().__init__(summary)
        self.row = row
        self.summary = summary


@dataclass(frozen=True)
class Capped:
    """What capping has found in each row of a step."""

    withheld: Array
    """[rows, 2]: what was taken off the own and the group reward."""
    is_exploding: Array
    """Whether the steps that led here should not be learned from."""


@dataclass
class _Rise:
    """The history of one input of one simulator, since it left its accepted magnitude."""

    start: float
    record: float
    record_step: int
    follows_first_step: bool
    """If so, the magnitude that was accepted at first may have been part of this rise."""
    growth: float = 0.0
    records: int = 0
    steps_to_double: int = 0
    is_exponential: bool = False
    sightings: int = 0
    """Steps with a value near the record."""
    last_step: int = -1

    @property
    def has_climbed(self) -> bool:
        """Whether it has grown a hundredfold, and not in a jump or two."""
        return self.records > 2 and self.growth > 2

    @property
    def was_cut_short(self) -> bool:
        """Whether it climbed and then was gone, as an explosion that its episode's end stops."""
        return self.has_climbed and self.sightings < _SETTLING_STEPS // 4

    def note(self, size: float, step: int) -> None:
        if size > _RECORD * self.record:
            self.growth += min(math.log10(size / self.record), _MOST_FOR_ONE_JUMP)
            self.records += 1
            before, self.steps_to_double = self.steps_to_double, step - self.record_step
            self.is_exponential = self.records > 2 and self.steps_to_double <= 1.5 * before
            self.record, self.record_step, self.sightings = size, step, 0
        if size > self.record / _CAP and (step != self.last_step or not self.sightings):
            self.sightings, self.last_step = self.sightings + 1, step


class _Magnitudes:
    """Keeps the accepted magnitude of each input of one sensor or reward, and caps outliers.

    An input is a reward, an index of a vector, a feature of entities, or a whole image.
    """

    def __init__(self, label: str, steps: Counter[int], is_reward: bool, is_scaled: bool) -> None:
        self.label = label
        self.accepted = np.zeros(0)
        self._steps = steps
        self._is_reward = is_reward
        self._is_scaled = is_scaled
        self._largest = np.zeros(0)
        """By input, the most that can be accepted."""
        self._has_been_zero = np.zeros(0, np.bool_)
        """By input, whether it has been nothing else so far, in the first steps."""
        self._awaits_first_sizes = False
        self._watch_above = np.zeros(1, np.float32)
        self._watch_first_above = 0.0
        self._rises: dict[int, dict[int, _Rise]] = {}
        """By input and worker."""
        self._sightings: dict[int, tuple[int, float]] = {}
        """By input: how often it has been over its cap, and the smallest record of those times."""
        self._first_step = (-1, 0)
        """The worker that sent the first values, and its step count at that time."""
        self._warned: set[str] = set()

    def is_usual(self, values: Array) -> bool:
        if self._is_reward:  # On so few values, Python is quicker than NumPy.
            rewards, limit = values.tolist(), self._watch_first_above
            return math.hypot(*rewards) <= limit or bool(max(map(abs, rewards)) <= limit)
        if self._awaits_first_sizes or not self.accepted.size:
            return not values.size
        if values.ndim == 4:  # Without a copy of the images.
            return bool(max(values.max(), -values.min()) <= self._watch_first_above)
        return b"\1" not in (np.abs(values) > self._watch_above).tobytes()  # Quicker than `any`.

    def cap(self, values: Array, worker: int, agents: Array) -> Array:
        """Changes `values`, which have a row for each of `agents`, or raises an `Explosion`.

        Returns which rows are all but sure to be exploding.
        """
        is_exploding = np.zeros(len(values), np.bool_)
        by_input = values[..., None] if values.ndim in (1, 4) else values
        sizes = np.abs(by_input).reshape(len(values), -1, by_input.shape[-1]).max(1)
        step = self._steps[worker]
        if not self.accepted.size:
            self._first_step = worker, step
            self._start(sizes.shape[1])
        if self._awaits_first_sizes:
            self._accept_first_sizes(sizes, is_vector=values.ndim == 2)
        largest = sizes.max(0)
        for index in np.flatnonzero(largest > self._watch_above).tolist():
            size = float(largest[index])
            self._settle(index)
            if size <= _RECORD * (accepted := float(self.accepted[index])):
                continue
            rises = self._rises.setdefault(index, {})
            if not (rise := rises.get(worker)):
                first_worker, first_step = self._first_step
                is_early = worker == first_worker and step - first_step <= _SETTLING_STEPS
                rise = rises[worker] = _Rise(size, accepted, step, is_early)
            rise.note(size, step)
            if rise.growth >= _EXPLODED:
                if rise.follows_first_step:
                    self._accept(index, 1.0)
                    self._largest[index] = math.inf if self._is_scaled else _LARGEST_UNSCALED
                row, sent = self.describe(values, agents, index)
                raise Explosion(row, f"{sent}, which had kept growing from {rise.start:.3g}.")
            cap = accepted * (_CAP_IF_EXPONENTIAL if rise.is_exponential else _CAP)
            if size > cap:
                if size > _WORTH_A_WARNING * accepted:
                    self._warn_of_cap(self.describe(values, agents, index)[1], size, index)
                # Even at the cap, a wild value does harm. But a rare reward may be what matters.
                is_wild = rise.has_climbed or (size > _CAP * cap and not self._is_reward)
                limit = accepted if is_wild else cap
                column = by_input[..., index]
                is_over = np.abs(column) > cap
                column[is_over] = np.copysign(limit, column[is_over])
                if rise.is_exponential:
                    is_exploding |= sizes[:, index] > cap
        return is_exploding

    def forget(self, worker: int) -> None:
        for rises in self._rises.values():
            rises.pop(worker, None)

    def describe(self, values: Array, agents: Array, index: int) -> tuple[int, str]:
        """The row with the largest value of this input, and who sent what there."""
        has_inputs = values.ndim in (2, 3)
        column = values[..., index] if has_inputs else values
        row, *place = np.unravel_index(np.abs(column).argmax(), column.shape)
        value = column[(row, *place)]
        indices = ", ".join(map(str, [*place, index] if has_inputs else place))
        where = f"at index {indices} of" if indices else "as"
        return int(row), f"Agent {agents[row]} sent {value:.3g} {where} {self.label}"

    def _start(self, inputs: int) -> None:
        self.accepted = np.ones(inputs)
        self._largest = np.full(inputs, math.inf if self._is_scaled else _LARGEST_UNSCALED)
        self._watch_above = np.full(inputs, _RECORD, np.float32)
        self._watch_first_above = _RECORD
        self._has_been_zero = np.ones(inputs, np.bool_)
        self._awaits_first_sizes = True

    def _accept_first_sizes(self, sizes: Array, is_vector: bool) -> None:
        """Accepts what most agents send at first. A vector's input may begin with zeros.

        The algorithm takes its units from the first steps, so it must see those uncapped.
        """
        if len(sizes) >= _FEWEST_AGENTS_TO_AGREE or not self._is_reward:
            typical = np.sort(sizes, 0)[(len(sizes) - 1) // 2]
            for index in np.flatnonzero(self._has_been_zero & (typical > 1)).tolist():
                size = float(typical[index])
                if is_vector and not self._is_scaled and LARGE < size < SENTINEL:
                    self._largest[index] = min(_LARGEST_UNSCALED * size, SENTINEL)
                self._accept(index, size)
            self._has_been_zero &= typical == 0
        is_early = max(self._steps.values(), default=0) - self._first_step[1] < _SETTLING_STEPS
        self._awaits_first_sizes = is_vector and is_early and bool(self._has_been_zero.any())

    def _settle(self, index: int) -> None:
        """Decides, for each rise that has stopped, whether its level is accepted from now on."""
        rises = self._rises.get(index, {})
        needed = _SIGHTINGS_OF_A_REWARD if self._is_reward else _SIGHTINGS_OF_AN_OBSERVATION
        for worker, rise in list(rises.items()):
            if self._steps[worker] - rise.record_step <= _SETTLING_STEPS:
                continue
            del rises[worker]
            level = rise.record
            if level > _CAP * self.accepted[index]:
                if rise.was_cut_short and level > _MOST_FOR_A_SHORT_CLIMB * self.accepted[index]:
                    self._warn_once(
                        "cut short",
                        f"In {self.label}, a value shot up to {level:.3g} and was gone, as when "
                        "physics explodes. Training caps such values, and may drop the steps that "
                        "led to them. If they belong to the scene, scale them down there.",
                    )
                    continue
                count, smallest = self._sightings.pop(index, (0, math.inf))
                count += rise.sightings + (rise.records if rise.was_cut_short else 0)
                level = min(smallest, level)
                if count < needed:
                    self._sightings[index] = count, level
                    continue
            if level > self.accepted[index]:
                self._accept(index, level)

    def _accept(self, index: int, level: float) -> None:
        if level > self._largest[index]:
            return
        self.accepted[index] = level
        self._watch_above[index] = min(_RECORD * level, float(np.finfo(np.float32).max))
        self._watch_first_above = float(self._watch_above[0])
        if level > _WORTH_A_WARNING and self._largest[index] == _LARGEST_UNSCALED:
            self._warn_once(
                "unscaled",
                f"In {self.label}, values reach {level:.3g} and are not normalized. A network "
                "learns little from those. Scale them down in the scene, or for a vector set "
                "`normalize: true`.",
            )

    def _warn_of_cap(self, sent: str, size: float, index: int) -> None:
        if size > self._largest[index]:
            self._warn_once(
                "too large",
                f"{sent}. No network can take that unless it is normalized, so training caps such "
                "values. The exported model does not: limit them in the scene, or for a vector "
                "set `normalize: true`.",
            )
        else:
            self._warn_once(
                "outlier",
                f"{sent}, far beyond its usual values. Training caps such values unless they "
                "keep coming.",
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", text)


class ExplosionGuard:
    """Checks what one behavior's agents send, over all simulators and their replacements."""

    def __init__(self, behavior: str, actor: Actor, steps: Counter[int]) -> None:
        """`steps` holds the number of steps of each worker, which the caller keeps up to date."""
        self._sensors = [
            _Magnitudes(
                f"behavior {behavior}, {describe_sensor(index, sensor.name)}",
                steps,
                is_reward=False,
                is_scaled=isinstance(actor.normalizer.sensors[index], RunningMoments),
            )
            for index, sensor in enumerate(actor.spec.observation_specs)
        ]
        self._rewards = [
            _Magnitudes(f"the {kind} in behavior {behavior}", steps, is_reward=True, is_scaled=True)
            for kind in ("reward", "group reward")
        ]
        self._has_ordinary_rewards = False

    def is_usual(self, observations: Sequence[Array], reward: Array, group_reward: Array) -> bool:
        """Quickly checks any number of workers' rows. If it fails, call `cap` for each worker."""
        for magnitudes, values in zip(self._sensors, observations, strict=True):
            if values.itemsize > 1 and not magnitudes.is_usual(values):  # Not bytes of a PNG.
                return False
        own, group = self._rewards
        return own.is_usual(reward) and group.is_usual(group_reward)

    def cap(self, worker: int, steps: DecisionSteps | TerminalSteps) -> Capped:
        """Caps the outliers in `steps` in place, or raises an `Explosion`."""
        is_exploding = np.zeros(len(steps), np.bool_)
        for magnitudes, values in zip(self._sensors, steps.obs, strict=True):
            if values.itemsize > 1 and not magnitudes.is_usual(values):
                is_exploding |= magnitudes.cap(values, worker, steps.agent_id)
        rewards = (steps.reward, steps.group_reward)
        sent = np.stack(rewards, 1, dtype=np.float64)
        self._has_ordinary_rewards |= bool(((sent != 0) & (np.abs(sent) < _ORDINARY_REWARD)).any())
        for magnitudes, values in zip(self._rewards, rewards, strict=True):
            if not magnitudes.is_usual(values):
                if self._has_ordinary_rewards or magnitudes.accepted.size:
                    self._refuse_absurd(magnitudes, values, steps.agent_id)
                is_exploding |= magnitudes.cap(values, worker, steps.agent_id)
        return Capped(sent - np.stack(rewards, 1), is_exploding)

    def forget(self, worker: int) -> None:
        """Drops the rises of a simulator that has exited, since its last values prove nothing."""
        for magnitudes in (*self._sensors, *self._rewards):
            magnitudes.forget(worker)

    def _refuse_absurd(self, magnitudes: _Magnitudes, rewards: Array, agents: Array) -> None:
        """Raises at a reward that no scene pays on purpose, without waiting for it to grow."""
        usual = max(each.accepted.max(initial=1) for each in self._rewards)
        limit = _ABSURD_REWARD if self._has_ordinary_rewards else _UNLEARNABLE_REWARD
        if float(np.abs(rewards).max()) > max(limit, _WORTH_A_WARNING * usual):
            row, sent = magnitudes.describe(rewards, agents, 0)
            raise Explosion(row, f"{sent}, where rewards have been at most about {usual:.3g}.")
