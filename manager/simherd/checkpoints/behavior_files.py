"""One behavior's files in a run: their names, finding the right checkpoint, and adding one.

The files are named for the behavior wherever the disk and the run's other files allow it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from simherd.checkpoints.format import Checkpoint, read_checkpoint
from simherd.checkpoints.replay_file import REPLAY_FILE
from simherd.checkpoints.results import ORIGINALS_FOLDER, behaviors_with_checkpoints
from simherd.checkpoints.status import TrainingStatus
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.files import BEST, CONFIGURATION_FILE, LATEST, LOG_FOLDER, PREVIOUS, write_atomically
from simherd.guarded_read import UnreadableFile

_LONGEST_FILE = ".{}-999999999999.onnx.partial"
_OTHER_FILES = (LOG_FOLDER, CONFIGURATION_FILE, "report.html", ORIGINALS_FOLDER)
_KEPT_LETTERS = 24
_UNSAFE_IN_NAMES = re.compile(
    r'[\x00-\x1f/\\:*?"<>|]|[. ]$' if sys.platform == "win32" else r"[\x00-\x1f/]|^\.(?=\.?$)"
)
_log = logging.getLogger("simherd.training.checkpoints")


class SavedCheckpoint(NamedTuple):
    """A checkpoint, and the file that it was read from."""

    checkpoint: Checkpoint
    path: Path


class BehaviorFiles:
    """Knows the paths of one behavior's checkpoints and models. `name` is that of its folder."""

    def __init__(self, run: Path, name: str) -> None:
        self.name = name
        self.path = run / name
        self.latest = self.path / LATEST
        self.previous = self.path / PREVIOUS
        self.best = self.path / BEST
        self.replay_buffer = self.path / REPLAY_FILE
        self.model_path = run / f"{name}.onnx"
        self.best_model = run / f"{name}-best.onnx"
        if os.path.isfile(run / f"{name}-best" / LATEST):  # That model is another behavior's.
            self.best_model = self.path / self.best_model.name

    def numbered(self, step: int, suffix: str) -> Path:
        return self.path / f"{self.name}-{step}{suffix}"

    def numbered_files(self) -> dict[Path, int]:
        """Returns the numbered checkpoints and models, each with its step."""
        pattern = re.compile(re.escape(self.name) + r"-([0-9]{1,19})\.(pt|onnx)")
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return {self.path / m[0]: int(m[1]) for m in map(pattern.fullmatch, names) if m}

    def read(self, path: Path) -> SavedCheckpoint:
        checkpoint = read_checkpoint(path)
        # If the name does not fit, the user has renamed the behavior, and its folder with it.
        if not is_named_for(self.name, checkpoint.behavior):
            checkpoint = dataclasses.replace(checkpoint, behavior=self.name)
        return SavedCheckpoint(checkpoint, path)

    def load(
        self, at_or_before: int | None = None, flag: str = "--resume-step"
    ) -> SavedCheckpoint | None:
        """Reads checkpoint.pt, or else the newest checkpoint that is whole, the best included.

        With `at_or_before`, the best is taken only for its own step, or if no other is that early.
        Returns None if there is no checkpoint.
        """
        steps = {path: step for path, step in self.numbered_files().items() if path.suffix == ".pt"}
        numbered = sorted(steps, key=steps.__getitem__, reverse=True)
        found: list[SavedCheckpoint] = []
        damaged, too_late = [], set()
        for path in (self.latest, self.previous, *numbered, self.best):
            is_older = path in steps and any(steps[path] <= each.checkpoint.step for each in found)
            if is_older or not os.path.exists(path):
                continue
            try:
                saved = self.read(path)
            except FileNotFoundError:  # A run that is still training has pruned it.
                continue
            except UnreadableFile as error:
                damaged.append(f"{path} is damaged ({error})")
                continue
            if at_or_before is not None and saved.checkpoint.step > at_or_before:
                too_late.add(saved.checkpoint.step)
                continue
            if path != self.best or not found or at_or_before in (None, saved.checkpoint.step):
                found.append(saved)
            if path == self.latest:
                break
        if not found and too_late:
            raise SettingsError(
                f"{flag} {at_or_before}: {self.path} has no checkpoint that early. It has "
                f"steps {', '.join(map(str, sorted(too_late)))}."
            )
        if not found and damaged:
            raise KnownFailure("ckpt-corrupt", f"No checkpoint can be read: {'; '.join(damaged)}.")
        newest = max(found, key=lambda each: each.checkpoint.step, default=None)
        if newest and damaged:
            _log.warning(
                "%s. Falling back to %s, from step %d.",
                "; ".join(damaged),
                newest.path,
                newest.checkpoint.step,
            )
        return newest


def find_behavior(run: Path, behavior: str) -> BehaviorFiles:
    """Finds a behavior's files in a stored run. If it has none, the paths are the usual ones."""
    folders = [name for name in behaviors_with_checkpoints(run) if is_named_for(name, behavior)]
    if substitute_name(behavior) in folders:
        return BehaviorFiles(run, substitute_name(behavior))
    usual = file_name(behavior)
    return BehaviorFiles(run, folders[0] if folders and usual not in folders else usual)


class CheckpointWriter:
    """Writes one behavior's latest and numbered checkpoints, and records them in the status."""

    def __init__(self, folder: BehaviorFiles, status: TrainingStatus, keep: int) -> None:
        self._folder = folder
        self._status = status
        self._keep = keep
        self._latest_content: bytes | None = None

    def continue_from(self, saved: SavedCheckpoint, checkpoint: Checkpoint) -> None:
        """Starts from a stored checkpoint. `checkpoint` is the run's state after loading it."""
        if saved.checkpoint.is_imported:  # What is not on record is never pruned.
            self._status.section(checkpoint.behavior).pop("checkpoints", None)
        if saved.path == self._folder.latest:
            self._latest_content = checkpoint.to_bytes()
        else:
            self.write_latest(checkpoint)

    def write_latest(self, checkpoint: Checkpoint) -> bytes:
        """Writes checkpoint.pt and keeps the one before it, whatever `keep_checkpoints` says."""
        folder, data = self._folder, checkpoint.to_bytes()
        folder.path.mkdir(exist_ok=True)
        write_atomically(folder.latest, data)
        # From memory: the file may have been damaged since, and must not replace a good one.
        previous, self._latest_content = self._latest_content, data
        if previous:
            write_atomically(folder.previous, previous)
        section = self._status.section(checkpoint.behavior)
        section["latest_checkpoint"] = {"steps": checkpoint.step, "file_path": str(folder.latest)}
        if "elo" in checkpoint.self_play:
            section["elo"] = checkpoint.self_play["elo"]
        for parameter, number in checkpoint.lessons.items():
            self._status.section(parameter)["lesson_num"] = number
        self._status.write()
        return data

    def write_numbered(self, checkpoint: Checkpoint) -> None:
        data = self.write_latest(checkpoint)
        write_atomically(self._folder.numbered(checkpoint.step, ".pt"), data)

    def write_model(
        self, checkpoint: Checkpoint, exported: bytes, reward: float | None, final: bool
    ) -> Path:
        """Writes the model of the numbered checkpoint just written, and prunes old ones.

        Returns the path to tell the user.
        """
        folder = self._folder
        model = folder.numbered(checkpoint.step, ".onnx")
        write_atomically(model, exported)
        record = {
            "steps": checkpoint.step,
            "file_path": str(model),
            "reward": reward,
            "creation_time": time.time(),
            "auxillary_file_paths": [str(folder.numbered(checkpoint.step, ".pt"))],
        }
        section = self._status.section(checkpoint.behavior)
        earlier = self._records_before(section.get("checkpoints"), checkpoint.step)
        section["checkpoints"] = self._prune([*earlier, record])
        if final:
            model = folder.model_path
            write_atomically(model, exported)
            section["final_checkpoint"] = record | {"file_path": str(model)}
        self._status.write()
        return model

    def _records_before(self, records: Any, step: int) -> list[dict[str, Any]]:
        """Rebuilds the earlier records from their steps, as the folder may have been copied."""
        on_disk = set(self._folder.numbered_files().values())
        by_step = {
            record["steps"]: record
            for record in (records if isinstance(records, list) else [])
            if isinstance(record, dict) and isinstance(record.get("steps"), int)
            if record["steps"] < step and record["steps"] in on_disk
        }
        return [
            by_step[earlier]
            | {
                "file_path": str(self._folder.numbered(earlier, ".onnx")),
                "auxillary_file_paths": [str(self._folder.numbered(earlier, ".pt"))],
            }
            for earlier in sorted(by_step)
        ]

    def _prune(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        surplus = max(0, len(records) - self._keep) if self._keep > 0 else 0
        for record, suffix in itertools.product(records[:surplus], (".pt", ".onnx")):
            with contextlib.suppress(OSError):  # Gone already, or open in Unity.
                self._folder.numbered(record["steps"], suffix).unlink()
        return records[surplus:]


def file_name(behavior: str) -> str:
    """Escapes a behavior's name, which is the simulator's and must not lead out of the run."""
    if behavior in ("", LOG_FOLDER, CONFIGURATION_FILE):
        return f"{behavior}_"
    return _UNSAFE_IN_NAMES.sub(lambda match: f"%{ord(match.group()):02X}", behavior)


def substitute_name(behavior: str) -> str:
    """Makes a name for a behavior whose own the disk refuses, or clashes with other files."""
    start = re.sub(r"\W+", "_", behavior[:_KEPT_LETTERS])
    return f"{start}~{zlib.crc32(behavior.encode(errors='replace')):08x}"


def is_named_for(folder: str, behavior: str) -> bool:
    """Whether a run on any system may have given the behavior this folder."""
    names = (behavior, file_name(behavior), substitute_name(behavior))
    return folder in names or unquote(folder) == behavior


def choose_name(run: Path, behavior: str, taken: Iterable[str]) -> str:
    """Names the files of a behavior that has none yet. `taken` are the other behaviors' names."""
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
    """Tries the name out, since limits on length and letters differ between disks and systems."""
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
