"""`mlagents_envs.rpc_utils`: specs and steps from ML-Agents' protobuf messages."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, DecisionSteps, TerminalSteps
from mlagents_envs.exception import UnityObservationException

from simherd.diagnosis.evidence import KnownFailure
from simherd.unity.behaviors import BehaviorReader, read_action_spec
from simherd.unity.images import ImageLayout
from simherd.unity.messages import communicator_pb2 as pb

__all__ = ["behavior_spec_from_proto", "steps_from_proto"]

_LAYOUT = ImageLayout(shape_is_channels_first=False, floats_are_channels_first=True)
"""As for a .demo file, since these messages name no package version."""


def behavior_spec_from_proto(brain_param_proto: Any, agent_info: Any) -> BehaviorSpec:
    brain = pb.BrainParameters.FromString(brain_param_proto.SerializeToString())
    first = pb.AgentInfo.FromString(agent_info.SerializeToString())
    return _reader(brain.brain_name, read_action_spec(brain), first).spec


def steps_from_proto(
    agent_info_list: Collection[Any], behavior_spec: BehaviorSpec
) -> tuple[DecisionSteps, TerminalSteps]:
    if not (
        infos := [pb.AgentInfo.FromString(info.SerializeToString()) for info in agent_info_list]
    ):
        return DecisionSteps.empty(behavior_spec), TerminalSteps.empty(behavior_spec)
    try:
        step = _reader("of these agents", behavior_spec.action_spec, infos[0]).read_step(infos)
    except KnownFailure as failure:
        raise UnityObservationException(str(failure)) from None
    branches, masks = behavior_spec.action_spec.discrete_branches, None
    if branches and step.deciding:
        masks = np.split(step.action_mask, list(itertools.accumulate(branches))[:-1], 1)

    def half(rows: slice, **own: Any) -> dict[str, Any]:
        columns = {key: getattr(step, key) for key in ("reward", "agent_id", "group_id")}
        columns["group_reward"] = step.group_reward
        observations = [values[rows] for values in step.observations]
        return {key: values[rows] for key, values in columns.items()} | {"obs": observations} | own

    return (
        DecisionSteps(**half(slice(step.deciding), action_mask=masks)),
        TerminalSteps(**half(slice(step.deciding, None), interrupted=step.interrupted)),
    )


def _reader(name: str, actions: ActionSpec, first: pb.AgentInfo) -> BehaviorReader:
    return BehaviorReader(name, actions, first, _LAYOUT)
