"""Exit statuses in words: signals, shell conventions and Windows status codes."""

from __future__ import annotations

import signal
import sys
from dataclasses import dataclass

WINDOWS_STATUSES = {
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC000007B: "STATUS_INVALID_IMAGE_FORMAT",
    0xC000008E: "STATUS_FLOAT_DIVIDE_BY_ZERO",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC000012D: "STATUS_COMMITMENT_LIMIT",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000139: "STATUS_ENTRYPOINT_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",
    0x80000003: "STATUS_BREAKPOINT",
}
_FIRST_WINDOWS_STATUS = 0x80000000
_SHELL_OFFSET = 128


@dataclass(frozen=True)
class ExitStatus:
    """Describes how a process ended, in words and as a code or signal."""

    words: str
    """Completes "the simulator ...", as in "was ended by SIGSEGV"."""
    exit_code: int | None = None
    signal: str | None = None
    name: str | None = None
    """The name of the signal or Windows status that the return code likely stands for."""


def read_exit_status(returncode: int | None) -> ExitStatus:
    if returncode is None:
        return ExitStatus("was still running")
    if returncode < 0:
        name = _signal_name(-returncode) or f"signal {-returncode}"
        return ExitStatus(f"was ended by {name}", signal=name, name=name)
    if returncode >= _FIRST_WINDOWS_STATUS:
        status = WINDOWS_STATUSES.get(returncode)
        words = f"ended with status 0x{returncode:08X}" + (f" ({status})" if status else "")
        return ExitStatus(words, exit_code=returncode, name=status)
    through_shell = None if sys.platform == "win32" else _signal_name(returncode - _SHELL_OFFSET)
    if through_shell:
        words = f"exited with code {returncode} (likely {through_shell}, reported by a shell)"
        return ExitStatus(words, exit_code=returncode, name=through_shell)
    return ExitStatus(f"exited with code {returncode}", exit_code=returncode)


def _signal_name(number: int) -> str | None:
    try:
        return signal.Signals(number).name
    except ValueError:
        return None
