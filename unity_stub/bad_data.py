"""The faults that corrupt a message, and the reading of its observed values."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub.side_channels import STATS

KINDS = (
    "nan-obs",
    "inf-obs",
    "explode",
    "nan-reward",
    "huge-reward",
    "obs-size",
    "huge-obs",
    "cut-stat",
    "garbage",
)

_ADDED_FLOATS = {"obs-size": 1, "huge-obs": 100_000}
_GARBAGE = b"\xff" * 16 + b"no protobuf"
_REWARDS = {"nan-reward": math.nan, "huge-reward": 1e25}
_EXPLOSION = [*(1e5**power for power in range(1, 8)), math.inf]
_CUT_STAT = struct.pack("<i", 5) + b"Speed\0\0"  # It ends inside the value.


def corrupt(request: bytes, kinds: Sequence[str]) -> tuple[bytes, list[str]]:
    """Return the corrupted message, and the kinds that apply to the next one."""
    if "garbage" in kinds:
        return _GARBAGE, [kind for kind in kinds if kind != "garbage"]
    message = pb.UnityMessage.FromString(request)
    lists = message.unity_output.rl_output.agent_infos
    entries = [entry for key in sorted(lists) for entry in lists[key].value]
    if not entries:  # still in the handshake
        return request, list(kinds)

    # Trainers drop some terminal entries unread, so prefer a decision.
    target = min(entries, key=lambda entry: entry.done)
    lasting = [kind for kind in kinds if kind in _ADDED_FLOATS]
    for kind in kinds:
        if kind in _REWARDS:
            target.reward = _REWARDS[kind]
        elif kind == "cut-stat":
            frame = STATS.bytes_le + struct.pack("<i", len(_CUT_STAT)) + _CUT_STAT
            message.unity_output.rl_output.side_channel += frame
        elif kind.startswith("explode"):
            stage = int(kind.removeprefix("explode") or 0)
            _set_first_float(target, _EXPLOSION[stage])
            lasting.append(f"explode{min(stage + 1, len(_EXPLOSION) - 1)}")
        elif kind in _ADDED_FLOATS:
            for entry in entries:
                _first_vector(entry).shape[0] += _ADDED_FLOATS[kind]
                _first_vector(entry).float_data.data += bytes(4 * _ADDED_FLOATS[kind])
        else:
            _set_first_float(target, math.nan if kind == "nan-obs" else math.inf)
    return message.SerializeToString(), lasting


def observed_at(request: bytes, index: int) -> list[float]:
    """Return each agent's value at this index of its first vector observation."""
    lists = pb.UnityMessage.FromString(request).unity_output.rl_output.agent_infos
    vectors = (_first_vector(entry) for each in lists.values() for entry in each.value)
    floats = (np.frombuffer(each.float_data.data, "<f4") for each in vectors)
    return [float(values[index]) for values in floats if index < len(values)]


def with_noise(request: bytes, size: float) -> bytes:
    """Change each observed float by up to this share, differently in every run."""
    message, random = pb.UnityMessage.FromString(request), np.random.default_rng()
    for entries in message.unity_output.rl_output.agent_infos.values():
        for observation in (each for entry in entries.value for each in entry.observations):
            if len(values := np.frombuffer(observation.float_data.data, "<f4")):
                factors = 1 + random.uniform(-size, size, len(values))
                observation.float_data.data = (values * factors).astype("<f4").tobytes()
    return message.SerializeToString()


def _set_first_float(entry: pb.AgentInfo, value: float) -> None:
    floats = _first_vector(entry).float_data
    floats.data = struct.pack("<f", value) + floats.data[4:]


def _first_vector(entry: pb.AgentInfo) -> pb.Observation:
    return next(observation for observation in entry.observations if len(observation.shape) == 1)
