"""Time limits that a pause of this process does not use up.

A pause is SIGSTOP, Ctrl-Z, a frozen container or a sleeping machine. It shows as a gap between two
looks at the clock, so whoever waits must look at least every `LOOK_S`. Time that the caller spends
elsewhere, as in an update, looks the same, and must not count either.
"""

from __future__ import annotations

import time
from collections.abc import Callable

LOOK_S = 0.25
LONGEST_COUNTED_GAP_S = 1.0
WAKE_GRACE_S = 10.0
"""The least time that a limit has left after its first pause.

A job's processes wake one by one. Later pauses add nothing, or a caller that is often busy
elsewhere would never see a limit run out.
"""


class Deadline:
    """Counts down a time limit, leaving out the time for which this process was paused."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        # A limit this short only paces the caller's own loop, so it needs no grace period.
        self._grace = WAKE_GRACE_S if seconds >= LONGEST_COUNTED_GAP_S else seconds
        self._looked_at = time.monotonic()

    def next_wait(self) -> float:
        """Returns the seconds to wait before asking again, or 0 once the time is over."""
        now = time.monotonic()
        gap, self._looked_at = now - self._looked_at, now
        self._left -= min(gap, LONGEST_COUNTED_GAP_S)
        if gap > LONGEST_COUNTED_GAP_S:
            self._left, self._grace = max(self._left, self._grace), 0.0
        return max(0.0, min(self._left, LOOK_S))

    def wait_until(self, condition: Callable[[], object], wait: Callable[[float], object]) -> None:
        """Calls `wait` with a timeout until the condition holds or the time is over."""
        while not condition() and (seconds := self.next_wait()):
            wait(seconds)
