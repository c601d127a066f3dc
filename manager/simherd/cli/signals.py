"""The signals that ask a run to save, export and end."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGBREAK")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


def handle_stop_signals(on_signal: Callable[[int], None]) -> None:
    """Installs the handler for good, since a late duplicate must not cut the exit short."""
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, lambda received, frame: on_signal(received))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_stop_signals() -> None:
    """Call it before exiting. Python restores default actions then, but not for ignored signals."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Blocks the signals. A child started in here gets them after its `handle_stop_signals`."""
    if sys.platform == "win32":
        yield
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
