"""The weights in a .pt file of mlagents-learn, under the names that they have here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ENCODER = r"network_body\.observation_encoder\."
_SENSOR = _ENCODER + r"processors\.(\d+)\."
_LAYERS = r"network_body\._body_endoder\.(?:seq_)?layers\."  # Spelled so there.
_CONTINUOUS = r"action_model\._continuous_distribution\."
_BRANCH = r"action_model._discrete_distribution.branches.{}.{}"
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
    (_SENSOR + r"self_ent_encoder\.seq_layers\.0\.", r"body.attention.embeddings.\1."),
    (_ENCODER + r"x_self_encoder\.seq_layers\.0\.", "body.attention.own."),
    (_ENCODER + r"rsa\.fc_(q|k|v|out)\.", lambda m: f"body.attention.{_ATTENTION[m[1]]}."),
    (_LAYERS + r"\d+\.hypernet\.5\.", "body.goal_layer.out."),
    (
        _LAYERS + r"\d+\.hypernet\.(\d)\.",
        lambda m: f"body.goal_layer.stack.layers.{int(m[1]) // 2}.",
    ),
    (_LAYERS + r"(\d+)\.", lambda m: f"body.stack.layers.{int(m[1]) // 2}."),
    (r"network_body\.lstm\.", "body.memory."),
    (_CONTINUOUS + r"mu\.", "head.continuous.mean."),
    (_CONTINUOUS + r"log_sigma$", "head.continuous.log_std"),
    (r"value_heads\.value_heads\.", "heads."),
)


def is_from_mlagents(content: Mapping[str, Any]) -> bool:
    return "Policy" in content and "global_step" in content


def step_of(content: Mapping[str, Any]) -> int:
    (step,) = content["global_step"].values()
    return int(step)


def trainer_type_of(content: Mapping[str, Any]) -> str:
    if "Optimizer:q_network" in content:
        return "sac"
    return "poca" if "Optimizer:adam" in content else "ppo"


def weights_of(content: Mapping[str, Any]) -> dict[str, Tensor]:
    policy = _renamed(content["Policy"])
    shares_critic = any(name.startswith("heads.") for name in policy)
    critic = policy if shares_critic else _renamed(content.get("Optimizer:critic", {}))
    own_parts = ("heads.",) if shares_critic else ("heads.", "body.")
    return {
        **{
            f"actor.{name}": value
            for name, value in policy.items()
            if not name.startswith("heads.")
        },
        **{f"critic.{name}": value for name, value in critic.items() if name.startswith(own_parts)},
    }


def _renamed(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Constants, and the duplicates of each sensor's layers, match no rule and are left out."""
    ours = {}
    for name, value in theirs.items():
        rule = next((rule for rule in _RENAMES if re.match(rule[0], name)), None)
        if rule:
            ours[re.sub(*rule, name, count=1)] = value
    for name in [name for name in ours if name.startswith("body.stack.")]:
        if name.endswith(".bias") and name.removesuffix("bias") + "weight" not in ours:
            ours["body.goal_layer.bias"] = ours.pop(name)
    if "head.continuous.log_std" in ours:
        ours["head.continuous.log_std"] = ours["head.continuous.log_std"].flatten()
    for part in ("weight", "bias"):
        branches: list[Tensor] = []
        while (name := _BRANCH.format(len(branches), part)) in theirs:
            branches.append(theirs[name])
        if branches:
            ours[f"head.discrete.logits.{part}"] = torch.cat(branches)
    return ours
