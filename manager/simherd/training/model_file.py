"""From a checkpoint to an .onnx that says what it is for."""

from __future__ import annotations

import json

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
    sensors = [{"name": each.name, "shape": each.shape} for each in spec.observation_specs]
    metadata = {
        "run": run_id,
        "behavior": checkpoint.behavior,
        "step": str(checkpoint.step),
        "trainer_type": checkpoint.trainer_type,
        "sensors": json.dumps(sensors),
        "actions": describe_actions(spec.action_spec),
    }
    try:
        from simherd.learning.export import export_onnx  # So that a broken onnx is named.

        return export_onnx(actor, metadata)
    except Exception as error:
        raise Finding(
            "onnx-export",
            f"Behavior {checkpoint.behavior} cannot be exported: {type(error).__name__}: {error}",
        ) from error
