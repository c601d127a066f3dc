"""How often, and how soon, a worker may be restarted."""

from __future__ import annotations

from collections import Counter, deque


class RestartBudget:
    """Counts one worker's restarts against ML-Agents' quota and rate limit. -1 means no limit."""

    def __init__(self, lifetime: int, per_period: int, period_s: float) -> None:
        self._lifetime = 0 if per_period == 0 else lifetime
        self._period_s = period_s
        self._recent: deque[float] = deque(maxlen=max(per_period, 0))
        self._used_by_env: Counter[int] = Counter()
        self.used = 0

    def claim_for_env(self, index: int) -> bool:
        """Books a restart of one environment in a shared worker. Returns False if none is left.

        The rate limit does not apply, because a delay would hold up the other environments.
        """
        self._used_by_env[index] += 1
        return not 0 <= self._lifetime < self._used_by_env[index]

    def claim(self, now: float) -> float | None:
        """Books a restart and returns the seconds to wait for it, or None if none is left."""
        if 0 <= self._lifetime <= self.used:
            return None
        self.used += 1
        period_is_full = self._recent and len(self._recent) == self._recent.maxlen
        delay = max(0.0, self._recent[0] + self._period_s - now) if period_is_full else 0.0
        self._recent.append(now + delay)
        return delay
