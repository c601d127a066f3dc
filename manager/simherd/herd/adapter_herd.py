"""What the adapters need of a herd beyond `EnvManager`'s public methods."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from simherd.cause import Phase
from simherd.errors import EnvExitedError
from simherd.herd.events import Event
from simherd.herd.manager import EnvManager

_EARLY_S = 0.03


class AdapterHerd(EnvManager):
    def __init__(self, sources: Iterable[Any], *, serves_requests: bool, **options: Any) -> None:
        """With `serves_requests`, a host may answer with an opaque `Event.reply`."""
        self._serves_requests = serves_requests
        super().__init__(sources, **options)

    @property
    def is_started_by_user(self) -> bool:
        return any(slot.started_by_user for slot in self._slots)

    @property
    def has_events(self) -> bool:
        return bool(self._herd.events)

    def request(self, turns: Sequence[tuple[Event, bytes]], phase: Phase, doing: str = "") -> None:
        """Answers events that have a `reply`. A death meanwhile is reported with `doing`."""
        self._require_open()
        for event, data in turns:
            self._slots[event.worker_id].request(event, data, phase, doing)

    def open_turn(self, worker_id: int) -> Event | None:
        """The event at which that worker waits, unless `poll` is still to return it."""
        event = self._slots[worker_id].unanswered
        return None if event in self._herd.events else event

    def early_replies(self, turns: Iterable[Event]) -> dict[int, bytes]:
        """By worker: those that come at once. Their events are open to the next request.

        Waiting for each in turn wakes this process far less often than `poll` does, which is
        still the way to the rest, and to any exit.
        """
        replies = {}
        deadline = time.monotonic() + _EARLY_S
        for event in turns:
            slot = self._slots[event.worker_id]
            if slot.worker and slot.requested is event:
                remaining = deadline - time.monotonic()
                reply = slot.worker.take_reply(remaining * 1000 if remaining > 0 else 0)
                if reply is not None:
                    replies[slot.id], slot.unanswered, slot.requested = reply, event, None
        return replies

    def await_handshakes(self) -> None:
        """Leaves each simulator just before its first episode, until `reset` is called."""
        for slot in self._slots:
            slot.holds_first_reset = True
        while not self._herd.fatal and not all(slot.is_held for slot in self._slots):
            self._herd.waiter.wait(math.inf)
        if self._herd.fatal:
            raise EnvExitedError(self._herd.fatal)
        self._herd.events.clear()  # The Editor may have been stopped and started meanwhile.

    def relaunch(self, seed: int) -> None:
        """Replaces every simulator by one with a new seed. That is no failure and uses no quota."""
        self._require_open()
        self.seed = seed
        self._herd.events.clear()
        for slot in self._slots:
            slot.relaunch(seed + slot.id)
