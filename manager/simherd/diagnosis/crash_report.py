"""Reads the stack that Unity or Mono logs when a player crashes in native code."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath

from simherd.diagnosis import logs

HEADLINE = re.compile(
    r"(?m)Caught fatal signal|Got an? \w+ while executing native code"
    r"|Receiving unhandled NULL exception|^Crash!!!|^Received signal SIG[A-Z]+"
)
# Unity also prints these after ordinary log lines, if stack traces are set to Full.
_STACK_TITLE = re.compile(r"Obtained \d+ stack frames|Native stacktrace:|OUTPUTTING STACK TRACE")
_NATIVE_FRAMES = (
    re.compile(r"0x[0-9A-F]{8,16} \((?P<module>[^()]+)\)"),  # Windows
    re.compile(r"0x[0-9a-f]+ - (?P<module>.+?)(?: :|$)"),  # Mono
    re.compile(r"(?P<module>/.+?)\([^()]*\) \[0x[0-9a-f]+\]"),  # glibc's backtrace
    re.compile(r"\d+ +(?P<module>\S+) +0x[0-9a-f]{8,16} "),  # macOS's backtrace
    re.compile(r"#\d+ +0x[0-9a-f]+ (?:.* from (?P<module>/.+))?"),  # Unity on Linux and macOS; gdb
)
_MANAGED_FRAME = re.compile(r"at (?!<unknown>)\S.*(<0x[0-9a-f]+>|\[0x[0-9a-f]+\])")
_STACK_ENDS = re.compile(
    r"END OF STACKTRACE|Call Stack for Thread|Debug info from gdb|External Debugger Dump"
)
# The crash handler's own frames are on top, and these libraries only pass a caller's fault on.
_UNINVOLVED_LIBRARY = re.compile(
    r"(?i)(lib)?mono(bdwgc|sgen|$|[-.])|lib(c|m|dl|pthread|stdc\+\+|c\+\+(abi)?|gcc_s)[-.]|ld-linux"
    r"|libsystem_|libobjc|libdyld|ntdll|kernel(32|base)|ucrtbase|msvc[pr]|vcruntime|\?+$|unknown$"
)
_ENGINE = re.compile(r"(?i)Unity(Player)?(\.\w+)?$|.*\.(x86_64|x86|exe)$")
_SCRIPTS = re.compile(r"Mono JIT Code|GameAssembly|lib_burst_generated")
_DRIVER = re.compile(
    r"(?i)libnvidia|nv(wgf|ogl|d3d|ldumd|cuda)|libcuda|ati(dxx|o6|umd)|amd(xx|xc|vlk)"
    r"|igd?(\d|c\d|umd|xe)|ig\w+icd|\w+_dri\.so|libgallium|libLLVM|libvulkan|lib(E?GLX?)[._]|d3d1\d"
    r"|dxgi|opengl32|AGX|AMDRadeon|AppleIntel"
)
_GRPC = re.compile(r"(lib)?grpc_csharp_ext")
_SYSTEM_LIBRARY = re.compile(
    r"(?i)/(usr/)?lib(64)?/.*\.so\.\d[^/]*$|(AppKit|(Core)?Foundation|Metal|libdispatch\.dylib)$"
    r"|(user32|win32u|gdi32(full)?|ws2_32|mswsock|combase|ole32|rpcrt4|audioses)(\.dll)?$"
)
_SHOWN_NATIVE = 12
_SHOWN_MANAGED = 4
_LONGEST_FRAME = 500


@dataclass(frozen=True)
class CrashReport:
    """Holds what a log says about a native crash."""

    quote: str
    """The headline and the frames that matter."""
    facts: dict[str, str]
    """Whether there are `frames`, and what crashed: a `plugin`, a `driver`, `grpc` and so on."""


@dataclass(frozen=True)
class _Frame:
    """One native frame of a crashed player's stack."""

    line: str
    path: str | None
    """The path of its library, or only that library's name."""


def read_crash_report(text: str, has_crashed: bool) -> CrashReport | None:
    """Finds a crash in a log. A stack without a headline counts only if `has_crashed`."""
    start = HEADLINE.search(text)
    if not start and has_crashed:
        start = max(_STACK_TITLE.finditer(text), key=re.Match.start, default=None)
    if not start:
        return None
    line_start = text.rfind("\n", 0, start.start()) + 1
    headline, *rest = text[line_start:].splitlines()
    lines = [
        line[:_LONGEST_FRAME].strip()
        for line in itertools.takewhile(lambda line: not _STACK_ENDS.search(line), rest)
    ]
    native = list(filter(None, map(_native_frame, lines)))
    managed = list(filter(_MANAGED_FRAME.match, lines))
    if not native and not managed:
        return CrashReport(logs.lines_from(text, line_start), {})

    facts = {"frames": "yes"}
    first_shown = 0
    for index, frame in enumerate(native):
        # A Windows path splits at either kind of slash.
        if frame.path and not _UNINVOLVED_LIBRARY.match(module := PureWindowsPath(frame.path).name):
            facts |= _classify_library(module, frame.path)
            first_shown = max(0, index - 2)
            break
    shown = [frame.line for frame in native[first_shown : first_shown + _SHOWN_NATIVE]]
    # An abort is usually announced just before: a failed assertion, or a complaint from malloc.
    before = logs.last_lines(text[:line_start]).splitlines()[-1:]
    before = [line for line in before if not line.startswith("====")]
    return CrashReport(logs.quote([*before, headline, *shown, *managed[:_SHOWN_MANAGED]]), facts)


def _native_frame(line: str) -> _Frame | None:
    for pattern in _NATIVE_FRAMES:
        if found := pattern.match(line):
            return _Frame(line, found["module"])
    return None


def _classify_library(module: str, path: str) -> dict[str, str]:
    if _SCRIPTS.match(module):
        return {}
    # On Linux a library has a suffix, so a file without one is the player itself.
    if _ENGINE.match(module) or (
        path.startswith("/")
        and "." not in module
        and "/Contents/" not in path
        and ".framework/" not in path
    ):
        return {"engine": module}
    if _DRIVER.match(module):
        return {"driver": module}
    if _GRPC.match(module):
        return {"grpc": module}
    return {"system_library" if _SYSTEM_LIBRARY.match(path) else "plugin": module}
