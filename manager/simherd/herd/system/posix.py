"""Process control on Linux and macOS, with process groups and lifeline pipes.

A lifeline is a pipe that only the parent holds open, so it closes when the parent dies.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from subprocess import Popen

from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import RunError
from simherd.herd.system.process_limit import start_thread, starting_process

assert sys.platform != "win32"

if sys.platform == "linux":
    from simherd.herd.system import linux

_LIFELINE_VARIABLE = "SIMHERD_LIFELINE"
_open_lifelines: set[int] = set()


class ProcessGroup:
    """Starts a child in a new process group, so that all that it starts can be ended with it.

    Its output goes to `popen.stdout`.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None,
        *,
        watches_lifeline: bool,
        inherited: Sequence[int] = (),
    ) -> None:
        """A child that `watches_lifeline` gets it as stdin, and leaves when it closes."""
        _keep_lifelines_from_forks()
        self._lifelines: list[int] = []
        before_exec: Callable[[], None] | None = None
        try:
            with contextlib.ExitStack() as stack, starting_process():
                stdin = subprocess.DEVNULL
                if watches_lifeline:
                    stdin, write_end = os.pipe()
                    stack.callback(os.close, stdin)
                    self._hold(write_end)
                if sys.platform == "linux":
                    kill_pipe = [self._hold(end) for end in os.pipe()]
                    before_exec = None if watches_lifeline else linux.parent_death_hook()
                self.popen = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    pass_fds=inherited,
                    preexec_fn=before_exec,
                    start_new_session=True,  # Also keeps the terminal's Ctrl-C away.
                )
            if sys.platform == "linux":
                # Both ends, as a dying process closes them in no certain order, and only the
                # one that is still open can signal. No child has it: a read would signal too.
                for end in kill_pipe:
                    linux.kill_when_pipe_closes(end, -self.popen.pid)
        except BaseException:
            self.release()
            raise

    def terminate(self) -> None:
        _signal_group(self.popen.pid, signal.SIGTERM)

    def kill(self) -> None:
        kill_group(self.popen.pid)

    def release(self) -> None:
        while self._lifelines:
            if (end := self._lifelines.pop()) in _open_lifelines:
                _open_lifelines.remove(end)
                os.close(end)

    def _hold(self, end: int) -> int:
        self._lifelines.append(end)
        _open_lifelines.add(end)
        return end


@contextlib.contextmanager
def ward(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Popen[bytes]]:
    """Starts a child that shares this process's terminal and group, and cannot outlive it."""
    read_end, lifeline = os.pipe()
    try:
        with starting_process():
            child = subprocess.Popen(
                command,
                env={**environment, _LIFELINE_VARIABLE: str(read_end)},
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=[read_end],
            )
        if sys.platform == "linux":
            linux.kill_when_pipe_closes(read_end, child.pid)
        yield child
    except KnownFailure as failure:
        raise RunError(cause_of(failure, "trainer", "launch")) from failure
    finally:
        os.close(lifeline)
        os.close(read_end)


def leave_with_guardian() -> None:
    """Makes this process, which `ward` has started, exit as soon as its parent is gone."""
    lifeline = int(os.environ.pop(_LIFELINE_VARIABLE))
    os.set_inheritable(lifeline, False)

    def leave_when_closed() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    start_thread(leave_when_closed)


def kill_group(leader: int) -> None:
    _signal_group(leader, signal.SIGKILL)


def end_own_group() -> None:
    """Ends this process's group, if it leads one."""
    if os.getpgrp() == os.getpid():
        kill_group(os.getpid())


def dump_stack_on_request() -> None:
    faulthandler.register(signal.SIGURG, all_threads=True)


def request_stack_dump(pid: int) -> None:
    # SIGURG, because it does nothing to a process that has not yet set its handler.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGURG)


def yield_to_owner() -> None:
    """Keeps this worker from preempting its owner, which may have other workers still to wake."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _signal_group(leader: int, number: int) -> None:
    # macOS answers EPERM for a group that has only zombies left.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


@functools.cache
def _keep_lifelines_from_forks() -> None:
    """Closes the lifelines in a fork (a DataLoader, say), which would keep the children alive."""

    def close_all() -> None:
        while _open_lifelines:
            os.close(_open_lifelines.pop())

    os.register_at_fork(after_in_child=close_all)
