"""Carries out on a real herd what the search for the number of simulators decides."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence

import psutil

from simherd.herd.elastic_herd import ElasticHerd
from simherd.herd.events import Event, Outcome
from simherd.herd.slot import WorkerInfo
from simherd.training.scaling import capacity
from simherd.training.scaling.search import CountSearch, Tally

_MEMORY_LOOK_S = 1.0
_SHORTEST_STALL_S, _WAITS_IN_A_STALL = 1.0, 4
"""A stall is that many times the longest recent wait for a step."""
_MEMORY_OF_WAITS_S = 60.0
_log = logging.getLogger(__name__)


class Scaler:
    """Sizes an `ElasticHerd`. The collector tells it of all events that it has served."""

    def __init__(self, herd: ElasticHerd) -> None:
        self._herd = herd
        self._leaving: set[int] = set()
        self._starting: set[int] = set()
        self._paused: Sequence[int] = ()
        self._stalled: set[int] = set()
        self._silence_s = self._longest_wait_s = 0.0
        self._has_stepped = False
        self._trainer_may_reach = 0
        self._served_at = self._memory_due = 0.0
        self._cores: capacity.CoreMeter | None = None
        self._search = CountSearch(self)

    def keep_free(self, size: int) -> None:
        """Leaves room for this many bytes, which the trainer's buffers have yet to fill."""
        self._trainer_may_reach = max(self._trainer_may_reach, _own_memory()) + size

    def note(self, events: Sequence[Event], waiting_s: float, acting_s: float) -> set[int]:
        """Returns the ids of the simulators that it has ended, whose last steps these were."""
        now, steps = time.perf_counter(), sum(event.cause is None for event in events)
        elsewhere = now - self._served_at - waiting_s - acting_s if self._served_at else 0.0
        self._served_at = now
        if self._leaving and not self._workers():  # The others have failed for good meanwhile.
            self._leaving.clear()
        gone = self._leaving.intersection(event.worker_id for event in events)
        for worker_id in gone:
            self._leaving.remove(worker_id)
            self._herd.dismiss(worker_id)
        if steps < len(events):
            self._note_exits([event for event in events if event.cause])
        elif self._has_stepped:
            self._search.note(Tally(steps, waiting_s, acting_s, max(0.0, elsewhere)))
        self._watch_for_a_stall(events, waiting_s)
        self._has_stepped |= steps > 0
        if self._starting:
            self._starting.difference_update(event.worker_id for event in events)
        if now >= self._memory_due:
            self._memory_due = now + _MEMORY_LOOK_S
            self._make_room_in_memory()
        return gone

    def running(self) -> list[int]:
        return [worker.worker_id for worker in self._workers()]

    def are_stepping(self) -> bool:
        workers = self._workers()
        return all(each.phase == "step" and each.worker_id not in self._stalled for each in workers)

    def add(self, count: int) -> list[int]:
        self._starting.update(added := self._herd.add(count))
        return added

    def pause(self, ids: Sequence[int]) -> None:
        self._paused = ids
        self._herd.pause(ids)

    def retire(self, ids: Sequence[int]) -> None:
        """One that is stepping goes only after its next step, so that this is learned from."""
        for worker in (each for each in self._workers() if each.worker_id in ids):
            if worker.phase == "step":
                self._leaving.add(worker.worker_id)
            else:
                self._herd.dismiss(worker.worker_id)
        self._starting.difference_update(ids)
        self._stalled.difference_update(ids)

    def room_in_memory(self) -> int:
        still_needed = max(0, self._trainer_may_reach - _own_memory())
        return capacity.room_in_memory(self._workers(), still_needed)

    def watch_cores(self) -> None:
        self._cores = capacity.CoreMeter(self._workers())

    def growth_that_fills_the_cores(self) -> float:
        assert self._cores
        return self._cores.growth_that_fills_the_cores()

    def _workers(self) -> list[WorkerInfo]:
        workers = self._herd.workers
        return [each for each in workers if not (each.retired or each.worker_id in self._leaving)]

    def _watch_for_a_stall(self, events: Sequence[Event], waiting_s: float) -> None:
        """Lets the paused simulators go on if all others hang, and until those are heard from."""
        self._silence_s += waiting_s * self._has_stepped
        if events:
            if not (self._stalled or any(event.cause or event.first for event in events)):
                fading = math.exp(-self._silence_s / _MEMORY_OF_WAITS_S)
                self._longest_wait_s = max(fading * self._longest_wait_s, self._silence_s)
            self._silence_s = 0.0
            self._stalled.difference_update(event.worker_id for event in events)
        elif self._paused and self._silence_s > max(
            _SHORTEST_STALL_S, _WAITS_IN_A_STALL * self._longest_wait_s
        ):
            self._stalled = set(self.running()).difference(self._paused)
            self._search.start_over()

    def _note_exits(self, exits: list[Event]) -> None:
        if any(event.outcome is Outcome.FATAL for event in exits):
            return
        failed = [each for each in exits if each.worker_id in self._starting]
        is_limit = any(event.outcome is Outcome.RETIRED for event in failed)
        self._search.start_over("the number of processes" if is_limit else None)

    def _make_room_in_memory(self) -> None:
        workers = self._workers()
        if len(workers) < 2 or self._leaving or self._herd.is_dismissing:
            return
        if surplus := min(capacity.surplus_in_memory(workers), len(workers) - 1):
            _log.warning("Memory is nearly used up, so %d of the simulators are retired.", surplus)
            self.retire([worker.worker_id for worker in workers[-surplus:]])
            self._search.start_over("memory")


def _own_memory() -> int:
    return int(psutil.Process().memory_info().rss)
