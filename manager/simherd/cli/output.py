"""Standard output and error that cannot hold up a run when nobody reads them any more."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

_MOST_WAITING = 1 << 20
_CHUNK = 4096
_STALLED_AFTER_S = 0.5
_LAST_WAIT_S = 3.0
_GAP = b"\n[simherd dropped older output here, since nobody was reading it]\n"


@contextlib.contextmanager
def output_that_never_blocks() -> Iterator[None]:
    """Keeps a run going under `| less`, a stalled ssh, Ctrl-S, or a parent that does not read."""
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is getattr(sys, f"__{name}__") and _may_block(stream):
                stream.flush()
                queued = _QueuedOutput(getattr(stream.buffer, "raw", stream.buffer))
                text = io.TextIOWrapper(queued, stream.encoding, stream.errors, line_buffering=True)
                setattr(sys, name, text)
                stack.callback(setattr, sys, name, stream)
                stack.callback(queued.wait_until_written, _LAST_WAIT_S)
                stack.callback(text.flush)
        yield


def _may_block(stream: Any) -> bool:
    return stream is not None and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)


class _QueuedOutput(io.RawIOBase):
    """Writes on a thread. Callers wait for that, and so stay in order, unless it is stuck.

    While it is stuck the newest output is kept, since that says how the run ended.
    """

    def __init__(self, target: io.RawIOBase) -> None:
        self._target = target
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._has_gap = False
        self._busy_since: float | None = None
        threading.Thread(target=self._pump, name="simherd-output", daemon=True).start()

    @property
    def name(self) -> str:
        return f"<descriptor {self.fileno()}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._target.fileno()

    def isatty(self) -> bool:
        return self._target.isatty()

    def write(self, data: Any) -> int:
        content = bytes(data)
        if os.getpid() != self._pid:  # A fork has no copy of the thread.
            self._write_all(content)
            return len(content)
        with self._changed:
            self._waiting.extend(content[at : at + _CHUNK] for at in range(0, len(content), _CHUNK))
            self._waiting_bytes += len(content)
            self._changed.notify_all()
            self.wait_until_written(_STALLED_AFTER_S)
            while self._waiting_bytes > _MOST_WAITING:
                self._waiting_bytes -= len(self._waiting.popleft())
                self._has_gap = True
        return len(content)

    def wait_until_written(self, patience_s: float) -> None:
        """Waits for the queue to empty, but gives up once one write has lasted `patience_s`."""
        with self._changed:
            while self._waiting or self._busy_since is not None:
                busy_for = time.monotonic() - (self._busy_since or time.monotonic())
                if busy_for >= patience_s:
                    return
                self._changed.wait(patience_s - busy_for)

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                chunk = self._waiting.popleft()
                self._waiting_bytes -= len(chunk)
                chunk, self._has_gap = _GAP * self._has_gap + chunk, False
                self._busy_since = time.monotonic()
            self._write_all(chunk)

    def _write_all(self, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # A reader that has left is no failure.
            while data:
                if (written := self._target.write(data)) is None:  # Full, and set not to block.
                    time.sleep(0.01)
                data = data[written or 0 :]
