"""How much CPU and memory this process may really use, containers and schedulers included."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from simherd.diagnosis.limits import cgroup_folders, words_in

_SHM_NEARLY_FULL = 1 << 20
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""For cgroups 2 and 1: the limit, the usage, and the key in memory.stat of what can be freed."""


def allowed_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    cpus = len(allowed_cores())
    for folder in cgroup_folders("cpu"):
        quota = words_in(folder / "cpu.max") or [
            *words_in(folder / "cpu.cfs_quota_us"),
            *words_in(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cpus)


def memory_limit() -> int:
    """Returns the bytes of memory that this process may use."""
    limits = [int(psutil.virtual_memory().total)]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in words_in(folder / name) if word.isdecimal()]
    return min(limits)


def memory_available() -> int:
    """Returns the bytes that can still be taken without swapping, and within any container."""
    rooms = [int(psutil.virtual_memory().available)]
    for folder in cgroup_folders("memory"):
        stats = words_in(folder / "memory.stat")
        for limit, usage, cache in _MEMORY_FILES:
            words = [*words_in(folder / limit), *words_in(folder / usage)]
            if len(words) == 2 and words[0].isdecimal():
                freeable = int(stats[stats.index(cache) + 1]) if cache in stats else 0
                rooms.append(int(words[0]) - int(words[1]) + freeable)
    return max(0, min(rooms))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory in our cgroup, or else anywhere."""
    names = ("memory.events", "memory.oom_control")
    files = [folder / name for folder in cgroup_folders("memory") for name in names]
    for file in [*files, Path("/proc/vmstat")]:
        words = words_in(file)
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return 0


def cgroup_pids() -> Iterator[tuple[int, int]]:
    """For each cgroup that limits our processes and threads: the limit, and how many there are."""
    for folder in cgroup_folders("pids"):
        words = [*words_in(folder / "pids.max"), *words_in(folder / "pids.current")]
        if len(words) == 2 and words[0].isdecimal():
            yield int(words[0]), int(words[1])


def full_shared_memory() -> str | None:
    """The size of /dev/shm, in words, if it is full."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return describe_bytes(usage.total) if usage.total and usage.free < _SHM_NEARLY_FULL else None


def describe_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
