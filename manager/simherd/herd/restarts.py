"""When a failed worker may be replaced."""

from __future__ import annotations

from collections import Counter, deque


class RestartBudget:
    """One worker's quota, under ML-Agents' flags. A limit of -1 means none."""

    def __init__(self, lifetime: int, per_period: int, period_s: float) -> None:
        self._lifetime = 0 if per_period == 0 else lifetime
        self._period_s = period_s
        self._recent: deque[float] = deque(maxlen=max(per_period, 0))
        self._used_by_part: Counter[int] = Counter()
        self.used = 0

    def claim_for_part(self, index: int) -> bool:
        """For one of several environments in the worker. A delay would hold up the others."""
        self._used_by_part[index] += 1
        return not 0 <= self._lifetime < self._used_by_part[index]

    def claim(self, now: float) -> float | None:
        """Books a restart and returns the seconds to wait for it, or None if none is left."""
        if 0 <= self._lifetime <= self.used:
            return None
        self.used += 1
        period_is_full = self._recent and len(self._recent) == self._recent.maxlen
        delay = max(0.0, self._recent[0] + self._period_s - now) if period_is_full else 0.0
        self._recent.append(now + delay)
        return delay
