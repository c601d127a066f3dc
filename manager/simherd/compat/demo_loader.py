"""`mlagents.trainers.demo_loader`, which reads and writes .demo files as protobuf messages."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from mlagents_envs.base_env import BehaviorSpec
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from simherd.compat.buffer import AgentBuffer, BufferKey, ObsUtil
from simherd.compat.steps import behavior_spec_from_proto, steps_from_proto
from simherd.specs import action_difference, observation_difference
from simherd.unity.demo import BRAIN_OFFSET, DemoError, read_messages

__all__ = [
    "INITIAL_POS",
    "SUPPORTED_DEMONSTRATION_VERSIONS",
    "AgentBuffer",
    "AgentInfoActionPairProto",
    "BrainParametersProto",
    "BufferKey",
    "DemonstrationMetaProto",
    "ObsUtil",
    "behavior_spec_from_proto",
    "demo_to_buffer",
    "get_demo_files",
    "load_demonstration",
    "make_demo_buffer",
    "steps_from_proto",
    "write_delimited",
    "write_demo",
]

_Record: Any = AgentInfoActionPairProto
INITIAL_POS = BRAIN_OFFSET
SUPPORTED_DEMONSTRATION_VERSIONS = frozenset([0, 1])


def get_demo_files(path: str | os.PathLike[str]) -> list[str]:
    path = os.fspath(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no {path}. Give a .demo file, or a folder of them.")
    files = [path]
    if os.path.isdir(path):
        # macOS puts a hidden `._NAME.demo` beside each file that it copies to another disk.
        files = [os.path.join(path, name) for name in os.listdir(path) if name[:2] != "._"]
    if not (demos := sorted(file for file in files if file.endswith(".demo"))):
        raise ValueError(f"{path} is no .demo file, and no folder that holds one.")
    return demos


def load_demonstration(file_path: str | os.PathLike[str]) -> tuple[BehaviorSpec, list[Any], int]:
    """Returns the behavior's spec, the records of all files, and how many the headers declare."""
    spec, records, declared = None, [], 0
    for file in get_demo_files(file_path):
        try:
            meta, brain, own = read_messages(Path(file))
        except DemoError as error:
            raise RuntimeError(str(error)) from None
        declared += meta.number_steps
        records += [_Record.FromString(each.SerializeToString()) for each in own]
        if own and not spec:
            spec = behavior_spec_from_proto(brain, own[0].agent_info)
    if not spec:
        raise RuntimeError(f"{file_path} is an empty recording: it holds no steps.")
    return spec, records, declared


def make_demo_buffer(
    pair_infos: Sequence[Any], behavior_spec: BehaviorSpec, sequence_length: int
) -> AgentBuffer:
    """As in ML-Agents, each observation is paired with the action that led to it."""
    whole, episode = AgentBuffer(), AgentBuffer()
    previous_action = None
    for record, following in itertools.pairwise(pair_infos):
        decisions, terminals = steps_from_proto([record.agent_info], behavior_spec)
        actions = record.action_info
        old_action = np.array(actions.vector_actions_deprecated, np.float32)
        episode[BufferKey.DONE].append(following.agent_info.done)
        episode[BufferKey.ENVIRONMENT_REWARDS].append(np.float32(following.agent_info.reward))
        for index, values in enumerate((terminals if len(terminals) else decisions).obs):
            episode[ObsUtil.get_name_at(index)].append(values[0])
        for key, action in _actions_by_key(actions, behavior_spec).items():
            episode[key].append(list(action))
        episode[BufferKey.PREV_ACTION].append(
            np.zeros_like(old_action) if previous_action is None else previous_action
        )
        previous_action = old_action
        if following.agent_info.done:
            episode.resequence_and_append(whole, training_length=sequence_length)
            episode.reset_agent()
    episode.resequence_and_append(whole, training_length=sequence_length)
    return whole


def _actions_by_key(actions: Any, spec: BehaviorSpec) -> dict[BufferKey, Sequence[float]]:
    size, branches = spec.action_spec
    if not (actions.continuous_actions or actions.discrete_actions):  # From an old recorder.
        key = BufferKey.CONTINUOUS_ACTION if size else BufferKey.DISCRETE_ACTION
        return {key: actions.vector_actions_deprecated}
    by_key = {BufferKey.CONTINUOUS_ACTION: actions.continuous_actions} if size else {}
    return by_key | ({BufferKey.DISCRETE_ACTION: actions.discrete_actions} if branches else {})


def demo_to_buffer(
    file_path: str | os.PathLike[str],
    sequence_length: int,
    expected_behavior_spec: BehaviorSpec | None = None,
) -> tuple[BehaviorSpec, AgentBuffer]:
    spec, records, _ = load_demonstration(file_path)
    if (expected := expected_behavior_spec) and (
        difference := observation_difference(expected, spec) or action_difference(expected, spec)
    ):
        raise RuntimeError(f"{file_path} does not fit the behavior: it has {difference}.")
    return spec, make_demo_buffer(records, spec, sequence_length)


def write_delimited(f: IO[bytes], message: Any) -> None:
    content = message.SerializeToString()
    length = len(content)
    while length >= 0x80:
        f.write(bytes([length & 0x7F | 0x80]))
        length >>= 7
    f.write(bytes([length]) + content)


def write_demo(
    demo_path: str | os.PathLike[str],
    meta_data_proto: Any,
    brain_param_proto: Any,
    agent_info_protos: Iterable[Any],
) -> None:
    if meta_data_proto.ByteSize() >= INITIAL_POS:
        raise ValueError("A .demo file has 32 bytes for its metadata. Shorten demonstration_name.")
    with open(demo_path, "wb") as file:
        write_delimited(file, meta_data_proto)
        file.seek(INITIAL_POS)
        for message in (brain_param_proto, *agent_info_protos):
            write_delimited(file, message)
