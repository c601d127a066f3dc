"""The signals that ask a run to save, export and end."""

from __future__ import annotations

import signal
from collections.abc import Callable

from simherd.herd.system.signal_mask import STOP_SIGNALS, stop_signals_held, unblock_stop_signals

__all__ = ["STOP_SIGNALS", "handle_stop_signals", "ignore_stop_signals", "stop_signals_held"]


def handle_stop_signals(on_signal: Callable[[int], None]) -> None:
    """Installs the handler for good, since a late duplicate must not cut the exit short."""
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, lambda received, frame: on_signal(received))
    unblock_stop_signals()


def ignore_stop_signals() -> None:
    """Call it before exiting. Python restores default actions then, but not for ignored signals."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
