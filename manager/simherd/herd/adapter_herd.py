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
from simherd.herd.source import SideChannelMessage
from simherd.recording.recorder import RequestTranslator

_EARLY_S = 0.03


class AdapterHerd(EnvManager):
    """An `EnvManager` with raw requests, delayed first resets and reseeding, for the adapters."""

    def __init__(self, sources: Iterable[Any], *, serves_requests: bool, **options: Any) -> None:
        """With `serves_requests`, a host may answer with an opaque `Event.reply`."""
        self._serves_requests = serves_requests
        super().__init__(sources, **options)

    @property
    def is_started_by_user(self) -> bool:
        return any(slot.started_by_user for slot in self._slots)

    @property
    def has_events(self) -> bool:
        return bool(self._shared.events)

    def request(
        self, requests: Sequence[tuple[Event, bytes]], phase: Phase, doing: str = ""
    ) -> None:
        """Answers events that have a `reply`. A death meanwhile is reported with `doing`."""
        self._require_open()
        for event, data in requests:
            self._slots[event.worker_id].request(event, data, phase, doing)
        now = time.monotonic()
        for event, _ in requests:
            if recorder := self._slots[event.worker_id].recording.recorder:
                recorder.catch_up(now)

    def send_side_messages(self, worker_id: int, messages: Sequence[SideChannelMessage]) -> None:
        """Sends these, exactly as they are, with the worker's next actions or reset."""
        self._shared.router.queue(worker_id, messages)

    def new_translator(self, worker_id: int) -> RequestTranslator | None:
        """Returns what turns this worker's requests and replies into plain data, if it has any."""
        return self._slots[worker_id].source._new_translator()

    def unanswered_event(self, worker_id: int) -> Event | None:
        """Returns the event that this worker waits on, unless `poll` has yet to return it."""
        event = self._slots[worker_id].unanswered
        return None if event in self._shared.events else event

    def early_replies(self, events: Iterable[Event]) -> dict[int, bytes]:
        """Returns the replies that arrive within a short time, by worker id.

        Their events can then take the next request. Waiting for each worker in turn wakes this
        process far less often than `poll` does. Later replies and exits still come from `poll`.
        """
        replies = {}
        deadline = time.monotonic() + _EARLY_S
        for event in events:
            slot = self._slots[event.worker_id]
            if slot.worker and slot.requested is event:
                remaining = deadline - time.monotonic()
                reply = slot.worker.take_reply(remaining * 1000 if remaining > 0 else 0)
                if reply is not None:
                    replies[slot.id], slot.unanswered, slot.requested = reply, event, None
                    slot.note_reply(reply)
        return replies

    def await_handshakes(self) -> None:
        """Waits until all simulators have connected. They start no episode before `reset`."""
        for slot in self._slots:
            slot.holds_first_reset = True
        while not self._shared.fatal and not all(slot.is_held for slot in self._slots):
            self._shared.loop.wait(math.inf)
        if self._shared.fatal:
            raise EnvExitedError(self._shared.fatal)
        self._shared.events.clear()  # The Editor may have been stopped and started meanwhile.

    def relaunch(self, seed: int) -> None:
        """Replaces every simulator by one with a new seed. That is no failure and uses no quota."""
        self._require_open()
        self.seed = seed
        self._shared.events.clear()
        for slot in self._slots:
            slot.relaunch(seed + slot.id)
