"""Reads the models that are to play: one file, or those of a stored run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from simherd.errors import SettingsError
from simherd.guarded_read import LARGEST_MODEL, UnreadableFile, read_bytes

_log = logging.getLogger("simherd.evaluation.contenders")


class ModelSource(NamedTuple):
    """The content of an .onnx, and what to call it in messages."""

    content: bytes
    label: str


class ModelSources(NamedTuple):
    """The models to play, with the lessons that their run had reached if they come from one."""

    by_behavior: dict[str, ModelSource]
    any_name: bool
    """Whether the only model plays every behavior that it fits, whatever that is named."""
    lessons: Mapping[str, int] | None


def model_file(path: Path, behavior: str | None) -> ModelSources:
    try:
        source = ModelSource(read_bytes(path, LARGEST_MODEL), str(path))
    except (FileNotFoundError, UnreadableFile) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(f"Cannot read {path}: {reason}.") from error
    return ModelSources({behavior or path.stem: source}, behavior is None, None)


def models_of_run(run: Path, step: int | None, best: bool, behavior: str | None) -> ModelSources:
    # Only these need torch.
    from simherd.checkpoints.export import as_last_exported, export_run
    from simherd.checkpoints.restore import newest, with_mlagents_status

    made = [as_last_exported(each) for each in export_run(run, step, best, behavior)]
    exports = {each.saved.checkpoint.behavior: each for each in made}
    by_behavior = {
        name: ModelSource(each.model, f"{run}, step {each.saved.checkpoint.step}")
        for name, each in exports.items()
    }
    for each in (each for each in made if each.replaces_other_layout):
        _log.warning(
            "%s was made for the other layout of a Buffer Sensor, and plays at chance with Unity "
            "package %s. These figures are those of a new export. To replace that file, run "
            "simherd export on this run%s.",
            each.usual_path,
            each.saved.checkpoint.package or "3.0 or later",
            " with --best" if best else "",
        )
    latest = newest(with_mlagents_status(run, {name: each.saved for name, each in exports.items()}))
    return ModelSources(by_behavior, False, latest.lessons if latest else None)
