"""Blocks and unblocks the signals that stop a job. A child process inherits what is blocked."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterable, Iterator

STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGBREAK")
STOP_SIGNALS = tuple(getattr(signal, name) for name in STOP_SIGNAL_NAMES if hasattr(signal, name))


@contextlib.contextmanager
def stop_signals_held(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Blocks the signals. A child started in here gets none of them until it unblocks them."""
    if sys.platform == "win32":
        yield
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock_stop_signals() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
