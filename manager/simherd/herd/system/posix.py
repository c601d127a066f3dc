"""Linux and macOS: a family is a process group."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from subprocess import Popen

from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError
from simherd.herd.system.process_limit import start_thread, starting_process

assert sys.platform != "win32"

if sys.platform == "linux":
    from simherd.herd.system import linux

_LIFELINE_VARIABLE = "SIMHERD_LIFELINE"
_open_lifelines: set[int] = set()


class Family:
    """A child and all that it starts. Its output goes to `popen.stdout`."""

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
                    tripwire = [self._hold(end) for end in os.pipe()]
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
                # one that is still open can signal. No child has this pipe: a read would trip it.
                for end in tripwire:
                    linux.kill_when_pipe_closes(end, -self.popen.pid)
        except BaseException:
            self.release()
            raise

    def terminate(self) -> None:
        _signal_group(self.popen.pid, signal.SIGTERM)

    def kill(self) -> None:
        kill_family(self.popen.pid)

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
    """A child that shares this process's terminal and group, and cannot outlive it."""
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
    except Finding as finding:
        raise RunError(cause_of(finding, "trainer", "launch")) from finding
    finally:
        os.close(lifeline)
        os.close(read_end)


def leave_with_guardian() -> None:
    """In a `ward`."""
    lifeline = int(os.environ.pop(_LIFELINE_VARIABLE))
    os.set_inheritable(lifeline, False)

    def leave_when_closed() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    start_thread(leave_when_closed)


def kill_family(leader: int) -> None:
    _signal_group(leader, signal.SIGKILL)


def end_own_family() -> None:
    """Ends this process's group, if it leads one."""
    if os.getpgrp() == os.getpid():
        kill_family(os.getpid())


def dump_stack_on_request() -> None:
    faulthandler.register(signal.SIGURG, all_threads=True)


def request_stack_dump(pid: int) -> None:
    # SIGURG, because it does nothing to a process that has not yet set its handler.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGURG)


def yield_to_owner() -> None:
    """Waking this process no longer preempts its owner, which may have others still to wake."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def raise_descriptor_limit(needed: int) -> int:
    """Raises the soft limit to `needed` as far as allowed, and returns the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return needed
    wanted = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _signal_group(leader: int, number: int) -> None:
    # macOS answers EPERM for a group that has only zombies left.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


@functools.cache
def _keep_lifelines_from_forks() -> None:
    """A fork of the owner (a DataLoader, say) would otherwise keep the children alive."""

    def close_all() -> None:
        while _open_lifelines:
            os.close(_open_lifelines.pop())

    os.register_at_fork(after_in_child=close_all)
