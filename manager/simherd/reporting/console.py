"""Log records on the console: `[INFO] ...` to stdout, and anything worse to stderr."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator

from simherd.diagnosis.logs import printable


class _ConsoleHandler(logging.Handler):
    """Prints log records as plain text, through the live view while there is one."""

    stderr_mark = ""
    printer: Callable[[str], None] | None = None
    prints_warnings = False

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        if stream is None:
            return
        # Behavior names and log lines come from the simulator, and must stay text.
        line = printable(f"[{record.levelname}] {self.format(record)}\n")
        printer = self.printer if stream is sys.stdout or self.prints_warnings else None
        if printer:
            stream = sys.stdout
        if stream is sys.stderr:
            line = "".join(self.stderr_mark + part for part in line.splitlines(keepends=True))
        encoding = stream.encoding or "utf-8"
        try:
            (printer or stream.write)(line.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError:
            # A closed terminal or pipe must not keep a run from saving, or change its exit code.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def log_to_console(debug: bool = False, stderr_mark: str = "") -> None:
    """Prints simherd's log. `stderr_mark` starts our lines on stderr, for the guardian to see."""
    logger = logging.getLogger("simherd")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    handler = _ConsoleHandler()
    handler.stderr_mark = stderr_mark
    logger.handlers = [handler]


@contextlib.contextmanager
def printing_through(printer: Callable[[str], None], warnings_too: bool) -> Iterator[None]:
    """Sends the log through `printer`, for a view that shares the terminal with it."""
    handlers = [h for h in logging.getLogger("simherd").handlers if isinstance(h, _ConsoleHandler)]
    for handler in handlers:
        handler.printer, handler.prints_warnings = printer, warnings_too
    try:
        yield
    finally:
        for handler in handlers:
            handler.printer = None
