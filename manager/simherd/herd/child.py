"""A supervised child process: its output is kept, its exit can be waited on, its family ends."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from simherd.files import set_aside
from simherd.herd.capture import Capture
from simherd.herd.system import Family

_KILL_WAIT_S = 2.0
_OUTPUT_WAIT_S = 0.5  # Spent in full only if a process that left the family holds the pipe.

_living: set[Family] = set()


def kill_all_children() -> None:
    for family in list(_living):
        family.kill()


class Child:
    def __init__(
        self,
        command: Sequence[str],
        output: Path,
        *,
        environment: Mapping[str, str] | None = None,
        watches_lifeline: bool = False,
        inherited: Sequence[int] = (),
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_exit` runs on another thread, at once, whatever the caller is busy with."""
        if output.exists():
            set_aside(output)
        self.exited, self._exit_bell = socket.socketpair()
        """Becomes readable when the process has ended."""
        try:
            self._family = Family(
                command, environment, watches_lifeline=watches_lifeline, inherited=inherited
            )
        except BaseException:
            self.exited.close()
            self._exit_bell.close()
            raise
        _living.add(self._family)
        popen = self._family.popen
        assert popen.stdout
        self.pid = popen.pid
        self.returncode: int | None = None
        self._capture = Capture(popen.stdout, output)
        # A thread, because it is the one way of waiting that every system has.
        self._reaper = threading.Thread(target=self._reap, args=(on_exit,), daemon=True)
        self._reaper.start()

    def wait(self, timeout: float) -> bool:
        """Whether the process ended in time."""
        self._reaper.join(max(0.0, timeout))
        return self.returncode is not None

    def terminate(self) -> None:
        if self.returncode is None:
            self._family.terminate()

    def close(self) -> None:
        """Kills what is left of the family, and completes the output file."""
        if self.returncode is None:
            self._family.kill()
        self.wait(_KILL_WAIT_S)
        self._capture.finish(_OUTPUT_WAIT_S)
        self._family.release()
        self.exited.close()

    def _reap(self, on_exit: Callable[[], None]) -> None:
        returncode = self._family.popen.wait()
        self._family.kill()  # Now, before its group id can be reused.
        _living.discard(self._family)
        self.returncode = returncode
        on_exit()
        with self._exit_bell as bell:
            # Data, not just a close: a fork of this process may hold a copy of the socket.
            try:
                bell.send(b"\0")
            except OSError:
                return
