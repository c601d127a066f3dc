"""From a checkpoint to an .onnx that says what it is for, and fits the build's Unity package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from simherd.diagnosis.evidence import Finding
from simherd.guarded_read import LARGEST_MODEL, UnreadableFile, reading
from simherd.specs import describe_actions
from simherd.training.checkpoint_format import Checkpoint
from simherd.unity.entity_layout import expects_scrambled, fit_to_package, scrambles_entities

if TYPE_CHECKING:
    import onnx


def model_of(checkpoint: Checkpoint, run_id: str) -> bytes:
    actor = checkpoint.build_actor()
    sensors = [(each.name, each.shape) for each in checkpoint.spec.observation_specs]
    try:
        import onnx  # Only here, so that a broken onnx is named.

        from simherd.learning.export import export_onnx

        model = onnx.load_model_from_string(export_onnx(actor))
        return _finished(model, checkpoint, run_id, sensors)
    except Exception as error:
        raise Finding(
            "onnx-export",
            f"Behavior {checkpoint.behavior} cannot be exported: {type(error).__name__}: {error}",
        ) from error


def labelled(their_model: Path, checkpoint: Checkpoint, run_id: str) -> bytes:
    """A model of mlagents-learn with our metadata. It knows its sensors only by number."""
    import onnx

    with reading(their_model, LARGEST_MODEL) as file:
        model = onnx.load_model_from_string(file.read())
        sensors = [
            (each.name, [size.dim_value for size in each.type.tensor_type.shape.dim[1:]])
            for each in model.graph.input
            if each.name.startswith("obs_")
        ]
        onnx.checker.check_model(model)
        return _finished(model, checkpoint, run_id, sensors)


def refitted(content: bytes, package: str) -> bytes:
    import onnx

    model = onnx.load_model_from_string(content)
    fit_to_package(model, package)
    return bytes(model.SerializeToString())


def labels_of_model(path: Path) -> dict[str, str]:
    """Its metadata. Empty if the file is missing or damaged."""
    model = _read(path)
    return {entry.key: entry.value for entry in model.metadata_props} if model else {}


def step_of_model(path: Path, behavior: str) -> int | None:
    """None unless it is a whole model that simherd exported for this behavior."""
    labels = labels_of_model(path)
    step = labels.get("step", "")
    is_own = labels.get("behavior") == behavior and step.isdecimal() and len(step) < 20
    return int(step) if is_own else None


def fits_package(path: Path, package: str | None) -> bool:
    """False only for a model whose Buffer Sensor was made for the other layout."""
    model = _read(path)
    return not model or expects_scrambled(model) in (None, scrambles_entities(package))


def _read(path: Path) -> onnx.ModelProto | None:
    import onnx

    try:
        with reading(path, LARGEST_MODEL) as file:
            return onnx.load_model_from_string(file.read())
    except (FileNotFoundError, UnreadableFile):
        return None


def _finished(
    model: onnx.ModelProto,
    checkpoint: Checkpoint,
    run_id: str,
    sensors: Sequence[tuple[str, Sequence[int]]],
) -> bytes:
    import onnx

    metadata = {
        "run": run_id,
        "behavior": checkpoint.behavior,
        "step": str(checkpoint.step),
        "trainer_type": checkpoint.trainer_type,
        "sensors": json.dumps([{"name": name, "shape": shape} for name, shape in sensors]),
        "actions": describe_actions(checkpoint.spec.action_spec),
    }
    if checkpoint.package:
        metadata["package"] = checkpoint.package
        fit_to_package(model, checkpoint.package)
    onnx.helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
