"""Run by the official trainer's Python: saves each case's weights, and its outputs on inputs."""

import sys
from pathlib import Path

import cattr
import torch
from mlagents.trainers.settings import NetworkSettings
from mlagents.trainers.torch_entities import networks
from mlagents_envs import base_env
from network_cases import BRANCHES, CASES, CONTINUOUS

folder = Path(sys.argv[1])
torch.manual_seed(0)
for name, case in CASES.items():
    sensors = [
        base_env.ObservationSpec(
            sensor["shape"],
            tuple(map(base_env.DimensionProperty, sensor["properties"])),
            base_env.ObservationType(int(sensor["goal"])),
            "",
        )
        for sensor in case["sensors"]
    ]
    settings = cattr.structure(case["network"], NetworkSettings)
    actions = base_env.ActionSpec(CONTINUOUS, BRANCHES)
    if case["shared_critic"]:
        actor = critic = networks.SharedActorCritic(sensors, settings, actions, ["extrinsic"])
    else:
        actor = networks.SimpleActor(sensors, settings, actions)
        critic = networks.ValueNetwork(["extrinsic"], sensors, settings)

    given = torch.load(folder / f"{name}.inputs")
    with torch.no_grad():
        for network in (actor, critic):
            for parameter in network.parameters():
                if parameter.requires_grad:  # So that no bias is left at 0.
                    parameter += 0.03 * torch.randn_like(parameter)
        for network in {actor, critic}:
            for encoder, values in zip(network.network_body.processors, given["observations"]):  # noqa: B905
                if values.ndim == 2:
                    encoder.update_normalization(2 * values + 1)
        steps = {"memories": given["memory"], "sequence_length": given["sequence_length"]}
        hidden, memory = actor.network_body(given["observations"], **steps)
        heads = actor.action_model._get_dists(hidden, torch.ones(len(hidden), sum(BRANCHES)))
        outputs = {
            "mean": heads.continuous.mean,
            "std": heads.continuous.std[0],
            "chances": torch.cat([branch.probs for branch in heads.discrete], 1),
            "values": critic.critic_pass(given["observations"], **steps)[0]["extrinsic"],
            **({} if memory is None else {"memory": memory[0]}),
        }
    torch.save(outputs, folder / f"{name}.outputs")
    saved = {"Policy": actor.state_dict(), "Optimizer:critic": critic.state_dict()}
    torch.save(saved, folder / f"{name}.weights")
