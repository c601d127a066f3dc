"""The limit on processes and threads: `ulimit -u`, or a container's pids limit."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.system import limits

if sys.platform != "win32":
    import resource

# macOS counts only processes. Linux counts threads too: a worker has two, and two watch it.
_FEWEST_PER_WORKER = 4 if sys.platform == "linux" else 1
_AMPLE_PER_WORKER = 128 if sys.platform == "linux" else 4
"""Enough for a worker with a Unity player, which starts several threads for each core."""


@dataclass(frozen=True)
class _Limit:
    """One limit that is in force, and how much of it is taken."""

    name: str
    how_to_set: str
    """The command that raises it, with `{}` for the new value."""
    most: int
    in_use: int

    @property
    def free(self) -> int:
        return self.most - self.in_use

    def __str__(self) -> str:
        return f"{self.name} is {self.most}, and {self.in_use} are in use"


def reserve_processes(workers: int) -> None:
    """Lifts a tight soft limit. Raises a `KnownFailure` if these workers cannot all start."""
    needed, ample = workers * _FEWEST_PER_WORKER, workers * _AMPLE_PER_WORKER
    limit = _tight_limit(ample)
    if limit and sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
        wanted = soft + ample if hard == resource.RLIM_INFINITY else min(soft + ample, hard)
        if soft != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NPROC, (wanted, hard))
        limit = _tight_limit(ample)
    if limit and limit.free < needed:
        raise KnownFailure(
            "process-limit",
            f"The workers need at least {needed} more processes and threads, and their simulators "
            f"need more still, but {limit}.",
            f"Raise the limit ({limit.how_to_set.format(limit.in_use + ample)} leaves room for "
            "Unity's threads), or use fewer environments.",
        )


def start_thread(target: Callable[[], None]) -> threading.Thread:
    """Starts a daemon thread. Raises a `KnownFailure` if the system refuses it."""
    thread = threading.Thread(target=target, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise _refusal("thread") from error
    return thread


@contextlib.contextmanager
def starting_process() -> Iterator[None]:
    """Turns a fork that the system refuses into a `KnownFailure`."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EAGAIN:
            raise
        raise _refusal("process") from error


def _refusal(what: str) -> KnownFailure:
    refused = f"The system refused to start another {what}"
    if limit := _tight_limit(_AMPLE_PER_WORKER):
        return KnownFailure(
            "process-limit",
            f"{refused}: {limit}.",
            f"Raise the limit ({limit.how_to_set.format('N')}) to allow about {_AMPLE_PER_WORKER} "
            "for each Unity player, or use fewer environments.",
        )
    if what == "thread" and sys.platform != "win32":
        # A thread also needs address space for its stack, and Python does not say which was short.
        address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
        if address_space != resource.RLIM_INFINITY:
            size = limits.describe_bytes(address_space)
            return KnownFailure(
                "out-of-memory",
                f"{refused}. Each needs address space, which `ulimit -v` limits to {size}.",
                "Raise that limit, or use fewer environments.",
            )
    return KnownFailure("process-limit", f"{refused}.")


def _tight_limit(wanted: int) -> _Limit | None:
    """The limit that leaves the least room, if that is less than `wanted`."""
    in_force = [
        _Limit("the container's pids limit", "--pids-limit {} in Docker", most, in_use)
        for most, in_use in limits.cgroup_pids()
    ]
    if users := _users_limit(wanted):
        in_force.append(users)
    tight = [limit for limit in in_force if limit.free < wanted]
    return min(tight, key=lambda limit: limit.free, default=None)


def _users_limit(wanted: int) -> _Limit | None:
    """Returns the limit of `ulimit -u`, or None on Windows, for root, or if it is far off."""
    if sys.platform != "win32" and os.getuid() != 0:
        most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        if most != resource.RLIM_INFINITY and most - _count_on_machine() < wanted:
            mine = [
                each.info["num_threads"] or 1 if sys.platform == "linux" else 1
                for each in psutil.process_iter(["uids", "num_threads"])
                if each.info["uids"] and each.info["uids"].real == os.getuid()
            ]
            return _Limit("the limit of `ulimit -u`", "`ulimit -u {}`", most, sum(mine))
    return None


def _count_on_machine() -> int:
    """Counts the tasks of all users, which is far quicker than asking each process."""
    try:
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    except OSError:
        return len(psutil.pids())
