"""Finds what was unusual just before a failure, and what several failures have in common."""

from __future__ import annotations

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from simherd.recording.answers import GROUP_REWARD, REWARD, Answer
from simherd.specs import Array

RECENT_STEPS = 3
"""This many steps before a failure are searched, and do not count as usual."""
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_KEPT_VALUES = 5, 512, 1 << 18
_MOST_FAILURES = 10
_MOST_WAITING_BYTES = 4 << 20
_COMMON, _HUGE_REWARD = 0.1, 1000
_CHANCE = 0.05
"""A value that failures share is named only if luck would give it less often than this."""
_MOST_NAMED = 3

_Column: TypeAlias = tuple[str, str]
"""A behavior, and the label of one of its sensors or rewards."""


class _Statistics:
    """What a sample of steps has shown of each input of one sensor.

    Inputs stand twice, the second time negated, so that "unusually low" is "unusually high" too.
    """

    def __init__(self, inputs: int) -> None:
        self.steps = 0
        self.highest = np.full(2 * inputs, -np.inf)
        self._rows = 0
        self._origin: Array | None = None
        self._sum, self._squares = np.zeros(inputs), np.zeros(inputs)
        self._peaks: list[Array] = []
        """For a random choice of the steps, the highest value that any agent had."""
        self._room = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _MOST_KEPT_VALUES // inputs))
        self._random = random.Random(0)

    def add(self, values: Array) -> None:
        if self._origin is None:
            self._origin = values[0].astype(np.float64)  # Keeps the squares small.
        shifted = values - self._origin
        self._sum += shifted.sum(0)
        self._squares += np.einsum("ij,ij->j", shifted, shifted)
        self._rows += len(values)
        self.steps += 1
        peaks = _peaks(values)
        np.maximum(self.highest, peaks, out=self.highest)
        if len(self._peaks) < self._room:
            self._peaks.append(peaks)
        elif (place := self._random.randrange(self.steps)) < self._room:
            self._peaks[place] = peaks

    def deviations(self, peaks: Array) -> tuple[Array, Array]:
        """In standard deviations: how far beyond all that was seen, and how far from the mean."""
        assert self._origin is not None
        mean = self._sum / self._rows
        spread = np.sqrt(np.maximum(self._squares / self._rows - mean**2, 0))
        mean = mean + self._origin
        spread = np.tile(np.maximum(spread, 1e-6 * np.maximum(np.abs(mean), 1)), 2)
        beyond = np.maximum(peaks - self.highest, 0) / spread
        return beyond, (peaks - np.concatenate([mean, -mean])) / spread

    def share_reaching(self, peaks: Array) -> Array:
        """The share of ordinary steps in which some agent went as far. It is never 0."""
        share: Array = ((np.array(self._peaks) >= peaks).sum(0) + 1) / (len(self._peaks) + 1)
        return share


class _Failure(NamedTuple):
    """What is compared between the failures of one cause."""

    step: int
    lesson: str | None
    peaks: dict[_Column, Array]


class UsualValues:
    """Knows the usual values of a herd's sensors and rewards. Images are left out."""

    def __init__(self) -> None:
        self._statistics: dict[_Column, _Statistics] = {}
        self._waiting: list[Callable[[], Answer]] = []
        self._offered = 0
        self._random = random.Random(0)
        self._failures: defaultdict[str, deque[_Failure]] = defaultdict(
            lambda: deque(maxlen=_MOST_FAILURES)
        )

    def offer(self, decode: Callable[[], Answer], size: int) -> None:
        """Keeps a random choice of ordinary steps. Most runs never fail, and never decode them."""
        self._offered += 1
        if len(self._waiting) < min(
            _MOST_SAMPLES, max(_FEWEST_SAMPLES, _MOST_WAITING_BYTES // (size + 1))
        ):
            self._waiting.append(decode)
        elif (place := self._random.randrange(self._offered)) < len(self._waiting):
            self._waiting[place] = decode

    def _take_in_waiting(self) -> None:
        waiting, self._waiting, self._offered = self._waiting, [], 0
        for column, _, values in (each for decode in waiting for each in _columns(decode())):
            if column not in self._statistics:
                self._statistics[column] = _Statistics(values.shape[1])
            if 2 * values.shape[1] == len(self._statistics[column].highest):
                self._statistics[column].add(values)

    def most_unusual(self, recent: Sequence[tuple[int, Answer]]) -> str | None:
        """Names the value that lay furthest out. None if too little has been seen to tell."""
        self._take_in_waiting()
        found = []
        for step, answer in recent:
            for column, agents, values in self._known_columns(answer):
                known, peaks = self._statistics[column], _peaks(values)
                # The first reward for an episode's end is always new, and says nothing.
                is_huge = peaks.max() > _HUGE_REWARD * max(1.0, known.highest.max())
                if column[1] in (REWARD, GROUP_REWARD) and not is_huge:
                    continue
                beyond, from_mean = known.deviations(peaks)
                rarity = -known.share_reaching(peaks)
                place = int(np.lexsort((from_mean, rarity, beyond))[-1])
                text = f"In step {step}, {self._describe(column, agents, values, place)}"
                found.append((beyond[place], rarity[place], step, text))
        if not found:
            return None
        beyond, rarity, _, text = max(found)
        return text + " So no value stood out." * bool(not beyond and -rarity > _COMMON)

    def _describe(self, column: _Column, agents: Array, values: Array, place: int) -> str:
        inputs, highest = values.shape[1], self._statistics[column].highest
        index = place % inputs
        row = values[:, index].argmax() if place < inputs else values[:, index].argmin()
        low, high = 0.0 - highest[inputs + index], highest[index]
        usual = f"from {low:.4g} to {high:.4g}" if low < high else f"always {high:.4g}"
        return (
            f"agent {agents[row]} had {values[row, index]:.4g} {_where(column, index)}. "
            f"In a sample of the steps before, that was {usual}."
        )

    def in_common(
        self, code: str, step: int, lesson: str | None, recent: Sequence[tuple[int, Answer]]
    ) -> str | None:
        """Adds a failure to those of its cause, and says what they share, if anything."""
        self._take_in_waiting()
        peaks: dict[_Column, Array] = {}
        for _, answer in recent:
            # Between decisions, Unity sends only the agents whose episodes have ended.
            deciding = {name: table for name, table in answer.items() if not table.ended.all()}
            peaks |= {column: _peaks(values) for column, _, values in self._known_columns(deciding)}
        failures = self._failures[code]
        failures.append(_Failure(step, lesson, peaks))
        if len(failures) < 2:
            return None
        shared = []
        if len({each.step for each in failures}) == 1:
            shared.append(f"came in step {step}")
        if lesson and len({each.lesson for each in failures}) == 1:
            shared.append("came in this lesson")
        shared += self._shared_values([each.peaks for each in failures])
        if not shared:
            return None
        return f"The last {len(failures)} failures of this kind all {', and '.join(shared)}."

    def _shared_values(self, failures: Sequence[dict[_Column, Array]]) -> list[str]:
        columns = [column for column in failures[0] if all(column in each for each in failures)]
        tests = sum(len(failures[0][column]) for column in columns)
        found = []
        for column in columns:
            least = np.min([each[column] for each in failures], 0)
            share, inputs = self._statistics[column].share_reaching(least), len(least) // 2
            for place in np.flatnonzero(tests * share ** len(failures) < _CHANCE):
                is_high = place < inputs
                value = f"{least[place]:.4g} or more" if is_high else f"{-least[place]:.4g} or less"
                where = _where(column, int(place) % inputs)
                rarity = f"{math.ceil(100 * share[place])}% of steps at most"
                found.append((share[place], f"had {value} {where} (as in {rarity})"))
        return [text for _, text in sorted(found)[:_MOST_NAMED]]

    def _known_columns(self, answer: Answer) -> Iterator[tuple[_Column, Array, Array]]:
        for column, agents, values in _columns(answer):
            known = self._statistics.get(column)
            if known and known.steps >= _FEWEST_SAMPLES and len(known.highest) == 2 * len(values.T):
                yield column, agents, values


def _columns(answer: Answer) -> Iterator[tuple[_Column, Array, Array]]:
    """Yields each column as [rows, inputs], with each row's agent. An entity is a row."""
    for behavior, table in answer.items():
        for label, values in table.columns.items():
            if values.size and values.ndim <= 3:
                rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
                # A Gymnasium environment may hand NaN to a vector adapter.
                finite = np.nan_to_num(rows.astype(np.float64), posinf=1e39, neginf=-1e39)
                agents = np.repeat(table.agent_id, len(rows) // len(values))
                yield (behavior, label), agents, finite.clip(-1e39, 1e39)


def _peaks(values: Array) -> Array:
    return np.concatenate([values.max(0), -values.min(0)])


def _where(column: _Column, index: int) -> str:
    behavior, label = column
    place = f"at index {index} of" if label not in (REWARD, GROUP_REWARD) else "as"
    return f"{place} {label} of {behavior}"
