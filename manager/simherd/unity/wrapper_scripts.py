"""Scripts that users give in place of a player, and the ways in which they go wrong."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from simherd.diagnosis.evidence import Finding

_LONGEST_READ = 64 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_SHELL = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
_USES_ARGUMENTS = re.compile(rb"\$\{?[@*1-9]|%~?\w*[*1-9]|\bgetopts\b|(?m:^\s*(source|\.) )")


def check_script(executable: Path) -> None:
    """Raises a `Finding` for a script that the system cannot start."""
    first_line = _start_of(executable).partition(b"\n")[0]
    if sys.platform == "win32":
        return
    if first_line.startswith(_BYTE_ORDER_MARK + b"#!"):
        raise Finding(
            "missing-lib",
            f"The script {executable} begins with a byte order mark, which hides its #! line.",
            "Save it as UTF-8 without BOM.",
        )
    words = os.fsdecode(first_line).removeprefix("#!").split()
    if not first_line.startswith(b"#!") or not words:
        return
    through_env = Path(words[0]).name == "env" and len(words) == 2
    # Some interpreters overlook a carriage return after an option. No shell does.
    if first_line.endswith(b"\r") and (len(words) == 1 or through_env or _SHELL.match(first_line)):
        raise Finding(
            "missing-lib",
            f"The script {executable} has Windows line endings (CRLF), so its #! line names no "
            "interpreter.",
            f"Save it with LF line endings, or run: dos2unix {shlex.quote(str(executable))}",
        )
    interpreter = words[1] if through_env and not words[1].startswith("-") else words[0]
    if not (shutil.which(interpreter) or os.path.exists(interpreter)):
        raise Finding(
            "missing-lib",
            f"The script {executable} needs the interpreter {interpreter}, which is not installed.",
            "Install it, or correct the script's #! line.",
        )


def script_facts(executable: Path) -> dict[str, str]:
    """For the diagnosis: whether this is a `wrapper`, and whether it `drops_arguments`."""
    text = _start_of(executable)
    is_batch_file = executable.suffix.lower() in (".bat", ".cmd")
    if not (is_batch_file or text.startswith(b"#!")):
        return {}
    facts = {"wrapper": str(executable)}
    if (is_batch_file or _SHELL.match(text)) and not _USES_ARGUMENTS.search(text):
        facts["drops_arguments"] = "yes"
    return facts


def _start_of(executable: Path) -> bytes:
    try:
        with executable.open("rb") as file:
            return file.read(_LONGEST_READ)
    except OSError:
        return b""
