"""What simulators cost in cores and memory, and how many more this machine has room for."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import psutil

from simherd.herd.slot import WorkerInfo
from simherd.herd.system.limits import allowed_cores, memory_available, memory_limit, usable_cpus

_MOST_FOR_EACH_CORE, _MOST_IN_A_HERD = 32, 250
_KEPT_FREE, _SCARCE = 0.08, 0.04
"""Shares of the memory. Simulators are added only above the first, and go below the second."""
_MARGIN = 1.1


def most_simulators() -> int:
    return min(_MOST_FOR_EACH_CORE * usable_cpus(), _MOST_IN_A_HERD)


def _processes(workers: Iterable[WorkerInfo]) -> Iterator[psutil.Process]:
    """With all descendants, since a build may be a script that starts the player."""
    for pid in (worker.pid for worker in workers if worker.pid):
        with contextlib.suppress(psutil.Error):
            yield from [process := psutil.Process(pid), *process.children(recursive=True)]


def bytes_of_a_simulator(workers: Sequence[WorkerInfo]) -> int:
    """With its worker. Pages that all copies share, such as the build's code, do not count."""
    sizes = [1]
    for worker in (*workers[:1], *workers[1:][-1:]):  # The oldest may have grown the most.
        sizes.append(0)
        for process in _processes([worker]):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                sizes[-1] += memory.rss - getattr(memory, "shared", 0)
    return max(sizes)


def room_in_memory(workers: Sequence[WorkerInfo], still_needed: int = 0) -> int:
    """How many more simulators fit, beside the bytes that the trainer has yet to take."""
    free = memory_available() - still_needed - _KEPT_FREE * memory_limit()
    return max(0, math.floor(free / (_MARGIN * bytes_of_a_simulator(workers))))


def surplus_in_memory(workers: Sequence[WorkerInfo]) -> int:
    """How many simulators must go, if memory is about to run out."""
    available, limit = memory_available(), memory_limit()
    if available >= _SCARCE * limit:
        return 0
    return math.ceil((_KEPT_FREE * limit - available) / bytes_of_a_simulator(workers))


class CoreMeter:
    """Measures the cores that this process and these workers use, from now on."""

    def __init__(self, workers: Sequence[WorkerInfo]) -> None:
        self._processes = [psutil.Process(), *_processes(workers)]
        self._since, self._before = time.monotonic(), self._busy_seconds()

    def growth_that_fills_the_cores(self) -> float:
        """By what factor their load could grow before no core is idle."""
        elapsed = time.monotonic() - self._since
        pairs = zip(self._busy_seconds(), self._before, strict=True)
        own, everyone = ((now - before) / elapsed for now, before in pairs)
        idle = min(len(allowed_cores()) - everyone, usable_cpus() - own)
        return 1 + max(0.0, idle) / max(own, 1 / _MOST_FOR_EACH_CORE)

    def _busy_seconds(self) -> tuple[float, float]:
        own = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                own += sum(process.cpu_times()[:2])
        times = psutil.cpu_times(percpu=True)
        cores = [times[core] for core in allowed_cores() if core < len(times)]
        return own, sum(core.user + core.system + getattr(core, "nice", 0) for core in cores)
