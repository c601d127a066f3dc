"""The models of a stored run, made from its checkpoints with no simulator."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError, SettingsError
from simherd.files import EVENTS_FILE, LOG_FOLDER
from simherd.guarded_read import UnreadableFile, read_json_lines
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, Saved, find_behavior
from simherd.training.model_file import (
    fits_package,
    labelled,
    labels_of_model,
    model_of,
    refitted,
    step_of_model,
)
from simherd.training.results import behaviors_with_checkpoints
from simherd.unity.entity_layout import depends_on_layout
from simherd.unity.versions import parse_release

_log = logging.getLogger(__name__)


class Export(NamedTuple):
    """A model, with the checkpoint that it was made from and its usual place in the run."""

    saved: Saved
    model: bytes
    usual_path: Path
    replaces_other_layout: bool
    """Whether the model now at that place is one that the run's package would play wrongly."""


def export_run(
    run: Path, step: int | None, best: bool, behavior: str | None, package: str | None = None
) -> list[Export]:
    """For each behavior: its latest checkpoint, the latest at or before `step`, or its best.

    The models are for Unity's `package`, which by default is the one that the run last met.
    """
    names = behaviors_with_checkpoints(run)
    if not names and (model := min(run.glob("*.onnx"), default=None)):
        raise SettingsError(
            f"{run} has models, but their checkpoints are gone. To play one, give its path: "
            f"simherd eval {model}"
        )
    if not names:
        raise SettingsError(f"{run} has no checkpoint: it ended before its first.")
    if behavior is not None:
        if (name := find_behavior(run, behavior).name) not in names:
            raise SettingsError(f"{run} has no behavior {behavior}, only {', '.join(names)}.")
        names = [name]
    try:
        return [_export(CheckpointFolder(run, name), step, best, package) for name in names]
    except Finding as finding:
        raise RunError(cause_of(finding, "trainer", "launch")) from finding


def _export(files: CheckpointFolder, step: int | None, best: bool, package: str | None) -> Export:
    saved = _best(files) if best else files.load(step, "--step")
    if not saved:
        raise SettingsError(f"{files.path} has .pt files, but none under a checkpoint's name.")
    package = package or _package_of_run(files, saved)
    checkpoint = dataclasses.replace(saved.checkpoint, package=package)
    run_id = files.path.parent.absolute().name
    if checkpoint.is_imported:
        model = _their_model(files.numbered(checkpoint.step, ".onnx"), checkpoint, run_id)
    else:
        model = model_of(checkpoint, run_id)
    if not package and any(depends_on_layout(s.shape) for s in checkpoint.spec.observation_specs):
        _log.warning(
            "The run does not record its Unity package, and %s has a Buffer Sensor. The model is "
            "for package 3.0 or later. For 2.x, export it with --package 2.0.1.",
            checkpoint.behavior,
        )
    usual = files.best_model if best else _usual_path(files, saved, step)
    return Export(Saved(checkpoint, saved.path), model, usual, not fits_package(usual, package))


def as_last_exported(export: Export) -> Export:
    """For the package of the model in the run, if that is of the same checkpoint and names one.

    The user has then chosen that package with `export --package`, and means to ship that file.
    """
    checkpoint, labels = export.saved.checkpoint, labels_of_model(export.usual_path)
    package = labels.get("package")
    if not package or package == checkpoint.package or labels.get("step") != str(checkpoint.step):
        return export
    saved = Saved(dataclasses.replace(checkpoint, package=package), export.saved.path)
    return Export(saved, refitted(export.model, package), export.usual_path, False)


def _usual_path(files: CheckpointFolder, saved: Saved, step: int | None) -> Path:
    """<Behavior>.onnx may be mlagents-learn's, or newer than the checkpoint that could be read."""
    checkpoint, run = saved.checkpoint, files.path.parent
    is_our_latest = saved.path == files.latest and step is None and not checkpoint.is_imported
    there = step_of_model(files.model_path, checkpoint.behavior) or 0
    if is_our_latest and there <= checkpoint.step:
        return files.model_path
    name = f"{files.name}-{checkpoint.step}"
    return (files.path if name in behaviors_with_checkpoints(run) else run) / f"{name}.onnx"


def _package_of_run(files: CheckpointFolder, saved: Saved) -> str | None:
    """The build may have been upgraded since this checkpoint, so the latest one's counts."""
    package = saved.checkpoint.package
    if saved.path != files.latest:
        with contextlib.suppress(FileNotFoundError, UnreadableFile):
            package = files.read(files.latest).checkpoint.package or package
    if package:
        return package
    # The first release kept it only in the record of each connection.
    with contextlib.suppress(FileNotFoundError, UnreadableFile):
        for event in read_json_lines(files.path.parent / LOG_FOLDER / EVENTS_FILE):
            match event:
                case {"kind": "CONNECTED", "versions": {"package": str(version)}} if (
                    version.isprintable() and parse_release(version)
                ):
                    package = version
    return package


def _best(files: CheckpointFolder) -> Saved:
    try:
        return files.read(files.best)
    except FileNotFoundError:
        raise SettingsError(
            f"{files.path} has no best checkpoint: no episode had ended when it last saved, or "
            "mlagents-learn made it. Go without --best."
        ) from None
    except UnreadableFile as error:
        raise SettingsError(f"{files.best} is damaged ({error}). Use --step.") from error


def _their_model(path: Path, checkpoint: Checkpoint, run_id: str) -> bytes:
    """Their checkpoint does not say what its sensors are, so only the model beside it can serve."""
    try:
        return labelled(path, checkpoint, run_id)
    except (FileNotFoundError, UnreadableFile) as error:
        raise SettingsError(
            f"{path} is missing or damaged, and a checkpoint of mlagents-learn does not record its "
            "sensors. Run `simherd learn --resume` on the run once, which exports it."
        ) from error
