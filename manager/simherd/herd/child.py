"""A supervised child process: its output is kept, its exit can be waited on, its family ends."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from simherd.herd.capture import Capture
from simherd.herd.deadline import Deadline
from simherd.herd.old_logs import archive_log
from simherd.herd.system import Family
from simherd.herd.system.process_limit import start_thread

_KILL_WAIT_S = 2.0
_OUTPUT_WAIT_S = 0.5  # Spent in full only if a process that left the family holds the pipe.

_living: set[Family] = set()


def kill_all_children() -> None:
    for family in list(_living):
        family.kill()


class Child:
    """One child process and its family. If it cannot be started, nothing of it is left."""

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
            archive_log(output)
        self.exited, self._exit_bell = socket.socketpair()
        """Becomes readable when the process has ended."""
        self.returncode: int | None = None
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as undo_pipe:
            undo.enter_context(self.exited)
            undo.enter_context(self._exit_bell)
            self._family = Family(
                command, environment, watches_lifeline=watches_lifeline, inherited=inherited
            )
            undo.callback(self._abandon)
            _living.add(self._family)
            popen = self._family.popen
            assert popen.stdout
            self.pid = popen.pid
            self._capture = Capture(undo_pipe.enter_context(popen.stdout), output)
            undo_pipe.pop_all()  # The capture closes it from now on.
            # A thread, because it is the one way of waiting that every system has.
            self._reaper = start_thread(lambda: self._reap(on_exit))
            undo.pop_all()

    def wait(self, timeout: float) -> bool:
        """Whether the process ended in time."""
        Deadline(timeout).wait_until(lambda: not self._reaper.is_alive(), self._reaper.join)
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

    def _abandon(self) -> None:
        self._family.kill()
        _living.discard(self._family)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._family.popen.wait(_KILL_WAIT_S)
        self._family.release()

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
