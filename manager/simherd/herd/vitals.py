"""What a child process was doing before it died or while it is silent."""

from __future__ import annotations

import contextlib
import time

import psutil

from simherd.herd.system import limits

PROBE_S = 0.2
"""How long to watch a silent process before saying what it does."""
_BUSY_SHARE = 0.1


class MemoryWatch:
    """Tracks a process's memory use, to report if it dies. Call `sample` while it lives."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._resident = 0
        self._oom_kills = limits.oom_kills()
        self._shm_full: str | None = None

    def sample(self) -> None:
        oom_kills = limits.oom_kills()
        with contextlib.suppress(psutil.Error):
            # Kills that were counted while it was still alive cannot be its own.
            if resident := psutil.Process(self._pid).memory_info().rss:
                self._resident, self._oom_kills = resident, oom_kills
        self._shm_full = limits.full_shared_memory()

    def facts(self) -> dict[str, str]:
        used = f"It last used {limits.describe_bytes(self._resident)}. " if self._resident else ""
        facts = {"memory": f"{used}The limit is {limits.describe_bytes(limits.memory_limit())}."}
        if limits.oom_kills() > self._oom_kills:
            facts["oom_kill"] = "counted"
        if size := limits.full_shared_memory() or self._shm_full:
            facts["shm_full"] = size
        return facts


class ActivityProbe:
    """Tells an endless loop from a deadlock. Call `describe` `PROBE_S` after making it."""

    def __init__(self, pid: int, with_children: bool) -> None:
        self._processes: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(pid)
            self._processes = [leader, *(leader.children(recursive=True) if with_children else ())]
        self._started = time.monotonic()
        self._cpu_before = self._cpu_seconds()

    def describe(self) -> str:
        statuses = set()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                statuses.add(process.status())
        if statuses & {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}:
            return "stopped (by SIGSTOP or a debugger)"
        share = (self._cpu_seconds() - self._cpu_before) / (time.monotonic() - self._started)
        # On a crowded machine a loop gets little CPU. Only Linux tells runnable from asleep.
        runnable = psutil.LINUX and psutil.STATUS_RUNNING in statuses
        busy = share > _BUSY_SHARE or runnable
        return "spinning (using the CPU)" if busy else "idle (using no CPU)"

    def _cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total
