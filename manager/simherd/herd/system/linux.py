"""Two ways to have the kernel end a child with its parent, even if neither can run any code."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Callable

assert sys.platform == "linux"

_PR_SET_PDEATHSIG = 1


def kill_when_pipe_closes(end: int, target: int) -> None:
    """Has the kernel send SIGKILL to `target` if the pipe's other end closes while `end` is open.

    `target` is a pid, or minus a group id. Unlike the parent-death signal this reaches a whole
    group, such as a player behind a wrapper script, and does not depend on the launching thread.
    """
    try:
        fcntl.fcntl(end, fcntl.F_SETOWN, target)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, fcntl.fcntl(end, fcntl.F_GETFL) | os.O_ASYNC)
    except OSError:
        pass  # Some sandboxes lack it; the lifeline and the owner's group kill remain.


def parent_death_hook() -> Callable[[], None]:
    """Returns a `preexec_fn` that kills the child when the thread that launched it ends."""
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return die_with_parent
