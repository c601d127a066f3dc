"""Where a run's time went: timers.json in the shape of ML-Agents'."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from simherd.reporting.stats import Summary
from simherd.version import __version__

_MOST_GAUGES = 10_000
"""A game may make up a new name for each stat that it sends."""


class Timers:
    """Adds up seconds by activity. As a stats writer, it keeps each stat's last value and range."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._start_time = time.time()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._gauges: dict[str, dict[str, float]] = {}

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started

    def seconds(self, name: str) -> float:
        return self._seconds.get(name, 0.0)

    def add(self, name: str, seconds: float, count: int = 1) -> None:
        self._seconds[name] += seconds
        self._counts[name] += count

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - started)

    def write(self, summary: Summary) -> None:
        for tag, stat in summary.stats.items():
            name = f"{summary.behavior}.{tag.replace('/', '.').replace(' ', '')}.mean"
            value = stat.total / stat.count
            is_surplus = name not in self._gauges and len(self._gauges) >= _MOST_GAUGES
            if is_surplus or not math.isfinite(value):  # JSON has no way to write the latter.
                continue
            gauge = self._gauges.setdefault(name, {"min": value, "max": value, "count": 0})
            gauge.update(value=value, min=min(gauge["min"], value), max=max(gauge["max"], value))
            gauge["count"] += 1

    def close(self) -> None:
        """Nothing is held open."""

    def to_dict(self) -> dict[str, Any]:
        total = self.elapsed_s
        return {
            "name": "root",
            "gauges": self._gauges,
            "metadata": {
                "timer_format_version": "0.1.0",
                "simherd_version": __version__,
                "start_time_seconds": str(int(self._start_time)),
                "end_time_seconds": str(int(time.time())),
            },
            "total": total,
            "count": 1,
            "self": total - sum(self._seconds.values()),
            "children": {
                name: {"total": seconds, "count": self._counts[name], "self": seconds}
                for name, seconds in self._seconds.items()
            },
        }
