"""What the adapters need of a herd beyond `EnvManager`'s public methods."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from simherd.cause import Phase
from simherd.errors import EnvExitedError
from simherd.herd.events import Event
from simherd.herd.manager import EnvManager


class AdapterHerd(EnvManager):
    def __init__(self, sources: Iterable[Any], *, serves_requests: bool, **options: Any) -> None:
        """With `serves_requests`, a host may answer with an opaque `Event.reply`."""
        self._serves_requests = serves_requests
        super().__init__(sources, **options)

    @property
    def is_started_by_user(self) -> bool:
        return any(slot.started_by_user for slot in self._slots)

    def request(self, event: Event, data: bytes, phase: Phase, doing: str = "") -> None:
        """Answers an event that has a `reply`. A death meanwhile is reported with `doing`."""
        self._require_open()
        self._slots[event.worker_id].request(event, data, phase, doing)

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
