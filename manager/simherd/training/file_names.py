"""The name of each behavior's folder and models, which is the behavior's own wherever it can be."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from simherd.files import CONFIGURATION_FILE, LOG_FOLDER
from simherd.training.results import file_name

_LONGEST_FILE = ".{}-999999999999.onnx.partial"
_OTHER_FILES = (LOG_FOLDER, CONFIGURATION_FILE, "report.html", "from-mlagents")
_KEPT_LETTERS = 24

_log = logging.getLogger(__name__)


def substitute_name(behavior: str) -> str:
    """For a name that the disk refuses, or whose files would be those of another behavior."""
    start = re.sub(r"\W+", "_", behavior[:_KEPT_LETTERS])
    return f"{start}~{zlib.crc32(behavior.encode(errors='replace')):08x}"


def is_named_for(folder: str, behavior: str) -> bool:
    """Whether a run on any system may have given the behavior this folder."""
    names = (behavior, file_name(behavior), substitute_name(behavior))
    return folder in names or unquote(folder) == behavior


def choose_name(run: Path, behavior: str, taken: Iterable[str]) -> str:
    """For a behavior that has no folder yet. `taken` are the names of the other behaviors."""
    name = file_name(behavior)
    ignores_case = (run / LOG_FOLDER.upper()).exists()

    def as_compared(entries: Iterable[str]) -> set[str]:
        if ignores_case:
            return {unicodedata.normalize("NFC", entry).casefold() for entry in entries}
        return set(entries)

    in_use = itertools.chain(_OTHER_FILES, *map(_entries_of, taken))
    if as_compared(_entries_of(name)) & as_compared(in_use):
        reason = "its own name would clash with other files of the run"
    elif not _is_accepted(run, name):
        reason = "the disk does not accept its own name"
    else:
        return name
    name = substitute_name(behavior)
    _log.info("The files of behavior %s are named %s, since %s.", behavior, name, reason)
    return name


def _entries_of(name: str) -> tuple[str, ...]:
    return name, f"{name}.onnx", f"{name}-best.onnx"


def _is_accepted(run: Path, name: str) -> bool:
    """By trying, since limits on length and letters differ between disks as well as systems."""
    folder = run / name
    trial = folder / _LONGEST_FILE.format(name)
    try:
        folder.mkdir(exist_ok=True)
        trial.touch()
        trial.unlink()
    except (OSError, ValueError):
        return False
    finally:
        with contextlib.suppress(OSError, ValueError):
            folder.rmdir()  # Only if it is empty: a start that fails must leave nothing.
    return True
