"""The models of a stored run, made from its checkpoints with no simulator."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError, SettingsError
from simherd.files import LATEST
from simherd.training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.model_file import labelled, model_of
from simherd.training.results import behaviors_with_checkpoints, file_name
from simherd.training.saved_run import Saved


class Export(NamedTuple):
    saved: Saved
    model: bytes
    usual_path: Path


def export_run(run: Path, step: int | None, best: bool, behavior: str | None) -> list[Export]:
    """For each behavior: its latest checkpoint, the latest at or before `step`, or its best."""
    names = behaviors_with_checkpoints(run)
    if not names:
        raise SettingsError(f"{run} has no checkpoint: it ended before its first.")
    if behavior is not None and file_name(behavior) not in names:
        raise SettingsError(f"{run} has no behavior {behavior}, only {', '.join(names)}.")
    chosen = names if behavior is None else [file_name(behavior)]
    try:
        return [_export(CheckpointFolder(run, name), step, best) for name in chosen]
    except Finding as finding:
        raise RunError(cause_of(finding, "trainer", "launch")) from finding


def _export(files: CheckpointFolder, step: int | None, best: bool) -> Export:
    run = files.path.parent
    saved = _best(files) if best else _best_at(files, step) or files.load(step, "--step")
    if not saved:
        raise SettingsError(f"{files.path} has no numbered or latest checkpoint. Try --best.")
    checkpoint, path = saved
    run_id = run.absolute().name
    if checkpoint.is_imported:
        model = _their_model(files.numbered(checkpoint.step, ".onnx"), checkpoint, run_id)
    else:
        model = model_of(checkpoint, run_id)
    # <Behavior>.onnx may be mlagents-learn's, or newer than the checkpoint that could be read.
    is_our_latest = path.name == LATEST and step is None and not checkpoint.is_imported
    usual = files.model_path if is_our_latest else run / f"{files.name}-{checkpoint.step}.onnx"
    return Export(saved, model, files.best_model if best else usual)


def _best(files: CheckpointFolder) -> Saved:
    try:
        return read_checkpoint(files.best), files.best
    except FileNotFoundError:
        raise SettingsError(
            f"{files.path} has no best checkpoint: no episode had ended when it last saved, or "
            "mlagents-learn made it. Go without --best."
        ) from None
    except DamagedCheckpoint as error:
        raise SettingsError(f"{files.best} is damaged ({error}). Use --step.") from error


def _best_at(files: CheckpointFolder, step: int | None) -> Saved | None:
    """A run announces the step of its best, which no numbered checkpoint has."""
    with contextlib.suppress(SettingsError):
        if step is not None and (saved := _best(files))[0].step == step:
            return saved
    return None


def _their_model(path: Path, checkpoint: Checkpoint, run_id: str) -> bytes:
    """Their checkpoint does not say what its sensors are, so only the model beside it can serve."""
    try:
        return labelled(path.read_bytes(), checkpoint, run_id)
    except Exception as error:  # Those of protobuf and onnx have no common base.
        raise SettingsError(
            f"{path} is missing or damaged, and a checkpoint of mlagents-learn does not record its "
            "sensors. Run `simherd learn --resume` on the run once, which exports it."
        ) from error
