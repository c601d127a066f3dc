"""The conditions and markers that the rows of several topics share."""

from __future__ import annotations

from simherd.cause import Phase, Process
from simherd.diagnosis.evidence import Symptom

SIMULATOR: tuple[Process, ...] = ("simulator",)
OURS: tuple[Process, ...] = ("trainer", "collector")
UNCONNECTED: tuple[Phase, ...] = ("launch", "handshake")
STARTING: tuple[Phase, ...] = ("launch", "handshake", "reset")
RAISED: tuple[Symptom, ...] = ("exit", "exception")
ABRUPT = ("crashed", "killed")
"""A Python error, or one from the loader, ends a process with an exit code, not like this."""
ILLEGAL_INSTRUCTIONS = ("SIGILL", "STATUS_ILLEGAL_INSTRUCTION")
CRASHES = (
    *("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGTRAP", "SIGSYS", *ILLEGAL_INSTRUCTIONS),
    *("STATUS_ACCESS_VIOLATION", "STATUS_STACK_OVERFLOW", "STATUS_HEAP_CORRUPTION"),
    *("STATUS_STACK_BUFFER_OVERRUN", "STATUS_INTEGER_DIVIDE_BY_ZERO", "STATUS_BREAKPOINT"),
    *("STATUS_IN_PAGE_ERROR", "STATUS_FLOAT_DIVIDE_BY_ZERO"),
)
KILLS = (
    *("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"),
    "STATUS_CONTROL_C_EXIT",
)
GAVE_UP = r"Couldn't connect to trainer on port (?P<tried>\d+)"
