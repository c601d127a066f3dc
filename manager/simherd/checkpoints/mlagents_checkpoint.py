"""The weights in a .pt file of mlagents-learn, under the names that they have here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from mlagents_envs.base_env import ActionSpec
from torch import Tensor

# Each network there calls its body something else.
_BODY = r"(?:network_body|_state_encoder|_encoder|encoder)\."
_OBSERVATION_ENCODER = _BODY + r"(?:observation_encoder\.)?"
_SENSOR = _OBSERVATION_ENCODER + r"processors\.(\d+)\."
_LAYERS = _BODY + r"(?:_body_endoder|linear_encoder)\.(?:seq_)?layers\."  # Spelled so there.
_EMBEDDING = r"self_ent_encoder\.seq_layers\.0\."
_CONTINUOUS = r"action_model\._continuous_distribution\."
_BRANCH = "action_model._discrete_distribution.branches.{}.{}"
_ATTENTION = {"q": "query", "k": "key", "v": "value", "out": "out"}
_MOMENTS = {
    "normalization_steps": "count",
    "running_mean": "mean",
    "running_variance": "squared_deviations",  # Despite its name, it is this sum there too.
}
# Their sequences count activations as layers, which doubles the index.
_RENAMES: tuple[tuple[str, Any], ...] = (
    (_SENSOR + r"normalizer\.(\w+)$", lambda m: f"normalizer.sensors.{m[1]}.{_MOMENTS.get(m[2])}"),
    (_SENSOR + r"(?:conv_layers|sequential)\.", r"body.cameras.\1.layers."),
    (_SENSOR + r"dense\.(?:0\.)?", r"body.cameras.\1.dense."),
    (_SENSOR + _EMBEDDING, r"body.attention.embeddings.\1."),
    (_OBSERVATION_ENCODER + r"x_self_encoder\.seq_layers\.0\.", "body.attention.own."),
    (
        _OBSERVATION_ENCODER + r"rsa\.fc_(q|k|v|out)\.",
        lambda m: f"body.attention.{_ATTENTION[m[1]]}.",
    ),
    (_LAYERS + r"\d+\.hypernet\.5\.", "body.goal_layer.out."),
    (
        _LAYERS + r"\d+\.hypernet\.(\d)\.",
        lambda m: f"body.goal_layer.stack.layers.{int(m[1]) // 2}.",
    ),
    (_LAYERS + r"(\d+)\.", lambda m: f"body.stack.layers.{int(m[1]) // 2}."),
    (_BODY + r"lstm\.", "body.memory."),
    (_CONTINUOUS + r"mu\.", "head.continuous.mean."),
    (_CONTINUOUS + r"log_sigma", "head.continuous.log_std"),
    (r"value_heads\.value_heads\.", "heads."),
    # POCA's critic.
    (_BODY + r"obs_encoder\." + _EMBEDDING, "body.observation_embedding."),
    (_BODY + r"obs_action_encoder\." + _EMBEDDING, "body.observation_action_embedding."),
    (
        _BODY + r"self_attn\.fc_(q|k|v|out)\.",
        lambda m: f"body.member_attention.{_ATTENTION[m[1]]}.",
    ),
    (_BODY + r"_current_max_agents", "max_group_size"),
    # Curiosity.
    (r"inverse_model_action_encoding\.0\.seq_", "inverse_model."),
    (r"(continuous|discrete)_action_prediction\.", r"\1_head."),
    (r"forward_model_next_state_prediction\.0\.seq_", "forward_model."),
    (r"forward_model_next_state_prediction\.1\.", "forward_head."),
    # GAIL.
    (r"_estimator\.0\.", "discriminator."),
    (r"_z_mu_layer\.", "bottleneck.mean."),
    (r"_z_sigma", "bottleneck.std"),
    (r"_beta", "bottleneck.beta"),
)
_BODY_AND_HEADS = ("body.", "heads.", "max_group_size")
# Their entry and a prefix within it; the parts that we take, and our prefix for them.
_NETWORKS = (
    ("Policy", "", ("normalizer.", "body.", "head."), "actor."),
    ("Optimizer:critic", "", _BODY_AND_HEADS, "critic."),
    ("Optimizer:value_network", "", _BODY_AND_HEADS, "critic."),
    ("Optimizer:target_network", "", _BODY_AND_HEADS, "target."),
    ("Optimizer:q_network", "q1_network.", _BODY_AND_HEADS, "q1."),
    ("Optimizer:q_network", "q2_network.", _BODY_AND_HEADS, "q2."),
    ("Module:Curiosity", "", ("",), "signals.curiosity."),
    ("Module:GAIL", "", ("",), "signals.gail."),
    ("Module:RND-pred", "", ("",), "signals.rnd."),
)


def step_of(content: Mapping[str, Any]) -> int:
    (step,) = content["global_step"].values()
    return int(step)


def trainer_type_of(content: Mapping[str, Any]) -> str:
    if "Optimizer:q_network" in content:
        return "sac"
    return "poca" if "Optimizer:adam" in content else "ppo"


def actions_of(content: Mapping[str, Any]) -> ActionSpec:
    policy = content["Policy"]
    branches = tuple(len(bias) for bias in _branches(policy, "bias"))
    return ActionSpec(
        len(policy.get("action_model._continuous_distribution.mu.bias", ())), branches
    )


def outdated_layer_of(content: Mapping[str, Any]) -> str | None:
    """Returns a layer of the policy under a name that only older releases of ML-Agents gave it."""
    layers = (name for name in content["Policy"] if name.endswith((".weight", ".running_mean")))
    known = [pattern for pattern, _ in _RENAMES] + [_BRANCH.format(r"\d+", "weight"), r"critic\."]
    return next((name for name in layers if not any(re.match(p, name) for p in known)), None)


def weights_of(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the weights of all its networks, under the names that they have here."""
    weights: dict[str, Tensor] = {}
    for entry, their_prefix, parts, prefix in _NETWORKS:
        renamed = _renamed(content.get(entry, {}), their_prefix)
        if prefix == "critic." and "head" in {name.partition(".")[0] for name in renamed}:
            parts = ("heads.",)  # With shared_critic, that entry is the actor once more.
        weights |= {prefix + name: each for name, each in renamed.items() if name.startswith(parts)}
    for name, value in _renamed(content.get("Module:RND-target", {})).items():
        if name.startswith("body."):
            weights[name.replace("body.", "signals.rnd.target.", 1)] = value
    if "Module:Curiosity" in content:
        weights["signals.curiosity.has_learned"] = torch.ones(())
    return weights


def _renamed(theirs: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Renames one network's weights. Constants match no rule, and are left out."""
    ours = {}
    for whole_name, value in theirs.items():
        name = whole_name.removeprefix(prefix)
        if rule := next((rule for rule in _RENAMES if re.match(rule[0], name)), None):
            ours[re.sub(rule[0], rule[1], name, count=1)] = value
    for name in [name for name in ours if name.startswith("body.stack.")]:
        if name.endswith(".bias") and name.removesuffix("bias") + "weight" not in ours:
            ours["body.goal_layer.bias"] = ours.pop(name)
    if "head.continuous.log_std" in ours:
        ours["head.continuous.log_std"] = ours["head.continuous.log_std"].flatten()
    for part in ("weight", "bias"):
        if branches := _branches(theirs, part):
            ours[f"head.discrete.logits.{part}"] = torch.cat(branches)
    return ours


def _branches(theirs: Mapping[str, Tensor], part: str) -> list[Tensor]:
    branches: list[Tensor] = []
    while (name := _BRANCH.format(len(branches), part)) in theirs:
        branches.append(theirs[name])
    return branches
