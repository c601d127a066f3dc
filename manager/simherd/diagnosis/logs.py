"""Reading other programs' logs: bounded, printable, and without the lines that mean nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import Counter
from pathlib import Path
from typing import BinaryIO

HEAD_BYTES = 64 * 1024
TAIL_BYTES = 256 * 1024
GAP_NOTE = b"\n[simherd dropped older output here]\n"
"""Stands in a shortened log where its middle was."""
_LONGEST_LINE = 240
_QUOTED_LINES = 8

# Every one of these also fills the logs of healthy runs.
_NOISE = re.compile(
    r"""Fallback\ handler\ could\ not\ load\ library | Unable\ to\ preload\ the\ following\ plugins
    | ScreenSelector\.so | ^ALSA\ lib | ^(ERROR|WARNING):\ Shader | Shader\ Unsupported
    | GfxDevice | Vulkan\ detection | ^\[UnityMemory\] | "memorysetup- | Failed\ Allocations
    | \[ALLOC_ | ^\#\#utp: | Memory\ Statistics | worker\ threads\ for\ Enlighten | Thread\ ->\ id
    | ^\s+(Peak|Initial|Current|Requested|Large|Used|Overflow|StackAllocators)\b
    | ^\s+\d+B:\ \d+\ Subsections | ^\s*GLX?_\w+\ GLX?_ | ^Mono\ (config\ )?path | ^\[Subsystems\]
    | ^UnloadTime | ^\(Filename: | ^UnityEngine\.(Debug|Logger|StackTraceUtility)
    | ^\s+(Version:\ +NULL|Renderer:\ Null|Vendor:\ +Unity)
    """,
    re.VERBOSE,
)
_SCRIPT_FRAME = re.compile(r"\s+at |[\w.`<>/+\[\],]+:[\w.<>`]+ ?\(")
_NUMBER = re.compile(r"\d+")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The same text, with nothing in it that a terminal would act on."""
    text = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def read_log(path: Path, offset: int = 0, end: int | None = None) -> str:
    """The log from `offset`; of a long one, the start and the end. Empty if it cannot be read."""
    return _as_text(_read_bytes(path, offset, end)[0])


def _read_bytes(path: Path, offset: int, end: int | None = None) -> tuple[bytes, int]:
    """Returns the bytes, and the position at which the reading ended."""
    try:
        if not path.is_file():  # A user's -logFile may be a pipe or a device.
            return b"", offset
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            size = size if end is None else min(size, end)
            start = file.seek(offset if offset <= size else 0)  # If shorter, it was rewritten.
            if size - start <= HEAD_BYTES + TAIL_BYTES:
                return file.read(size - start), file.tell()
            head = file.read(HEAD_BYTES)
            file.seek(size - TAIL_BYTES)
            return head + b"\n" + file.read(TAIL_BYTES), file.tell()
    except OSError:
        return b"", offset


def _as_text(data: bytes) -> str:
    """Decodes a log, without the zeros that remain where it was shortened under its writer."""
    return data.replace(b"\0", b"").decode("utf-8", errors="replace").replace("\r\n", "\n")


def last_lines(text: str) -> str:
    """The last few lines that say something, with repeats folded."""
    lines: list[str] = []
    for line in filter(_is_informative, reversed(text.splitlines())):
        if line not in lines:
            lines.append(line)
        if len(lines) == _QUOTED_LINES:
            break
    return quote(lines[::-1])


def lines_from(text: str, position: int) -> str:
    """The line at `position` and what follows it, such as an exception and its frames."""
    start = text.rfind("\n", 0, position) + 1
    first, *rest = text[start : start + HEAD_BYTES].splitlines()
    following = itertools.takewhile(lambda line: line != first, filter(_is_informative, rest))
    return quote([first, *itertools.islice(following, _QUOTED_LINES - 1)])


def commonest_line(text: str) -> str:
    """The message that is logged most often, with N for any number in it that varies."""
    lines = [line[: _LONGEST_LINE + 1] for line in text.splitlines()[1:-1] if line.strip()]
    messages = [line for line in lines if not _SCRIPT_FRAME.match(line) and _is_informative(line)]
    if len(messages) * 100 < len(lines):  # Then the noise itself is what floods.
        messages = lines
    shapes = [_NUMBER.sub("N", line) for line in messages]
    if not shapes:
        return quote([text[-_LONGEST_LINE:].strip()])
    ((shape, _),) = Counter(shapes).most_common(1)
    forms = {line for line, other in zip(messages, shapes, strict=True) if other == shape}
    return quote([forms.pop() if len(forms) == 1 else shape])


def _is_informative(line: str) -> bool:
    return bool(line.strip()) and not _NOISE.search(line[:_LONGEST_LINE])


def quote(lines: list[str]) -> str:
    """These lines as a report shows them."""
    cut = (line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines)
    return printable("\n".join(line.rstrip() for line in cut))


class LogFollower:
    """Reads the whole lines that a process adds to its log. Make it before the process starts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = os.fspath(path)
        self.offset = 0
        self.healthy_offset = 0
        """How much had been written when the process last showed that it works."""
        self._before = self._version()
        self._file: BinaryIO | None = None

    def size(self) -> int:
        """Returns the log's size, cheaply enough for every step. It is 0 before `attach`."""
        try:
            return self._file.seek(0, os.SEEK_END) if self._file else 0
        except OSError:
            return 0

    def attach(self) -> None:
        """Opens the file for `size`, if the process has begun to write it."""
        if not self._file and not self.is_stale() and os.path.isfile(self.path):
            with contextlib.suppress(OSError):
                self._file = self.path.open("rb", buffering=0)

    def note_healthy(self) -> None:
        if not self._file and os.access(self._name, os.F_OK):  # Quicker than a failing stat.
            self.attach()
        self.healthy_offset = self.size()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def is_stale(self) -> bool:
        """Whether the file is still as the process found it, or missing."""
        return self._version() == self._before

    def read_new(self) -> str:
        if self.is_stale():
            return ""
        data, end = _read_bytes(self.path, self.offset)
        whole, newline, unfinished = data.rpartition(b"\n")
        self.offset = end - len(unfinished) if len(unfinished) <= _LONGEST_LINE else end
        return _as_text(whole + newline)

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns
