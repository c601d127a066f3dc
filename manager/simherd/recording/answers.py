"""A simulator's answer as a table for each behavior, and the digest that stands for a large one."""

from __future__ import annotations

import array
import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mlagents_envs.base_env import BehaviorSpec

from simherd.agent_codec import AgentCodec
from simherd.recording.format import Entry, Kind
from simherd.specs import Array, Steps, describe_sensor

REWARD, GROUP_REWARD = "the reward", "the group reward"
LARGEST_SUMMED = 1e30
"""A larger value, such as `float.MaxValue` for "nothing", would make a digest's sum overflow."""
_NUMBERS = "biuf"
_MOST_SUMMED_WHOLE, _SUMMED_OF_AN_IMAGE = 8192, 2048
_MOST_CHECKSUMMED_BYTES = 32 << 10
_SUM_SIZE = np.dtype(np.float32).itemsize


class AgentTable(NamedTuple):
    """One behavior's agents in one step, with a row for each."""

    agent_id: Array
    ended: Array
    """Whether the row is the last of an episode."""
    columns: dict[str, Array]
    """Each sensor's values and the rewards, under the words that name them in a message."""
    checksums: Sequence[int] = ()
    """One for each column, if this is a digest. A sum alone would hide rounding noise."""


Answer: TypeAlias = dict[str, AgentTable]


def answer_of_steps(steps: Steps, specs: Mapping[str, BehaviorSpec]) -> Answer:
    answer = {}
    for name, (decided, ended) in steps.items():
        labels = _labels(specs[name])
        pairs = [
            (decided.agent_id, ended.agent_id),
            *zip(decided.obs, ended.obs, strict=True),
            (decided.reward, ended.reward),
            (decided.group_reward, ended.group_reward),
        ]
        ids, *values = [np.concatenate(pair) if len(pair[1]) else pair[0] for pair in pairs]
        columns = dict(zip([*labels, REWARD, GROUP_REWARD], values, strict=True))
        is_last = np.frombuffer(bytes(len(decided)) + b"\1" * len(ended), np.bool_)
        answer[name] = AgentTable(ids, is_last, columns)
    return answer


def answer_of(entry: Entry, specs: dict[str, BehaviorSpec]) -> Answer:
    """Decodes a STEP, a REPLY or a DIGEST."""
    kind, _, *content = entry
    if kind == Kind.STEP:
        behaviors, raw = content
        codec = AgentCodec()
        codec.specs = specs
        return answer_of_steps(codec.read_step((None, behaviors), memoryview(raw))[0], specs)
    if kind == Kind.REPLY:
        return _answer_of_reply(content[0], specs)
    return {name: _digest_table(specs[name], *parts) for name, parts in content[0].items()}


def digest_of(answer: Answer) -> Answer:
    """Shrinks an answer to what tells which agent and sensor differ in a replay, and how much."""
    return {
        name: table._replace(
            columns={label: projected(values) for label, values in table.columns.items()},
            checksums=[*map(checksum_of, table.columns.values())],
        )
        for name, table in answer.items()
    }


def digest_entry(step: int, answer: Answer) -> Entry:
    tables = {
        name: (
            table.agent_id.tobytes(),
            table.ended.tobytes(),
            [sums.tobytes() for sums in table.columns.values()],
            table.checksums,
        )
        for name, table in digest_of(answer).items()
    }
    return Kind.DIGEST, step, tables


def digests_of_replies(replies: Sequence[Entry], specs: Mapping[str, BehaviorSpec]) -> list[Entry]:
    """Gives what `digest_entry` would for each, with one pass over all their arrays."""
    together = _answer_of_reply([result for reply in replies for result in reply[2]], specs)
    ((name, table),) = together.items()
    columns = [*table.columns.values()]
    sums, ended = [projected(values).tobytes() for values in columns], table.ended.tobytes()
    digests: list[Entry] = []
    end = 0
    for _, step, results in replies:
        ids = array.array("i", [index for index, result in enumerate(results) if result])
        start, end = end, end + len(ids)
        own_sums = [each[_SUM_SIZE * start : _SUM_SIZE * end] for each in sums]
        checksums = [checksum_of(values[start:end]) for values in columns]
        parts = (ids.tobytes(), ended[start:end], own_sums, checksums)
        digests.append((Kind.DIGEST, step, {name: parts}))
    return digests


def checksum_of(values: Array) -> int:
    """Returns the CRC-32, or 0 for an array so large that it would slow a step.

    Whole numbers have no rounding noise to show, so for them it is worth less time.
    """
    most = _MOST_CHECKSUMMED_BYTES if values.dtype.kind == "f" else _MOST_SUMMED_WHOLE
    return zlib.crc32(values.tobytes()) if values.nbytes <= most else 0


def projected(values: Array) -> Array:
    """One number for each row. It moves about as far as the row's values do, taken together."""
    if values.ndim == 1:
        return values.astype(np.float32)
    rows = values.reshape(len(values), size := math.prod(values.shape[1:]))
    if size > _MOST_SUMMED_WHOLE:
        stride = size // _SUMMED_OF_AN_IMAGE
        while math.gcd(stride, size) > 1:  # Or it would miss whole channels or columns.
            stride += 1
        rows = rows[:, ::stride]
    # Not a matrix product, for which BLAS would start threads in the trainer.
    sums: Array = np.einsum("ij,j->i", rows, _weights(rows.shape[1]))
    if rows.itemsize > 1 and not math.hypot(*sums.tolist()) < LARGEST_SUMMED:
        sums = np.einsum("ij,j->i", without_sentinels(rows), _weights(rows.shape[1]))
    return sums.astype(np.float32, copy=False)


def without_sentinels(values: Array) -> Array:
    return np.where(np.abs(values) < LARGEST_SUMMED, values, 0)


@functools.lru_cache(64)
def _weights(count: int) -> Array:
    """Between 0.5 and 1.5 in size, of either sign, and the same in every release of NumPy."""
    phases = np.arange(1, count + 1, dtype=np.uint64) ** 2 * 2654435761 % (1 << 32) / (1 << 31) - 1
    weights: Array = np.copysign(0.5 + np.abs(phases), phases).astype(np.float32)
    return weights


def _labels(spec: BehaviorSpec) -> list[str]:
    return [describe_sensor(index, each.name) for index, each in enumerate(spec.observation_specs)]


def _digest_table(
    spec: BehaviorSpec, ids: bytes, ended: bytes, sums: list[bytes], checksums: list[int]
) -> AgentTable:
    agent_id = np.frombuffer(ids, np.int32)
    values = [np.frombuffer(each, np.float32).reshape(len(agent_id)) for each in sums]
    columns = dict(zip([*_labels(spec), REWARD, GROUP_REWARD], values, strict=False))
    endings = np.frombuffer(ended, np.bool_).reshape(len(agent_id))
    return AgentTable(
        agent_id, endings, columns, [int(checksums[at]) for at in range(len(columns))]
    )


def _answer_of_reply(results: Sequence[Any], specs: Mapping[str, BehaviorSpec]) -> Answer:
    """An environment is an agent, and its index in the worker is its id."""
    indices = [index for index, result in enumerate(results) if result]
    if not indices:
        return {}
    ((name, spec),) = specs.items()
    arrays, rewards, ended = zip(*filter(None, results), strict=True)
    per_sensor = zip(_labels(spec), spec.observation_specs, zip(*arrays, strict=True), strict=True)
    columns = {label: _stacked(rows, sensor.shape) for label, sensor, rows in per_sensor}
    columns[REWARD] = np.array(rewards, np.float64)
    return {name: AgentTable(np.array(indices, np.int32), np.array(ended, np.bool_), columns)}


def _stacked(rows: Sequence[tuple[str, bytes]], shape: Sequence[int]) -> Array:
    dtypes, data = zip(*rows, strict=True)
    if len(set(dtypes)) == 1:
        return array_from(dtypes[0], (len(rows), *shape), b"".join(data))
    return np.array([array_from(dtype, shape, data) for dtype, data in rows])


def array_from(dtype: str, shape: Sequence[int], data: bytes) -> Array:
    if np.dtype(dtype).kind not in _NUMBERS:
        raise ValueError(f"it holds an array of {dtype[:20]!r}, which are no numbers")
    return np.frombuffer(data, dtype).reshape(shape)
