"""Runs a child process, captures its output, and ends it with all that it has started."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from simherd.herd.deadline import Deadline
from simherd.herd.log_files import OutputCapture
from simherd.herd.old_logs import archive_log
from simherd.herd.system import ProcessGroup
from simherd.herd.system.process_limit import start_thread

_KILL_WAIT_S = 2.0
_OUTPUT_WAIT_S = 0.5  # Spent in full only if a process that left the group holds the pipe.

_live_groups: set[ProcessGroup] = set()


def kill_all_children() -> None:
    for group in list(_live_groups):
        group.kill()


class ChildProcess:
    """A child process in a process group of its own, with its output captured to a file.

    If it cannot be started, no process, thread or descriptor is left behind.
    """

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
        self.exited, self._exit_writer = socket.socketpair()
        """Becomes readable when the process has ended."""
        self.returncode: int | None = None
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as undo_pipe:
            undo.enter_context(self.exited)
            undo.enter_context(self._exit_writer)
            self._group = ProcessGroup(
                command, environment, watches_lifeline=watches_lifeline, inherited=inherited
            )
            undo.callback(self._abandon)
            _live_groups.add(self._group)
            popen = self._group.popen
            assert popen.stdout
            self.pid = popen.pid
            self._capture = OutputCapture(undo_pipe.enter_context(popen.stdout), output)
            undo_pipe.pop_all()  # The capture closes it from now on.
            # A thread, because it is the one way of waiting that every system has.
            self._reaper = start_thread(lambda: self._reap(on_exit))
            undo.pop_all()

    @property
    def output_size(self) -> int:
        return self._capture.size

    def wait(self, timeout: float) -> bool:
        """Returns whether the process ended in time."""
        Deadline(timeout).wait_until(lambda: not self._reaper.is_alive(), self._reaper.join)
        return self.returncode is not None

    def terminate(self) -> None:
        if self.returncode is None:
            self._group.terminate()

    def close(self) -> None:
        """Kills what is left of the process group, and completes the output file."""
        if self.returncode is None:
            self._group.kill()
        self.wait(_KILL_WAIT_S)
        self._capture.finish(_OUTPUT_WAIT_S)
        self._group.release()
        self.exited.close()

    def _abandon(self) -> None:
        self._group.kill()
        _live_groups.discard(self._group)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._group.popen.wait(_KILL_WAIT_S)
        self._group.release()

    def _reap(self, on_exit: Callable[[], None]) -> None:
        returncode = self._group.popen.wait()
        self._group.kill()  # Now, before its group id can be reused.
        _live_groups.discard(self._group)
        self.returncode = returncode
        on_exit()
        with self._exit_writer as writer:
            # Data, not just a close: a fork of this process may hold a copy of the socket.
            try:
                writer.send(b"\0")
            except OSError:
                return
