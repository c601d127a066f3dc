"""Where a run's time went: timers.json in the shape of ML-Agents', and advice on speed."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from simherd.reporting.stats import Summary
from simherd.version import __version__

_MOST_GAUGES = 10_000
"""A game may make up a new name for each stat that it sends."""
_FEW_AGENTS = 64
"""With fewer agents in a simulator's step, the exchange costs more than its agents do."""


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


class TimeSpent(NamedTuple):
    """The seconds that a run spent on each activity, as the trainer saw them."""

    simulators: float
    acting: float
    learning: float
    agents_per_step: float
    spare_cores: float
    """The cores that were idle while steps were being collected."""
    transport: float = 0.0
    """Only on Ray. There, `simulators` and `acting` are the wait for collectors, split as their
    own time is."""

    @property
    def total(self) -> float:
        return self.simulators + self.acting + self.learning + self.transport


def describe_time(spent: TimeSpent) -> str:
    """Says where the time went, and what would make the run faster."""
    simulators, acting, learning = (seconds / spent.total for seconds in spent[:3])
    transport = f", {spent.transport / spent.total:.0%} transport" if spent.transport else ""
    return (
        f"Time: {simulators:.0%} waiting for simulators, {acting:.0%} acting, "
        f"{learning:.0%} learning{transport}. {_advice(spent)}"
    )


def _advice(spent: TimeSpent) -> str:
    if spent.learning > spent.simulators + spent.acting:
        return (
            "Neither more simulators nor more agents will help much: most of it is learning, which "
            "follows batch_size, the number of gradient steps, and the network's size."
        )
    if spent.transport:
        flag = (
            "collectors (--collectors)"
            if spent.acting > spent.simulators
            else "simulators (--num-envs)"
        )
        return f"More {flag} will help, as long as the nodes have cores to spare."
    if spent.simulators > spent.acting and spent.spare_cores >= 0.5:
        return "Cores were idle meanwhile, so more simulators will help (--num-envs)."
    if spent.agents_per_step < _FEW_AGENTS:
        return (
            f"A simulator's step has {spent.agents_per_step:.0f} agents on average, so more agents "
            "in a scene will help (--num-areas, or more copies of the training area)."
        )
    return "Neither more simulators nor more agents will help much: this machine's cores are busy."
