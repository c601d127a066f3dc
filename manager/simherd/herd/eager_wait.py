"""A wait for a peer that answers so soon that waking from sleep would be much of the delay."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_EAGER_S = 5e-4
_WAKING_S = 4e-5
"""What it takes to wake an idle core."""
_POLLING_S = 1e-5
"""One round of polling takes less than this, unless another process has run meanwhile."""
_MOST_CREDIT_S = 5e-3
_SHORTEST_REST_S, _LONGEST_REST_S = 0.005, 2.0
_Ready = TypeVar("_Ready")

_yield_core: Callable[[], None] | None = None
if sys.platform == "linux":  # The gain has been measured nowhere else.
    _yield_core = os.sched_yield


class EagerWait(Generic[_Ready]):
    """Polls for a moment before it sleeps, for as long as that saves more time than it wastes.

    With a slow peer or a busy core it does not. It then rests from polling, for longer each time.
    """

    def __init__(self, poll: Callable[[float | None], Sequence[_Ready]]) -> None:
        """`poll` takes a timeout, and returns what is ready."""
        self._poll = poll
        self._credit_s, self._rest_s, self._rests_until = 0.0, _SHORTEST_REST_S, 0.0

    def wait(self, timeout: float | None = None) -> Sequence[_Ready]:
        started = time.perf_counter()
        if timeout == 0 or started < self._rests_until or not _yield_core:
            return self._poll(timeout)
        now, was_idle = started, False
        while not (ready := self._poll(0)):
            _yield_core()  # The peer may be waiting for this very core.
            before, now = now, time.perf_counter()
            was_idle |= now - before < _POLLING_S
            if (overrun := now - started - _EAGER_S) > 0:
                self._book(-2 * _WAKING_S - overrun)
                return self._poll(timeout)
        if now > started:
            self._book(_WAKING_S if was_idle else -_POLLING_S)
        return ready

    def _book(self, saved_s: float) -> None:
        self._credit_s += saved_s
        if self._credit_s > _MOST_CREDIT_S:
            self._credit_s, self._rest_s = _MOST_CREDIT_S, _SHORTEST_REST_S
        elif self._credit_s < 0:
            self._credit_s, self._rests_until = 0.0, time.perf_counter() + self._rest_s
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)
