"""What the trainer leaves for its guardian, in a folder that the two share."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from simherd.cause import Cause
from simherd.files import append_event
from simherd.herd import system

FOLDER_VARIABLE = "SIMHERD_GUARDIAN"
TERMINAL_VARIABLE = "SIMHERD_STDERR_IS_TERMINAL"
STACK_FILE = "stack.log"
OWN_LINE_MARK = "\x1e"
"""Starts the trainer's own lines on stderr. They quote other processes, so they are no evidence."""
_NOTES_FILE = "notes.jsonl"


@dataclass
class TrainerNotes:
    """What the trainer has told the guardian of its run so far."""

    run: Path | None = None
    env_path: str | None = None
    is_on_ray: bool = False
    has_stepped: bool = False
    exit_code: int | None = None
    """None if the trainer never came to an orderly end."""
    cause: Cause | None = None


def read_notes(folder: Path) -> TrainerNotes:
    notes = TrainerNotes()
    with contextlib.suppress(OSError, ValueError):
        for line in map(json.loads, (folder / _NOTES_FILE).read_text().splitlines()):
            if line["kind"] == "run":
                notes.run = line["path"] and Path(line["path"])
                notes.env_path, notes.is_on_ray = line["env_path"], line["is_on_ray"]
            elif line["kind"] == "step":
                notes.has_stepped = True
            else:
                notes.exit_code = line["exit_code"]
                notes.cause = line["cause"] and Cause.from_dict(line["cause"])
    return notes


class GuardianLink:
    """Writes the trainer's notes for the guardian. With no guardian, they go nowhere."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.is_guarded = folder is not None
        self.own_line_mark = OWN_LINE_MARK if folder else ""
        # Under a guardian, the trainer's own stderr is a pipe.
        self.stderr_is_terminal = bool(os.environ.pop(TERMINAL_VARIABLE, "")) or sys.stderr.isatty()

    @classmethod
    def from_environment(cls) -> GuardianLink:
        folder = os.environ.pop(FOLDER_VARIABLE, None)
        if folder is None:
            return cls(None)
        system.leave_with_guardian()
        with contextlib.suppress(OSError):
            faulthandler.enable(os.open(Path(folder, STACK_FILE), os.O_WRONLY | os.O_CREAT))
        return cls(Path(folder))

    def note_run(self, path: Path | None, env_path: str | None, is_on_ray: bool) -> None:
        self._note("run", path=path and str(path), env_path=env_path, is_on_ray=is_on_ray)

    def note_first_step(self) -> None:
        self._note("step")

    def note_end(self, exit_code: int, cause: Cause | None) -> None:
        self._note("end", exit_code=exit_code, cause=cause and cause.to_dict())

    def _note(self, kind: str, **details: object) -> None:
        if self._folder:
            append_event(self._folder / _NOTES_FILE, kind, details)
