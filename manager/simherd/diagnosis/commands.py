"""Writes a command as the user can paste it."""

from __future__ import annotations

import shlex
import subprocess
import sys


def command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
