"""The open files that a herd needs."""

from __future__ import annotations

import contextlib
import sys

import psutil

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.event_loop import MOST_SOCKETS

if sys.platform != "win32":
    import resource

_DESCRIPTORS_PER_WORKER = 8
_SOCKETS_PER_WORKER = 2
_SPARE_DESCRIPTORS = 32


def reserve_descriptors(workers: int) -> None:
    """Lifts a low limit on open files. Raises a `KnownFailure` if these workers cannot fit."""
    if workers * _SOCKETS_PER_WORKER > MOST_SOCKETS:
        raise KnownFailure(
            "fd-limit",
            f"On this system one herd can wait on {MOST_SOCKETS // _SOCKETS_PER_WORKER} workers, "
            f"not {workers}.",
            "Use fewer environments, with more training areas in each.",
        )
    if sys.platform != "win32":  # There sockets and pipes are handles, which have no such limit.
        in_use = psutil.Process().num_fds()
        needed = in_use + workers * _DESCRIPTORS_PER_WORKER + _SPARE_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY or soft >= needed:
            return
        wanted = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
            raise KnownFailure(
                "fd-limit",
                f"{workers} workers need {needed} open files, but the limit is {limit}.",
                f"Raise the hard limit (`ulimit -n {needed}`, or --ulimit nofile={needed} in "
                "Docker), or use fewer environments.",
            )
