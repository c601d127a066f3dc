"""The names of a run's files, and ways to write them so that a crash loses nothing."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

CONFIGURATION_FILE = "configuration.yaml"
LOG_FOLDER = "run_logs"
EVENTS_FILE = "events.jsonl"
TIMERS_FILE = "timers.json"
LATEST, PREVIOUS, BEST = "checkpoint.pt", "checkpoint.previous.pt", "best.pt"
"""These three are in each behavior's folder."""
PROGRESS_FILE = "progress.json"
SWEEP_FILE = "sweep.json"
STATUS_FILE = "training_status.json"


def write_atomically(path: Path, data: bytes, is_durable: bool = True) -> None:
    with writing_atomically(path, is_durable) as file:
        file.write(data)


@contextlib.contextmanager
def writing_atomically(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Replace `path` so that a crash at any instant leaves the old content or the new.

    That holds for a power cut only if it `is_durable`, which waits for the disk.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # In a stranger's folder it may be a link to anywhere.
        with partial.open("xb") as file:
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        _replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            error.filename = str(path)
        raise
    if is_durable:
        _sync_folder(path.parent)


def remove_partial_files(folder: Path) -> None:
    """Deletes what a kill in the middle of `write_atomically` left behind."""
    for partial in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):
            partial.unlink()


def first_free_path(folder: Path, prefix: str, suffix: str = "") -> Path:
    """Returns the path `prefix` + N + `suffix`, with the lowest unused N from 1."""
    paths = (folder / f"{prefix}{number}{suffix}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def set_aside(path: Path) -> Path:
    """Rename `name.ext` to the first free `name.N.ext`, and return where the content now is."""
    target = first_free_path(path.parent, f"{path.stem}.", path.suffix)
    try:
        path.rename(target)
    except OSError:
        return path
    return target


def append_event(path: Path, kind: str, details: Mapping[str, Any]) -> None:
    """Add one line to an events.jsonl. A full disk must not hide the event itself."""
    line = json.dumps({"time": round(time.time(), 3), "kind": kind, **details}) + "\n"
    with contextlib.suppress(OSError), open(path, "a+b", 0, opener=_open_no_link) as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A kill or a full disk has torn the line before.
                line = "\n" + line
        file.write(line.encode())


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _replace(source: Path, target: Path) -> None:
    # On Windows a virus scanner or Unity's importer briefly holds new files open.
    for pause in (0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ():
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    source.replace(target)


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot; the rename is still atomic there.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def run_holding(config: object) -> Path | None:
    """Returns the run in whose folder a config file lies, if it lies in one."""
    if not isinstance(config, Path):
        return None
    folder = config.parent.parent if config.parent.name == LOG_FOLDER else config.parent
    if not config.name.startswith("configuration."):
        return None
    has_saved = any(map(_is_checkpoint, folder.glob("*/*.pt")))
    return folder if has_saved or os.path.isdir(folder / LOG_FOLDER) else None


def _is_checkpoint(path: Path) -> bool:
    """Goes by the name, since a project may keep other .pt files beside a config of its own."""
    is_numbered = path.name.startswith(f"{path.parent.name}-")
    return is_numbered or path.name in (LATEST, PREVIOUS, BEST)


def is_inside(path: Path, folder: Path) -> bool:
    """Checks the path as written and with its links followed. A disk may ignore letter case."""
    if "\0" in str(path):
        return False
    for spelling in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for place in (spelling, *spelling.parents):
            with contextlib.suppress(OSError):
                if place.samefile(folder):
                    return True
    return False
