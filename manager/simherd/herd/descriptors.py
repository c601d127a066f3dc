"""The open files that a herd needs."""

from __future__ import annotations

import sys

import psutil

from simherd.diagnosis.evidence import Finding
from simherd.herd import system
from simherd.herd.waiter import MOST_SOCKETS

_DESCRIPTORS_PER_WORKER = 8
_SOCKETS_PER_WORKER = 2
_SPARE_DESCRIPTORS = 32


def reserve_descriptors(workers: int) -> None:
    if workers * _SOCKETS_PER_WORKER > MOST_SOCKETS:
        raise Finding(
            "fd-limit",
            f"On this system one herd can wait on {MOST_SOCKETS // _SOCKETS_PER_WORKER} workers, "
            f"not {workers}.",
            "Use fewer environments, with more training areas in each.",
        )
    in_use = 0
    if sys.platform != "win32":
        in_use = psutil.Process().num_fds()
    needed = in_use + workers * _DESCRIPTORS_PER_WORKER + _SPARE_DESCRIPTORS
    if (limit := system.raise_descriptor_limit(needed)) < needed:
        raise Finding(
            "fd-limit",
            f"{workers} workers need {needed} open files, but the limit is {limit}.",
            f"Raise the hard limit (`ulimit -n {needed}`, or --ulimit nofile={needed} in Docker), "
            "or use fewer environments.",
        )
