"""A simulator's answer as a table for each behavior, and the digest that stands for a large one."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mlagents_envs.base_env import BehaviorSpec

from simherd.agent_codec import AgentCodec
from simherd.recording.format import Entry, Kind
from simherd.specs import Array, Steps, describe_sensor

REWARD, GROUP_REWARD = "the reward", "the group reward"
_NUMBERS = "biuf"


class AgentTable(NamedTuple):
    """One behavior's agents in one step, with a row for each."""

    agent_id: Array
    ended: Array
    """Whether the row is the last of an episode."""
    columns: dict[str, Array]
    """Each sensor's values and the rewards, under the words that name them in a message."""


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
        answer[name] = AgentTable(ids, np.arange(len(ids)) >= len(decided), columns)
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


def digest_entry(entry: Entry, specs: dict[str, BehaviorSpec]) -> Entry:
    """Shrinks an answer to what tells which agent and sensor differ in a replay, and how much."""
    tables = {
        name: (
            table.agent_id.tobytes(),
            table.ended.tobytes(),
            [projected(values).tobytes() for values in table.columns.values()],
        )
        for name, table in answer_of(entry, specs).items()
    }
    return Kind.DIGEST, entry[1], tables


def projected(values: Array) -> Array:
    """One number for each row. It moves about as far as the row's values do, taken together."""
    if values.ndim == 1:
        return values.astype(np.float32, copy=False)
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    # Not a matrix product, for which BLAS would start threads in the trainer.
    sums: Array = np.einsum("ij,j->i", rows, _weights(rows.shape[1]))
    return sums.astype(np.float32, copy=False)


@functools.lru_cache(64)
def _weights(count: int) -> Array:
    """Between 0.5 and 1.5 in size, of either sign, and the same in every release of NumPy."""
    phases = np.arange(1, count + 1, dtype=np.uint64) ** 2 * 2654435761 % (1 << 32) / (1 << 31) - 1
    weights: Array = np.copysign(0.5 + np.abs(phases), phases).astype(np.float32)
    return weights


def _labels(spec: BehaviorSpec) -> list[str]:
    return [describe_sensor(index, each.name) for index, each in enumerate(spec.observation_specs)]


def _digest_table(spec: BehaviorSpec, ids: bytes, ended: bytes, sums: list[bytes]) -> AgentTable:
    agent_id = np.frombuffer(ids, np.int32)
    values = [np.frombuffer(each, np.float32).reshape(len(agent_id)) for each in sums]
    columns = dict(zip([*_labels(spec), REWARD, GROUP_REWARD], values, strict=False))
    return AgentTable(agent_id, np.frombuffer(ended, np.bool_).reshape(len(agent_id)), columns)


def _answer_of_reply(results: Sequence[Any], specs: Mapping[str, BehaviorSpec]) -> Answer:
    """An environment is an agent, and its index in the worker is its id."""
    indices = [index for index, result in enumerate(results) if result]
    if not indices:
        return {}
    ((name, spec),) = specs.items()
    arrays, rewards, ended = zip(*filter(None, results), strict=True)
    per_sensor = zip(_labels(spec), spec.observation_specs, zip(*arrays, strict=True), strict=True)
    columns = {
        label: np.array([array_from(dtype, sensor.shape, data) for dtype, data in rows])
        for label, sensor, rows in per_sensor
    }
    columns[REWARD] = np.array(rewards, np.float64)
    return {name: AgentTable(np.array(indices, np.int32), np.array(ended, np.bool_), columns)}


def array_from(dtype: str, shape: Sequence[int], data: bytes) -> Array:
    if np.dtype(dtype).kind not in _NUMBERS:
        raise ValueError(f"it holds an array of {dtype[:20]!r}, which are no numbers")
    return np.frombuffer(data, dtype).reshape(shape)
