"""The faults that spoil a message."""

import math
import struct
from collections.abc import Sequence

from simherd.unity.messages import communicator_pb2 as pb

KINDS = ("nan-obs", "inf-obs", "nan-reward", "obs-size", "huge-obs", "garbage")

_ADDED_FLOATS = {"obs-size": 1, "huge-obs": 100_000}
_GARBAGE = b"\xff" * 16 + b"no protobuf"


def spoil(request: bytes, kinds: Sequence[str]) -> tuple[bytes, list[str]]:
    """Return the spoilt message, and the kinds that apply to the next one."""
    if "garbage" in kinds:
        return _GARBAGE, [kind for kind in kinds if kind != "garbage"]
    message = pb.UnityMessage.FromString(request)
    lists = message.unity_output.rl_output.agent_infos
    entries = [entry for key in sorted(lists) for entry in lists[key].value]
    if not entries:  # still in the handshake
        return request, list(kinds)

    # Trainers drop some terminal entries unread, so prefer a decision.
    victim = min(entries, key=lambda entry: entry.done)
    for kind in kinds:
        if kind == "nan-reward":
            victim.reward = math.nan
        elif kind in _ADDED_FLOATS:
            for entry in entries:
                _first_vector(entry).shape[0] += _ADDED_FLOATS[kind]
                _first_vector(entry).float_data.data += bytes(4 * _ADDED_FLOATS[kind])
        else:
            floats = _first_vector(victim).float_data
            value = math.nan if kind == "nan-obs" else math.inf
            floats.data = struct.pack("<f", value) + floats.data[4:]
    return message.SerializeToString(), [kind for kind in kinds if kind in _ADDED_FLOATS]


def _first_vector(entry: pb.AgentInfo) -> pb.Observation:
    return next(observation for observation in entry.observations if len(observation.shape) == 1)
