"""Exports one of simherd's own actors, which may have a user's encoder in it."""

from __future__ import annotations

import functools

import numpy as np
import onnx
import torch

from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import ExportError
from simherd.exporting.comparison import Feed, Reference
from simherd.networks.actor_critic import Actor
from simherd.networks.export import Graph
from simherd.networks.normalizer import RunningMoments
from simherd.networks.sampling import ActionNoise
from simherd.specs import Array


def export_actor(actor: Actor, package: str | None) -> onnx.ModelProto:
    """The tests hold the built-in layers' forms against Unity's rules, so no export needs to."""
    if not actor.body.custom:
        graph = Graph()
        graph.add(actor)
        return graph.to_model()
    from simherd.exporting.routes import checked_model

    reference = Reference(
        outputs=functools.partial(_outputs, actor),
        branches=list(actor.spec.action_spec.discrete_branches),
        make_plausible=functools.partial(_move_to_usual_values, actor),
    )
    try:
        return checked_model(lambda graph: graph.add(actor), reference, package)
    except ExportError as error:
        summary = f"Unity could not run your encoder {actor.body.custom.plugin_name}. {error}"
        raise KnownFailure("onnx-export", summary, "Change that part of the encoder.") from error


@torch.no_grad()
def _outputs(actor: Actor, feed: Feed) -> dict[str, Array]:
    given = {name: torch.from_numpy(values) for name, values in feed.items()}
    observations = [given[f"obs_{index}"] for index in range(len(actor.spec.observation_specs))]
    action_mask = given.get("action_masks", observations[0]) == 0
    memory = given["recurrent_in"][:, 0] if actor.body.memory else None
    (continuous, discrete), memory = actor(observations, action_mask, memory, ActionNoise(None))
    outputs = {
        "deterministic_continuous_actions": continuous and continuous.scaled,
        "deterministic_discrete_actions": discrete and discrete.actions,
        "recurrent_out": memory,
    }
    return {name: values.numpy() for name, values in outputs.items() if values is not None}


def _move_to_usual_values(actor: Actor, feed: Feed) -> None:
    for index, moments in enumerate(actor.normalizer.sensors):
        if isinstance(moments, RunningMoments):
            values = feed[f"obs_{index}"] * moments.deviation.numpy() + moments.mean.numpy()
            feed[f"obs_{index}"] = values.astype(np.float32)
