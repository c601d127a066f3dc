"""Dying by a signal, or by its nearest equivalent on Windows."""

import ctypes
import os
import signal
import sys
from typing import NoReturn

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
SURVIVABLE = (
    "SIGSTOP",
    "SIGTSTP",
    "SIGTTIN",
    "SIGTTOU",
    "SIGCONT",
    "SIGCHLD",
    "SIGURG",
    "SIGWINCH",
)
_FRAMES = ("PhysicsScene::Simulate(float)", "PlayerLoop()", "PlayerMain(int, char**)")


def exit_at_once(code: int) -> NoReturn:
    """Exit with no clean-up. Windows' codes are unsigned, but `os._exit` takes a C int."""
    os._exit(ctypes.c_int32(code).value)


if sys.platform == "win32":
    _EXIT_CODES = {
        "SIGSEGV": 0xC0000005,
        "SIGABRT": 0xC0000409,
        "SIGBUS": 0xC0000006,
        "SIGILL": 0xC000001D,
        "SIGFPE": 0xC000008E,
        "SIGINT": 0xC000013A,
        "SIGTERM": 1,
        "SIGKILL": 1,
    }
    NAMES = tuple(_EXIT_CODES)

    def raise_signal(name: str) -> None:
        """Exit with the status that the same failure gives on Windows."""
        exit_at_once(_EXIT_CODES[name])

    def _crash_headline(name: str) -> str:
        return "Crash!!!"

else:
    import resource

    NAMES = tuple(signal.Signals.__members__)

    def raise_signal(name: str) -> None:
        """Take the signal's default action, without a core dump. `SURVIVABLE` ones return."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        number = signal.Signals[name]
        if number not in (signal.SIGKILL, signal.SIGSTOP):
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _crash_headline(name: str) -> str:
        return f"Caught fatal signal - signo:{signal.Signals[name].value} code:1 errno:0 addr:(nil)"


def crash_lines(name: str) -> list[str]:
    """What Unity's crash handler logs. It sees only the signals that a crash raises."""
    if name not in _CRASHES:
        return []
    return [
        _crash_headline(name),
        f"Obtained {len(_FRAMES)} stack frames.",
        *(f"#{i}  0x007f3a5c{0x1D40 * (i + 1):06x} in {frame}" for i, frame in enumerate(_FRAMES)),
    ]
