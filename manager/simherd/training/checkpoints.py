"""One behavior's checkpoint files: finding the right one, adding one, and pruning."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.files import LATEST, remove_partial_files, write_atomically
from simherd.training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from simherd.training.results import file_name
from simherd.training.status import TrainingStatus

_PREVIOUS = "checkpoint.previous.pt"
_log = logging.getLogger(__name__)


class CheckpointFolder:
    def __init__(self, run: Path, behavior: str) -> None:
        self.name = file_name(behavior)
        self.path = run / self.name
        self.model_path = run / f"{self.name}.onnx"
        self.best = self.path / "best.pt"
        self.best_model = run / f"{self.name}-best.onnx"

    def numbered(self, step: int, suffix: str) -> Path:
        return self.path / f"{self.name}-{step}{suffix}"

    def step_of(self, path: Path) -> int | None:
        match = re.fullmatch(re.escape(self.name) + r"-(\d+)\.(pt|onnx)", path.name)
        return int(match[1]) if match else None

    def load(
        self, at_or_before: int | None = None, flag: str = "--resume-step"
    ) -> tuple[Checkpoint, Path] | None:
        """The newest that is whole. None if there are no checkpoints at all."""
        steps = sorted({self.step_of(path) or 0 for path in self.path.glob("*.pt")}, reverse=True)
        numbered = [self.numbered(step, ".pt") for step in steps]
        files = [p for p in (self.path / LATEST, self.path / _PREVIOUS, *numbered) if p.is_file()]
        found: list[tuple[Checkpoint, Path]] = []
        damaged, too_late = [], set()
        for path in files:
            step = self.step_of(path)
            if step is not None and any(step <= checkpoint.step for checkpoint, _ in found):
                break
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint as error:
                damaged.append(f"{path} is damaged ({error})")
                continue
            if at_or_before is not None and checkpoint.step > at_or_before:
                too_late.add(checkpoint.step)
                continue
            found.append((checkpoint, path))
            if path.name == LATEST:
                break
        if not found and too_late:
            raise SettingsError(
                f"{flag} {at_or_before}: {self.path} has no checkpoint that early. It has "
                f"steps {', '.join(map(str, sorted(too_late)))}."
            )
        if not found and damaged:
            raise Finding("ckpt-corrupt", f"No checkpoint can be read: {'; '.join(damaged)}.")
        newest = max(found, key=lambda pair: pair[0].step, default=None)
        if newest and damaged:
            _log.warning(
                "%s. Falling back to %s, from step %d.",
                *("; ".join(damaged), newest[1], newest[0].step),
            )
        return newest


class CheckpointWriter:
    def __init__(self, folder: CheckpointFolder, status: TrainingStatus, keep: int) -> None:
        self._folder = folder
        self._status = status
        self._keep = keep
        self._latest_is_whole = False

    def continue_from(self, checkpoint: Checkpoint, path: Path, is_imported: bool) -> None:
        """Later checkpoints belong to a future that will not happen. They move aside."""
        folder = self._folder
        self._latest_is_whole = True
        remove_partial_files(folder.path)
        if is_imported:  # What is not on record is never pruned.
            self._status.section(checkpoint.behavior).pop("checkpoints", None)
        if path.name == LATEST:
            return
        later = [p for p in folder.path.iterdir() if (folder.step_of(p) or 0) > checkpoint.step]
        later += [p for p in (folder.path / _PREVIOUS, folder.path / LATEST) if p != path]
        later += [folder.best] if _is_later(folder.best, checkpoint.step) else []
        names = (folder.path / f"abandoned-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        if later := [file for file in later if file.exists()]:
            aside.mkdir()
            for file in later:
                file.rename(aside / file.name)
            _log.info("Checkpoints after step %d are kept in %s.", checkpoint.step, aside)
        self._latest_is_whole = False
        self.write_latest(checkpoint)

    def write_latest(self, checkpoint: Checkpoint) -> bytes:
        """Outside `keep_checkpoints`: only the latest and the one before it are kept."""
        data, latest = checkpoint.to_bytes(), self._folder.path / LATEST
        latest.parent.mkdir(exist_ok=True)
        if self._latest_is_whole:
            with contextlib.suppress(FileNotFoundError):
                write_atomically(latest.with_name(_PREVIOUS), latest.read_bytes())
        write_atomically(latest, data)
        self._latest_is_whole = True
        record = {"steps": checkpoint.step, "file_path": str(latest)}
        self._status.section(checkpoint.behavior)["latest_checkpoint"] = record
        if "elo" in checkpoint.self_play:
            self._status.section(checkpoint.behavior)["elo"] = checkpoint.self_play["elo"]
        for parameter, number in checkpoint.lessons.items():
            self._status.section(parameter)["lesson_num"] = number
        self._status.write()
        return data

    def write_numbered(
        self, checkpoint: Checkpoint, export: Callable[[], bytes], reward: float | None, final: bool
    ) -> Path:
        """Weights first: a failing export must not cost them. Returns the model's path."""
        folder = self._folder
        weights, model = (folder.numbered(checkpoint.step, end) for end in (".pt", ".onnx"))
        write_atomically(weights, self.write_latest(checkpoint))
        exported = export()
        write_atomically(model, exported)
        record = {
            "steps": checkpoint.step,
            "file_path": str(model),
            "reward": reward,
            "creation_time": time.time(),
            "auxillary_file_paths": [str(weights)],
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
        """Only a record's step is trusted: its paths may be those of a folder since copied."""
        return [
            record
            | {
                "file_path": str(self._folder.numbered(record["steps"], ".onnx")),
                "auxillary_file_paths": [str(self._folder.numbered(record["steps"], ".pt"))],
            }
            for record in (records if isinstance(records, list) else [])
            if isinstance(record, dict) and isinstance(record.get("steps"), int)
            if record["steps"] < step
        ]

    def _prune(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        surplus = max(0, len(records) - self._keep) if self._keep > 0 else 0
        for record, suffix in itertools.product(records[:surplus], (".pt", ".onnx")):
            with contextlib.suppress(OSError):  # Gone already, or open in Unity.
                self._folder.numbered(record["steps"], suffix).unlink()
        return records[surplus:]


def _is_later(path: Path, step: int) -> bool:
    try:
        return read_checkpoint(path).step > step
    except (OSError, DamagedCheckpoint):
        return False
