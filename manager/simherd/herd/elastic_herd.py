"""A herd whose simulators can be added, paused and dismissed while it runs."""

from __future__ import annotations

from collections.abc import Collection

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.descriptors import reserve_descriptors
from simherd.herd.events import Event, EventKind
from simherd.herd.manager import EnvManager
from simherd.herd.system.process_limit import reserve_processes


class ElasticHerd(EnvManager):
    """Starts only its first source. The others are the most that `add` can bring in.

    A paused simulator costs no CPU time: its step is only kept from the caller, so it waits.
    """

    _most_at_first = 1
    _paused: Collection[int] = ()
    _withheld: tuple[Event, ...] = ()

    @property
    def is_dismissing(self) -> bool:
        """Whether a simulator that was dismissed has yet to exit."""
        return any(slot.is_dormant and slot.worker for slot in self._slots)

    def add(self, count: int) -> list[int]:
        """Launches that many, and returns their ids: none if the system's limits forbid it."""
        slots = [slot for slot in self._slots if slot.is_dormant and not slot.worker][:count]
        try:
            reserve_descriptors(len(slots))
            reserve_processes(len(slots))
        except KnownFailure:
            return []
        for slot in slots:
            slot.wake_up()
        self._count_recordings()
        return [slot.id for slot in slots]

    def pause(self, worker_ids: Collection[int]) -> None:
        """Pauses exactly these, and lets all others go on."""
        self._paused = frozenset(worker_ids)
        due = [event for event in self._withheld if self._is_open(event)]
        self._shared.events += [event for event in due if event.worker_id not in self._paused]
        self._withheld = tuple(event for event in due if event.worker_id in self._paused)

    def dismiss(self, worker_id: int) -> None:
        """Ends a simulator. That is no failure, and gives no event."""
        slot = self._slots[worker_id - self._first_id]
        if slot.retired:  # One that has failed for good gets no side channels, so must not wake.
            return
        slot.make_dormant()
        self._shared.events = [
            event for event in self._shared.events if event.worker_id != worker_id or event.cause
        ]
        self._count_recordings()

    def reset(self, worker_id: int | None = None) -> None:
        super().reset(worker_id)
        # A step that a pause has just let go belongs to the episodes before.
        events = self._shared.events
        self._shared.events = [event for event in events if event.cause or self._is_open(event)]

    def poll(self, timeout: float | None = None) -> list[Event]:
        events = super().poll(timeout)
        if not self._paused:
            return events
        steps = (event for event in events if event.kind is EventKind.STEP)
        withheld = [event for event in steps if event.worker_id in self._paused]
        self._withheld += tuple(withheld)
        return [event for event in events if event not in withheld]

    def _is_open(self, event: Event) -> bool:
        """A step is void once its simulator has been reset, or has died."""
        return self._slots[event.worker_id - self._first_id].unanswered is event

    def _count_recordings(self) -> None:
        if self._shared.recordings:
            self._shared.recordings.workers = len(self.workers)
