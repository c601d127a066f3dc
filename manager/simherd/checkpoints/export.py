"""Makes .onnx models from checkpoints, with metadata and for the build's Unity package."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from simherd.checkpoints.behavior_files import BehaviorFiles, SavedCheckpoint, find_behavior
from simherd.checkpoints.format import Checkpoint
from simherd.checkpoints.results import behaviors_with_checkpoints
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import RunError, SettingsError
from simherd.files import CONFIGURATION_FILE, EVENTS_FILE, LOG_FOLDER
from simherd.guarded_read import LARGEST_MODEL, UnreadableFile, read_json_lines, reading
from simherd.settings import BehaviorSettings, load_settings
from simherd.settings.report import shorten
from simherd.unity.entity_layout import (
    depends_on_layout,
    expects_scrambled,
    fit_to_package,
    scrambles_entities,
)
from simherd.unity.versions import parse_release
from simherd.unity_models.metadata import finished_model

if TYPE_CHECKING:
    import onnx

_log = logging.getLogger("simherd.training.exports")


class Export(NamedTuple):
    """A model, with the checkpoint that it was made from and its usual place in the run."""

    saved: SavedCheckpoint
    model: bytes
    usual_path: Path
    replaces_other_layout: bool
    """Whether the model now at that place is one that the run's package would play wrongly."""


def export_run(
    run: Path, step: int | None, best: bool, behavior: str | None, package: str | None = None
) -> list[Export]:
    """Exports each behavior's latest checkpoint, the latest at or before `step`, or its best.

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
        return [_export(BehaviorFiles(run, name), step, best, package) for name in names]
    except KnownFailure as failure:
        raise RunError(cause_of(failure, "trainer", "launch")) from failure


def _export(files: BehaviorFiles, step: int | None, best: bool, package: str | None) -> Export:
    saved = _best(files) if best else files.load(step, "--step")
    if not saved:
        raise SettingsError(f"{files.path} has .pt files, but none under a checkpoint's name.")
    load_plugins_of(saved)
    package = package or _package_of_run(files, saved)
    checkpoint = dataclasses.replace(saved.checkpoint, package=package)
    run_id = files.path.parent.absolute().name
    if checkpoint.is_imported:
        model = _mlagents_model(files.numbered(checkpoint.step, ".onnx"), checkpoint, run_id)
    else:
        model = export_model(checkpoint, run_id)
    if not package and any(depends_on_layout(s.shape) for s in checkpoint.spec.observation_specs):
        _log.warning(
            "The run does not record its Unity package, and %s has a Buffer Sensor. The model is "
            "for package 3.0 or later. For 2.x, export it with --package 2.0.1.",
            checkpoint.behavior,
        )
    usual = files.best_model if best else _usual_path(files, saved, step)
    return Export(
        SavedCheckpoint(checkpoint, saved.path), model, usual, not fits_package(usual, package)
    )


def load_plugins_of(saved: SavedCheckpoint) -> BehaviorSettings | None:
    """Imports what a policy needs, by its run's config, and returns its settings there."""
    checkpoint, config = saved.checkpoint, saved.path.parents[1] / CONFIGURATION_FILE
    if not checkpoint.plugins:
        return None
    stored = load_settings(config).settings if config.is_file() else None
    for name, registry in checkpoint.plugins.items():
        if name not in registry:
            raise SettingsError(
                f"{saved.path} needs the plug-in {shorten(name)}, which {config} does not name. "
                "A checkpoint alone never imports code. Put the config that trained it there."
            )
    return stored.for_behavior(checkpoint.behavior) if stored else None


def as_last_exported(export: Export) -> Export:
    """Refits a model to the package of the run's own file, if that is of the same checkpoint.

    The user has then chosen that package with `export --package`, and means to ship that file.
    """
    checkpoint, metadata = export.saved.checkpoint, _metadata_of(export.usual_path)
    package = metadata.get("package")
    if not package or package == checkpoint.package or metadata.get("step") != str(checkpoint.step):
        return export
    saved = SavedCheckpoint(dataclasses.replace(checkpoint, package=package), export.saved.path)
    return Export(saved, _refitted(export.model, package), export.usual_path, False)


def _usual_path(files: BehaviorFiles, saved: SavedCheckpoint, step: int | None) -> Path:
    """Spares <Behavior>.onnx if that is mlagents-learn's, or newer than this checkpoint."""
    checkpoint, run = saved.checkpoint, files.path.parent
    is_our_latest = saved.path == files.latest and step is None and not checkpoint.is_imported
    there = step_of_model(files.model_path, checkpoint.behavior) or 0
    if is_our_latest and there <= checkpoint.step:
        return files.model_path
    name = f"{files.name}-{checkpoint.step}"
    return (files.path if name in behaviors_with_checkpoints(run) else run) / f"{name}.onnx"


def _package_of_run(files: BehaviorFiles, saved: SavedCheckpoint) -> str | None:
    """Prefers the latest checkpoint's package, since the build may have been upgraded."""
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


def _best(files: BehaviorFiles) -> SavedCheckpoint:
    try:
        return files.read(files.best)
    except FileNotFoundError:
        raise SettingsError(
            f"{files.path} has no best checkpoint: no episode had ended when it last saved, or "
            "mlagents-learn made it. Go without --best."
        ) from None
    except UnreadableFile as error:
        raise SettingsError(f"{files.best} is damaged ({error}). Use --step.") from error


def _mlagents_model(path: Path, checkpoint: Checkpoint, run_id: str) -> bytes:
    """Uses the model beside a checkpoint of mlagents-learn, which does not record its sensors."""
    try:
        return _with_metadata(path, checkpoint, run_id)
    except (FileNotFoundError, UnreadableFile) as error:
        raise SettingsError(
            f"{path} is missing or damaged, and a checkpoint of mlagents-learn does not record its "
            "sensors. Run `simherd learn --resume` on the run once, which exports it."
        ) from error


def export_model(checkpoint: Checkpoint, run_id: str) -> bytes:
    """Returns the checkpoint's policy as the content of an .onnx file."""
    sensors = [(each.name, each.shape) for each in checkpoint.spec.observation_specs]
    whose = f"Behavior {checkpoint.behavior} cannot be exported"
    try:
        from simherd.exporting.actor import export_actor  # Here, so that a broken onnx is named.

        model = export_actor(checkpoint.build_actor(), checkpoint.package)
        return _serialized(model, checkpoint, run_id, sensors)
    except KnownFailure:
        raise
    except Exception as error:
        fix = (
            "Use the code of its plug-in that it was trained with." if checkpoint.plugins else None
        )
        summary = f"{whose}: {type(error).__name__}: {error}"
        raise KnownFailure("onnx-export", summary, fix) from error


def _with_metadata(their_model: Path, checkpoint: Checkpoint, run_id: str) -> bytes:
    """Adds our metadata to a model of mlagents-learn, which knows its sensors only by number."""
    import onnx

    with reading(their_model, LARGEST_MODEL) as file:
        model = onnx.load_model_from_string(file.read())
        sensors = [
            (each.name, [size.dim_value for size in each.type.tensor_type.shape.dim[1:]])
            for each in model.graph.input
            if each.name.startswith("obs_")
        ]
        onnx.checker.check_model(model)
        return _serialized(model, checkpoint, run_id, sensors)


def _refitted(content: bytes, package: str) -> bytes:
    import onnx

    model = onnx.load_model_from_string(content)
    fit_to_package(model, package)
    return bytes(model.SerializeToString())


def _metadata_of(path: Path) -> dict[str, str]:
    """Returns a model's metadata, which is empty if the file is missing or damaged."""
    model = _read(path)
    return {entry.key: entry.value for entry in model.metadata_props} if model else {}


def step_of_model(path: Path, behavior: str) -> int | None:
    """Returns a model's step, or None unless it is whole and simherd made it for this behavior."""
    metadata = _metadata_of(path)
    step = metadata.get("step", "")
    is_own = metadata.get("behavior") == behavior and step.isdecimal() and len(step) < 20
    return int(step) if is_own else None


def fits_package(path: Path, package: str | None) -> bool:
    """Returns False only for a model whose Buffer Sensor was made for the other layout."""
    model = _read(path)
    return not model or expects_scrambled(model) in (None, scrambles_entities(package))


def _read(path: Path) -> onnx.ModelProto | None:
    import onnx

    try:
        with reading(path, LARGEST_MODEL) as file:
            return onnx.load_model_from_string(file.read())
    except (FileNotFoundError, UnreadableFile):
        return None


def _serialized(
    model: onnx.ModelProto,
    checkpoint: Checkpoint,
    run_id: str,
    sensors: Sequence[tuple[str, Sequence[int]]],
) -> bytes:
    origin = {
        "run": run_id,
        "behavior": checkpoint.behavior,
        "step": str(checkpoint.step),
        "trainer_type": checkpoint.trainer_type,
    }
    actions, package = checkpoint.spec.action_spec, checkpoint.package
    return finished_model(model, sensors=sensors, actions=actions, package=package, origin=origin)
