"""A child process that outlasts a signal to the whole job for as long as its parent does."""

from __future__ import annotations

import contextlib
import signal
import subprocess
from typing import Any

import psutil

from simherd.herd.system.signal_mask import STOP_SIGNALS, stop_signals_held

_KILL_WAIT_S = 2.0


class ShieldedProcess(subprocess.Popen[bytes]):
    """A child process that blocks each stop signal which its parent handles or ignores.

    A signal that would kill the parent stays unblocked, so that the child ends with it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        survived = [each for each in STOP_SIGNALS if signal.getsignal(each) is not signal.SIG_DFL]
        with stop_signals_held(survived):
            super().__init__(*args, **kwargs)

    def terminate(self) -> None:
        """Kills the process and its descendants with SIGKILL, since SIGTERM may be blocked."""
        if self.poll() is not None:
            return
        process = psutil.Process(self.pid)
        process.suspend()  # Otherwise it could start a new child while the others are killed.
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.Error):
                each.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(_KILL_WAIT_S)
