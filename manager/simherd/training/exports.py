"""The models of a stored run, made from its checkpoints with no simulator."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError, SettingsError
from simherd.training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.model_file import model_of
from simherd.training.results import behaviors_with_checkpoints, file_name


class Export(NamedTuple):
    checkpoint: Checkpoint
    model: bytes
    usual_path: Path


def export_run(
    run: Path, step: int | None, best: bool, behavior: str | None = None
) -> list[Export]:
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
    try:
        saved = (read_checkpoint(files.best), files.best) if best else files.load(step, "--step")
    except FileNotFoundError:
        saved = None
    except DamagedCheckpoint as error:
        raise SettingsError(f"{files.best} is damaged ({error}). Use --step.") from error
    if not saved:
        raise SettingsError(f"{files.path} has no best checkpoint yet. Go without --best.")
    checkpoint, path = saved
    if checkpoint.is_imported:
        # It does not say what its sensors are, so only the model that was made with it can serve.
        theirs = files.numbered(checkpoint.step, ".onnx")
        if not theirs.is_file():
            raise SettingsError(
                f"{path} is from mlagents-learn, and does not record its sensors. Run `simherd "
                "learn --resume` on it once, which exports it."
            )
        model = theirs.read_bytes()
    else:
        model = model_of(checkpoint, run.absolute().name)
    usual = files.model_path if step is None else run / f"{files.name}-{checkpoint.step}.onnx"
    return Export(checkpoint, model, files.best_model if best else usual)
