"""Process control on Windows, with job objects. The kernel ends one when its handle closes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from subprocess import Popen

import psutil

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # No crash dialog, which would look like a hang.
_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE
_kernel32.OpenProcess.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, flattened."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("active_processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class Job:
    """A Windows job object, whose processes are all killed when it is closed."""

    def __init__(self) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel32.CreateJobObjectW(None, None)))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        _checked(
            _kernel32.SetInformationJobObject(
                self._handle,
                _EXTENDED_LIMIT_INFORMATION,
                ctypes.byref(limits),
                ctypes.sizeof(limits),
            )
        )

    def adopt(self, suspended: subprocess.Popen[bytes]) -> None:
        """Adds a suspended process to the job and resumes it, so that no child of it escapes."""
        try:
            opened = _kernel32.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, suspended.pid)
            process = wintypes.HANDLE(_checked(opened))
            try:
                _checked(_kernel32.AssignProcessToJobObject(self._handle, process))
            finally:
                _kernel32.CloseHandle(process)
            psutil.Process(suspended.pid).resume()
        except BaseException:
            suspended.kill()
            raise

    def kill(self) -> None:
        if self._handle:
            _kernel32.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        handle, self._handle = self._handle, wintypes.HANDLE()
        if handle:
            _kernel32.CloseHandle(handle)


class ProcessGroup:
    """Starts a child in a new job object, so that all that it starts can be ended with it.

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
        """The job object takes the place of a lifeline, and sockets cannot be `inherited`."""
        assert not inherited
        command, environment = _without_launcher(command, environment)
        self._job = Job()
        try:
            self.popen = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                # A console of its own keeps Ctrl-C and Ctrl-Break away.
                creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW,
            )
            self._job.adopt(self.popen)
        except BaseException:
            self.release()
            raise

    def terminate(self) -> None:
        self._job.kill()

    def kill(self) -> None:
        self._job.kill()

    def release(self) -> None:
        self._job.close()


@contextlib.contextmanager
def ward(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Popen[bytes]]:
    """Starts a child that shares this process's console, and cannot outlive it."""
    command, variables = _without_launcher(command, environment)
    with contextlib.closing(Job()) as job:
        child = subprocess.Popen(
            command,
            env=variables,
            stderr=subprocess.PIPE,
            bufsize=0,
            creationflags=_CREATE_SUSPENDED,
        )
        job.adopt(child)
        yield child


def leave_with_guardian() -> None:
    """Does nothing: the guardian's job object ends this process."""


def kill_group(leader: int) -> None:
    """Does nothing: another process's job closes with that process, and ends its members."""


def end_own_group() -> None:
    """Does nothing: the owner's job object ends the group."""


def dump_stack_on_request() -> None:
    """Does nothing: Windows has no signal to ask with."""


def request_stack_dump(pid: int) -> None:
    """Does nothing: Windows has no signal to ask with."""


def yield_to_owner() -> None:
    """Does nothing: only Linux has a scheduling class for this."""


def _without_launcher(
    command: Sequence[str], environment: Mapping[str, str] | None
) -> tuple[Sequence[str], Mapping[str, str] | None]:
    """A venv's python.exe only starts the real one, so its pid says nothing of memory or CPU.

    This starts the real one as that launcher would, which `multiprocessing` does too.
    """
    interpreter: str = getattr(sys, "_base_executable", sys.executable)
    if command[0] != sys.executable or Path(interpreter) == Path(sys.executable):
        return command, environment
    variables = os.environ if environment is None else environment
    return [interpreter, *command[1:]], {**variables, "__PYVENV_LAUNCHER__": sys.executable}


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
