"""Decides how many simulators to run, by trying more and fewer beside the present number.

A game and a machine change their speed all the time. So two numbers are compared in short turns,
with the further simulators paused in every other one.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from statistics import median, stdev
from typing import Protocol, TypeAlias, TypeVar

_TURN_S, _ROUNDS_IN_A_TURN = 0.25, 12
"""A round is one step of every simulator."""
_FEWEST_PAIRS, _MOST_PAIRS = 4, 12
"""Of turns. More than the fewest are taken only while noise could change the verdict."""
_LEAST_GAIN, _CLEAR_GAIN, _NO_GAIN = 1.03, 1.3, 1.02
"""More are kept above the first, and at once above the second. Below the third, fewer will do."""
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 4.0
_SMALL_CUT, _LARGE_CUT = 0.25, 0.5
_LAUNCHES_AT_ONCE = 12
_FIRST_REST_S, _LONGEST_REST_S, _WATCH_S = 30.0, 600.0, 2.0
_REST_FOR_A_LAUNCH = 20
"""A rest lasts this many times as long as the latest launches did, since those slow the run."""
_SHIFT = 1.3
"""A change of speed by this factor, twice in a row, ends a rest."""
_MEMORY_OF_TIME_S = 60.0
_LIMITS = {
    "learning": "it takes {share:.0%} of the time, so more would hardly help",
    "acting": "choosing actions takes {share:.0%} of the collecting time, and is done on one core",
    "the simulators": "more of them make no more steps on this machine",
    "memory": "no further simulator fits",
    "the number of processes": "no more can be started here",
}
_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


@dataclass(slots=True)
class Tally:
    """The simulators' steps in a stretch of time, and where that time went."""

    steps: float = 0.0
    waiting_s: float = 0.0
    acting_s: float = 0.0
    learning_s: float = 0.0
    """All the time outside collecting. On Ray, that is the wait for the trainer."""

    @property
    def collecting_s(self) -> float:
        return self.waiting_s + self.acting_s

    @property
    def seconds(self) -> float:
        return self.waiting_s + self.acting_s + self.learning_s

    def add(self, other: Tally, keep: float = 1.0) -> None:
        """`keep` is the weight of what it held before."""
        self.steps = keep * self.steps + other.steps
        self.waiting_s = keep * self.waiting_s + other.waiting_s
        self.acting_s = keep * self.acting_s + other.acting_s
        self.learning_s = keep * self.learning_s + other.learning_s


_Waiting: TypeAlias = Generator[None, Tally, _Result]
"""It yields whenever it needs to hear of the next steps."""


class Adjustable(Protocol):
    """What the search does to the simulators, and asks of the machine."""

    def running(self) -> list[int]:
        """The ids of those that are not retired or leaving, oldest first."""

    def are_stepping(self) -> bool:
        """Whether none is starting or down."""

    def add(self, count: int) -> list[int]: ...

    def pause(self, ids: Sequence[int]) -> None: ...

    def retire(self, ids: Sequence[int]) -> None: ...

    def room_in_memory(self) -> int: ...

    def watch_cores(self) -> None: ...

    def growth_that_fills_the_cores(self) -> float:
        """Since `watch_cores`."""


class CountSearch:
    """Adds simulators while they pay, retires those that do not, and later looks again."""

    def __init__(self, simulators: Adjustable) -> None:
        self._simulators = simulators
        self._recent = Tally()
        self._limit = "the simulators"
        self._share_of_limit = 0.0
        """The share of the time that learning or acting took when it was judged the limit."""
        self._told: tuple[int, str] | None = None
        self._on_trial: list[int] = []
        """Those that were added, and have yet to show that they pay."""
        self._is_resting = False
        self._last_judged: Tally | None = None
        """The steps from which it last concluded whether more might pay."""
        self._launching_s, self._rest_at_limit_s = 0.0, _FIRST_REST_S
        self._plan = self._search(0.0)
        next(self._plan)

    def note(self, tally: Tally) -> None:
        # Only collecting ages it, or a long update would wipe out the steps that it was for.
        self._recent.add(tally, keep=math.exp(-tally.collecting_s / _MEMORY_OF_TIME_S))
        self._plan.send(tally)

    def start_over(self, limit: str | None = None) -> None:
        """Gives up a comparison that a failure has spoiled. With a `limit`, it first rests."""
        if self._is_resting and not limit:
            return
        self._simulators.pause(())
        if limit:
            self._limit, self._on_trial = limit, []
            self._rest_at_limit_s = min(2 * self._rest_at_limit_s, _LONGEST_REST_S)
            self._tell()
        self._plan = self._search(self._rest_at_limit_s if limit else 0.0)
        next(self._plan)

    def _search(self, first_rest_s: float) -> _Waiting[None]:
        self._is_resting = True
        if first_rest_s:
            yield from self._measure(first_rest_s)
        rest_s = _FIRST_REST_S
        while True:
            self._is_resting = False
            yield from self._until_all_step()
            before = len(self._simulators.running())
            pays = yield from self._finish_trial()
            while pays:
                pays = yield from self._try_more()
            if (yield from self._try_fewer(_SMALL_CUT)):
                for share in (_LARGE_CUT, _SMALL_CUT):
                    while (yield from self._try_fewer(share)):
                        pass
            self._tell()
            self._is_resting = True
            rest_s = min(max(rest_s, _REST_FOR_A_LAUNCH * self._launching_s), _LONGEST_REST_S)
            has_shifted = yield from self._rest(rest_s)
            is_steady = len(self._simulators.running()) == before and not has_shifted
            rest_s = min(2 * rest_s, _LONGEST_REST_S) if is_steady else _FIRST_REST_S

    def _try_more(self) -> _Waiting[bool]:
        simulators = self._simulators
        simulators.watch_cores()
        before = self._last_judged = yield from self._measure(2 * _TURN_S)
        count = len(simulators.running())
        self._judge_limit(before)
        if self._learning_share(before) * _LEAST_GAIN**2 > 1:
            return False
        filling = simulators.growth_that_fills_the_cores()
        # A launch takes seconds of CPU time from the run, so a large herd grows in smaller steps.
        most = min(_MOST_GROWTH * count, count + max(count // 2, _LAUNCHES_AT_ONCE))
        least = min(_LEAST_GROWTH * count, count + max(count // 8, _LAUNCHES_AT_ONCE // 4))
        wanted = math.ceil(min(max(filling * count, least), most))
        if not (room := simulators.room_in_memory()):
            self._limit = "memory" if filling > _LEAST_GROWTH else self._limit
            return False
        if not (added := simulators.add(min(wanted - count, room))):
            self._limit = "the number of processes"
            return False
        self._on_trial = added
        self._launching_s = yield from self._until_all_step()
        gain = self._gain((yield from self._measure(_TURN_S)), before)
        if gain < _CLEAR_GAIN:
            gain = yield from self._gain_from(added)
        return self._keep_or_retire(added, gain)

    def _finish_trial(self) -> _Waiting[bool]:
        """Judges those whose trial a failure has cut short. Returns whether more may pay."""
        running = self._simulators.running()
        added = [each for each in running if each in self._on_trial]
        if 0 < len(added) < len(running):
            return self._keep_or_retire(added, (yield from self._gain_from(added)))
        self._on_trial = []
        return True

    def _keep_or_retire(self, added: list[int], gain: float) -> bool:
        """Ends a trial. Returns whether they are kept."""
        self._on_trial, count = [], len(self._simulators.running()) - len(added)
        _log.debug("With %d more than %d simulators, it is %.2fx as fast.", len(added), count, gain)
        # One more among many cannot gain much, but pays if it does its share.
        if gain >= min(_LEAST_GAIN, 1 + len(added) / count / 2):
            return True
        self._simulators.retire(added)
        return False

    def _try_fewer(self, share: float) -> _Waiting[bool]:
        running = self._simulators.running()
        if len(running) == 1:
            return False
        newest = running[-max(1, round(len(running) * share)) :]
        if (yield from self._gain_from(newest)) >= _NO_GAIN:
            return False
        self._simulators.retire(newest)
        self._judge_limit((yield from self._measure(_TURN_S)))
        return True

    def _gain_from(self, ids: Sequence[int]) -> _Waiting[float]:
        """Returns by what factor the run is faster with these simulators than without."""
        gains: list[float] = []
        while not _is_settled(gains):
            self._simulators.pause(ids)
            without = yield from self._measure(_TURN_S, paused=len(ids))
            self._simulators.pause(())
            gains.append(self._gain((yield from self._measure(_TURN_S)), without))
        return median(gains)

    def _rest(self, seconds: float) -> _Waiting[bool]:
        """Returns whether it has ended early, because the speed has shifted."""
        usual, shifts = (yield from self._measure(_WATCH_S)), 0
        judged, self._last_judged = self._last_judged, None
        if judged and _speed_change(usual, judged) > _SHIFT**2:  # It has shifted during the search.
            return True
        while seconds > 0 and shifts < 2:
            latest = yield from self._measure(_WATCH_S)
            seconds -= latest.seconds
            shifts = shifts + 1 if _speed_change(latest, usual) > _SHIFT else 0
        return shifts > 0

    def _until_all_step(self) -> _Waiting[float]:
        """Returns the seconds that this took."""
        seconds = 0.0
        while not self._simulators.are_stepping():
            seconds += (yield from self._stretch(_TURN_S / 2, 0)).seconds
        return seconds

    def _measure(self, seconds: float, paused: int = 0) -> _Waiting[Tally]:
        stepping = max(1, len(self._simulators.running()) - paused)
        yield from self._stretch(0.0, 2 * stepping)  # Steps that were under way or had waited.
        return (yield from self._stretch(seconds, _ROUNDS_IN_A_TURN * stepping))

    def _stretch(self, collecting_s: float, steps: int) -> _Waiting[Tally]:
        total = Tally()
        while total.collecting_s <= collecting_s or total.steps < steps:
            total.add((yield))
        return total

    @property
    def _learning_s_a_step(self) -> float:
        """Over a long time, since updates come in lumps."""
        return self._recent.learning_s / max(self._recent.steps, 1.0)

    def _gain(self, one: Tally, other: Tally) -> float:
        learning = self._learning_s_a_step
        return (_seconds_a_step(other) + learning) / (_seconds_a_step(one) + learning)

    def _learning_share(self, tally: Tally) -> float:
        return self._learning_s_a_step / (self._learning_s_a_step + _seconds_a_step(tally))

    def _judge_limit(self, tally: Tally) -> None:
        if (learning := self._learning_share(tally)) > 0.5:
            self._limit, self._share_of_limit = "learning", learning
        elif tally.acting_s > 2 * tally.waiting_s:
            self._limit, self._share_of_limit = "acting", tally.acting_s / tally.collecting_s
        else:
            self._limit = "the simulators"

    def _tell(self) -> None:
        count = len(self._simulators.running())
        why = _LIMITS[self._limit].format(share=self._share_of_limit)
        verdict = (
            f"--num-envs auto has chosen {count} simulator{'s' * (count != 1)}. The limit is "
            f"{self._limit}: {why}."
        )
        if self._told != (count, self._limit):
            self._told = count, self._limit
            _log.info("%s", verdict)


def _seconds_a_step(tally: Tally) -> float:
    return tally.collecting_s / tally.steps


def _speed_change(one: Tally, other: Tally) -> float:
    ratio = _seconds_a_step(one) / _seconds_a_step(other)
    return max(ratio, 1 / ratio)


def _is_settled(gains: Sequence[float]) -> bool:
    if len(gains) < _FEWEST_PAIRS:
        return len(gains) > 1 and min(gains) >= _LEAST_GAIN**4
    doubt = 2 * stdev(gains) / math.sqrt(len(gains))
    return len(gains) == _MOST_PAIRS or not _NO_GAIN - doubt < median(gains) < _LEAST_GAIN + doubt
