"""Copies a child's output into a file of bounded size."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import IO

from simherd.diagnosis.logs import GAP_NOTE, HEAD_BYTES
from simherd.herd.deadline import Deadline
from simherd.herd.system.process_limit import start_thread

LARGEST_LOG = 4 << 20


class OutputCapture:
    """Copies a child's output from its pipe into a file, on a thread.

    It drains the pipe even if the disk is full, so that the child never blocks on it. The file
    appears with the first output. At its size limit, it keeps its start and its newer half.
    """

    def __init__(self, pipe: IO[bytes], path: Path) -> None:
        self.path = path
        self.size = 0
        """That of the file. It can be read on every step, with no system call."""
        self._thread = start_thread(lambda: self._pump(pipe))

    def finish(self, timeout: float) -> None:
        """Waits until all that was written to the pipe is in the file."""
        Deadline(timeout).wait_until(lambda: not self._thread.is_alive(), self._thread.join)

    def _pump(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.ExitStack() as stack:
            file: IO[bytes] | None = None
            while chunk := pipe.read(1 << 16):
                with contextlib.suppress(OSError):
                    file = file or stack.enter_context(self.path.open("w+b", buffering=0))
                    if file.tell() + len(chunk) > LARGEST_LOG:
                        _drop_middle(file)
                    file.write(chunk)
                    self.size = file.tell()


def _drop_middle(file: IO[bytes]) -> None:
    file.seek(-LARGEST_LOG // 2, os.SEEK_CUR)
    newer = file.read()
    file.seek(HEAD_BYTES)
    file.write(GAP_NOTE + newer)
    file.truncate()
