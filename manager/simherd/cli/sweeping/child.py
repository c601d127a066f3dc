"""Runs one simherd command for a sweep: `python -m simherd.cli.sweeping.child OUT ARGUMENTS`.

What it prints on stdout goes to the file OUT, unless that is empty.
"""

from __future__ import annotations

import contextlib
import os
import sys

from simherd.cli.main import main
from simherd.herd import system
from simherd.herd.system.process_limit import start_thread

WATCHES_LIFELINE = sys.platform != "win32"
"""On Windows, the sweep's job object ends this process."""


def _leave_with_sweep() -> None:
    os.read(0, 1)
    system.end_own_group()


if __name__ == "__main__":
    if WATCHES_LIFELINE:
        start_thread(_leave_with_sweep)
    out, *arguments = sys.argv[1:]
    with contextlib.ExitStack() as stack:
        if out:
            file = stack.enter_context(open(out, "w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stdout(file))
        sys.exit(main(arguments))
