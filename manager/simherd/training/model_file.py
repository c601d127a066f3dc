"""From a checkpoint to an .onnx that says what it is for."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch

from simherd.diagnosis.evidence import Finding
from simherd.learning.algorithms import LEARNERS
from simherd.learning.networks import Actor
from simherd.settings import NetworkSettings
from simherd.specs import describe_actions
from simherd.training.checkpoint_format import Checkpoint


def model_of(checkpoint: Checkpoint, run_id: str) -> bytes:
    spec, network = checkpoint.spec, NetworkSettings.model_validate(checkpoint.network_settings)
    squashed = LEARNERS[checkpoint.trainer_type].squashes_actions
    actor = Actor(spec, network, torch.Generator(), squashed)
    actor.load_state_dict({key: checkpoint.weights[f"actor.{key}"] for key in actor.state_dict()})
    sensors = [(each.name, each.shape) for each in spec.observation_specs]
    try:
        from simherd.learning.export import export_onnx  # So that a broken onnx is named.

        return export_onnx(actor, _metadata(checkpoint, run_id, sensors))
    except Exception as error:
        raise Finding(
            "onnx-export",
            f"Behavior {checkpoint.behavior} cannot be exported: {type(error).__name__}: {error}",
        ) from error


def labelled(their_model: bytes, checkpoint: Checkpoint, run_id: str) -> bytes:
    """A model of mlagents-learn with our metadata. It knows its sensors only by number."""
    import onnx

    model = onnx.load_model_from_string(their_model)
    sensors = [
        (each.name, [size.dim_value for size in each.type.tensor_type.shape.dim[1:]])
        for each in model.graph.input
        if each.name.startswith("obs_")
    ]
    onnx.checker.check_model(model)
    onnx.helper.set_model_props(model, _metadata(checkpoint, run_id, sensors))
    return bytes(model.SerializeToString())


def _metadata(
    checkpoint: Checkpoint, run_id: str, sensors: Sequence[tuple[str, Sequence[int]]]
) -> dict[str, str]:
    return {
        "run": run_id,
        "behavior": checkpoint.behavior,
        "step": str(checkpoint.step),
        "trainer_type": checkpoint.trainer_type,
        "sensors": json.dumps([{"name": name, "shape": shape} for name, shape in sensors]),
        "actions": describe_actions(checkpoint.spec.action_spec),
    }
