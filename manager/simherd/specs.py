"""The types and helpers for behavior specs and agents' steps that every layer shares."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, DecisionSteps, TerminalSteps
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Steps: TypeAlias = dict[str, tuple[DecisionSteps, TerminalSteps]]
ImageFormat: TypeAlias = Literal["float32", "uint8"]


@dataclass(slots=True)
class AgentEntries:
    """Holds one behavior's rows in one step: the `deciding` agents, then the terminal ones."""

    deciding: int
    agent_id: NDArray[np.int32]
    reward: NDArray[np.float32]
    group_id: NDArray[np.int32]
    group_reward: NDArray[np.float32]
    observations: list[Array]
    interrupted: NDArray[np.bool_]
    """One value for each terminal row."""
    action_mask: NDArray[np.bool_]
    """[deciding, sum of branch sizes]. As in ML-Agents, True marks an unavailable action."""
    superseded: list[int]
    """Deciding rows whose episode ended later in the same message."""


BEHAVIOR_NOTE = "unity_behavior"
"""The attribute of an adapter's action space that tells `export_onnx` its behavior, as plain data.

It is stored in users' Stable-Baselines3 models, so its keys must stay.
"""
WRAPPERS_NOTE = "changing_wrappers"
"""Likewise, the wrappers within each Gymnasium environment that a model would lack."""


def is_finite(values: Array) -> bool:
    """On the few values of one step, NumPy's `all` would take most of the time."""
    return b"\0" not in np.isfinite(values).tobytes()


def split_behavior_key(key: str) -> tuple[str, int]:
    """`"Striker?team=1"` is behavior `Striker`, team 1."""
    match = re.fullmatch(r"(.*)\?team=(-?[0-9]{1,10})", key, re.DOTALL)
    return (match[1], int(match[2])) if match else (key, 0)


def describe_actions(spec: ActionSpec) -> str:
    parts = []
    if spec.continuous_size:
        parts.append(f"{spec.continuous_size} continuous")
    if spec.discrete_branches:
        parts.append(f"discrete branches {list(spec.discrete_branches)}")
    return " and ".join(parts) or "no actions"


def describe_sensor(index: int, name: str) -> str:
    return f"sensor {index} ({name})" if name else f"sensor {index}"


def observation_difference(before: BehaviorSpec, now: BehaviorSpec) -> str | None:
    """Describes the first way in which the sensors differ, or returns None."""
    old, new = before.observation_specs, now.observation_specs
    if len(old) != len(new):
        shapes = [[list(sensor.shape) for sensor in side] for side in (old, new)]
        return f"{len(new)} sensors {shapes[1]} instead of {len(old)} {shapes[0]}"
    for index, (was, sensor) in enumerate(zip(old, new, strict=True)):
        if was.shape != sensor.shape:
            where = describe_sensor(index, sensor.name)
            return f"shape {list(sensor.shape)} instead of {list(was.shape)} in {where}"
    return None


def action_difference(before: BehaviorSpec, now: BehaviorSpec) -> str | None:
    """Describes how the actions differ, or returns None."""
    old, new = describe_actions(before.action_spec), describe_actions(now.action_spec)
    return None if old == new else f"{new} instead of {old}"


def tie_breakers(branches: Sequence[int]) -> Array:
    """Taken from the scores of choices, so that the first wins a tie, in Unity as here."""
    return np.concatenate([1e-5 * np.arange(size, dtype=np.float32) for size in branches])
