"""What simherd adds to every model that it writes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mlagents_envs.base_env import ActionSpec

from simherd.specs import describe_actions
from simherd.unity.entity_layout import fit_to_package

if TYPE_CHECKING:
    import onnx


def finished_model(
    model: onnx.ModelProto,
    *,
    sensors: Sequence[tuple[str, Sequence[int]]],
    actions: ActionSpec,
    package: str | None,
    origin: Mapping[str, str],
) -> bytes:
    """Fits it to the package's Buffer Sensor, and records what it is for and where it is from."""
    import onnx

    metadata = {
        **origin,
        "sensors": json.dumps([{"name": name, "shape": shape} for name, shape in sensors]),
        "actions": describe_actions(actions),
    }
    if package:
        metadata["package"] = package
        fit_to_package(model, package)
    onnx.helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
