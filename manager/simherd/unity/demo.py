"""Reads the .demo files that Unity's Demonstration Recorder writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from mlagents_envs.base_env import BehaviorSpec
from numpy.typing import NDArray

from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SimherdError
from simherd.specs import Array
from simherd.unity.behaviors import BehaviorReader, read_action_spec
from simherd.unity.build_files import is_lfs_pointer
from simherd.unity.images import ImageLayout
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.sensors import refuse_non_finite

BRAIN_OFFSET = 33
_LONGEST_VARINT = 5
_M = TypeVar("_M", bound=Message)


class DemoError(SimherdError):
    """A .demo file cannot be read."""


class EmptyDemoError(DemoError):
    """A .demo file holds no step, as when Play is stopped before the agent's first decision."""


@dataclass(frozen=True)
class Demo:
    """Holds one agent's records in time order. A record's action is the one that *led to* it."""

    behavior: str
    spec: BehaviorSpec
    steps_in_header: int
    observations: list[Array]
    reward: NDArray[np.float32]
    done: NDArray[np.bool_]
    action_mask: NDArray[np.bool_]
    continuous: NDArray[np.float32]
    discrete: NDArray[np.int32]
    has_action: NDArray[np.bool_]
    """False where an old recorder wrote none; the action rows are zero there."""


class DemoMessages(NamedTuple):
    """The protobuf messages of a .demo file."""

    meta: pb.DemonstrationMeta
    brain: pb.BrainParameters
    records: list[pb.AgentInfoActionPair]


def read_demo(path: Path, floats_are_channels_first: bool = False) -> Demo:
    """Reads a .demo file. It names no package version, so the caller gives its float order."""
    meta, brain, records = read_messages(path)
    if not records:
        raise EmptyDemoError(f"{path} is an empty recording: it holds no steps.")
    with _explained(path):
        return _as_arrays(meta, brain, records, ImageLayout(False, floats_are_channels_first))


def read_messages(path: Path) -> DemoMessages:
    with _explained(path):
        if not (data := path.read_bytes()):
            return DemoMessages(pb.DemonstrationMeta(), pb.BrainParameters(), [])
        if is_lfs_pointer(data):
            raise DemoError(
                f"{path} is not a usable .demo file: it is only a Git LFS pointer. Run `git lfs "
                "pull`."
            )
        meta, meta_end = _delimited(pb.DemonstrationMeta, data, 0)
        if meta.api_version not in (0, 1):
            raise DecodeError(f"its format version is {meta.api_version}, not 1")
        brain, offset = _delimited(pb.BrainParameters, data, BRAIN_OFFSET)
        # On closing, Unity appends the header once more, without its length.
        is_closed_at_once = not meta.number_steps and data[offset:] == data[1:meta_end]
        records = [] if is_closed_at_once else _records(data, offset, meta.number_steps)
    return DemoMessages(meta, brain, records)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}. Check demo_path.") from error
    except (KnownFailure, DecodeError, EOFError) as error:
        raise DemoError(
            f"{path} is not a usable .demo file: {str(error).rstrip('.')}. Copy it again, or "
            "record it anew."
        ) from error


def _as_arrays(
    meta: pb.DemonstrationMeta,
    brain: pb.BrainParameters,
    records: list[pb.AgentInfoActionPair],
    layout: ImageLayout,
) -> Demo:
    infos = [record.agent_info for record in records]
    reader = BehaviorReader(brain.brain_name, read_action_spec(brain), infos[0], layout)
    actions = [_action(record.action_info, reader.spec) for record in records]
    ids = [info.id for info in infos]
    observations = reader.read_observations(infos, ids)
    reward = np.array([info.reward for info in infos], np.float32)
    continuous = _rows([floats for floats, _ in actions], np.float32)
    refuse_non_finite(reward, ids, "a reward")
    refuse_non_finite(continuous, ids, "a continuous action")
    return Demo(
        behavior=brain.brain_name,
        spec=reader.spec,
        steps_in_header=meta.number_steps,
        observations=observations,
        reward=reward,
        done=np.array([info.done for info in infos]),
        action_mask=reader.read_masks(infos),
        continuous=continuous,
        discrete=_rows([choices for _, choices in actions], np.int32),
        has_action=np.array([bool(floats or choices) for floats, choices in actions]),
    )


def _records(data: bytes, offset: int, declared: int) -> list[pb.AgentInfoActionPair]:
    """Parses the steps. A recording that was never closed declares 0, and may end inside one."""
    records: list[pb.AgentInfoActionPair] = []
    while len(records) < declared or declared == 0:
        try:
            record, offset = _delimited(pb.AgentInfoActionPair, data, offset)
        except EOFError:
            if declared:
                raise EOFError(f"it ends after {len(records)} of {declared} steps") from None
            break
        if not record.HasField("agent_info"):
            if declared:
                raise DecodeError(f"step {len(records)} of {declared} is empty")
            break  # A crash can leave zeros where the last steps should have been.
        records.append(record)
    return records


def _delimited(kind: type[_M], data: bytes, offset: int) -> tuple[_M, int]:
    length = 0
    for index, byte in enumerate(data[offset : offset + _LONGEST_VARINT]):
        length |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            start = offset + index + 1
            if start + length <= len(data):
                return kind.FromString(data[start : start + length]), start + length
            break
    raise EOFError(f"it is cut short at byte {len(data)}")


def _action(action: pb.AgentAction, spec: BehaviorSpec) -> tuple[list[float], list[int]]:
    old = _floats(action.vector_actions_deprecated)
    if action.continuous_actions or action.discrete_actions or not old:
        return _floats(action.continuous_actions), list(action.discrete_actions)
    if spec.action_spec.continuous_size:
        return old, []
    if not all(abs(value) < 2**31 and value.is_integer() for value in old):
        raise DecodeError(f"it holds the discrete action {old}")
    return [], [int(value) for value in old]


def _floats(packed: bytes) -> list[float]:
    if len(packed) % 4:
        raise DecodeError("an action is not a list of floats")
    return [float(value) for value in np.frombuffer(packed, "<f4")]


def _rows(rows: list[list[float]] | list[list[int]], dtype: type[np.generic]) -> Array:
    """Stacks actions by their recorded size, as the header's spec omits actuator components."""
    sizes = {len(row) for row in rows} - {0}
    if len(sizes) > 1:
        raise DecodeError(f"its actions differ in size: {sorted(sizes)}")
    blank = [0] * max(sizes, default=0)
    return np.array([row or blank for row in rows], dtype).reshape(len(rows), len(blank))
