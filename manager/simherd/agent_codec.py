"""Encodes agents' steps and actions between a worker and its owner, as a header and raw arrays."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import (
    ActionSpec,
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    TerminalSteps,
)

from simherd.errors import ActionError
from simherd.specs import AgentEntries, Array, Steps, describe_actions, is_finite

_ALIGNMENT = 4
_NO_FLAGS, _NO_FLOATS, _NO_IDS = (np.zeros(0, dtype) for dtype in (np.bool_, np.float32, np.int32))


def write_step(
    entries: Mapping[str, AgentEntries], new_specs: Mapping[str, BehaviorSpec]
) -> tuple[Any, list[bytes]]:
    """Encodes one step in the worker, for `AgentCodec.read_step`."""
    behaviors, raw = [], []
    for name, rows in entries.items():
        dtypes = "".join([values.dtype.char for values in rows.observations])
        behaviors.append((name, rows.deciding, len(rows.agent_id), dtypes, rows.superseded))
        for values in (
            rows.agent_id,
            rows.group_id,
            rows.reward,
            rows.group_reward,
            *rows.observations,
            rows.interrupted,
            rows.action_mask,
        ):
            raw.append(values.tobytes())
            if odd := values.nbytes % _ALIGNMENT:
                raw.append(bytes(_ALIGNMENT - odd))
    return (new_specs, behaviors), raw


def read_actions(header: Any, raw: memoryview) -> dict[str, tuple[Array, Array]]:
    """Decodes `AgentCodec.write_actions` in the worker, into continuous and discrete rows."""
    reader = _ArrayReader(raw)
    return {
        name: (reader.take("f", rows, continuous), reader.take("i", rows, branches))
        for name, rows, continuous, branches in header
    }


class AgentCodec:
    """Decodes one simulator's steps in the owner, and checks and encodes the actions for them."""

    def __init__(self) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._deciding: dict[str, int] = {}

    def read_step(self, header: Any, raw: memoryview) -> tuple[Steps, dict[str, list[int]]]:
        new_specs, behaviors = header
        if new_specs:
            self.specs = self.specs | new_specs
        reader = _ArrayReader(raw)
        steps: Steps = {}
        all_superseded = {}
        self._deciding = {}
        for name, deciding, rows, dtypes, superseded in behaviors:
            steps[name] = _read_behavior(reader, self.specs[name], deciding, rows, dtypes)
            if deciding:
                self._deciding[name] = deciding
            if superseded:
                all_superseded[name] = superseded
        return steps, all_superseded

    def write_actions(self, actions: Mapping[str, ActionTuple]) -> tuple[Any, list[bytes]]:
        if not isinstance(actions, Mapping):
            raise ActionError(
                f"act() takes {{behavior: ActionTuple}}, not {type(actions).__name__}."
            )
        for name in actions.keys() - self._deciding.keys():
            if name not in self.specs:
                raise ActionError(f"There is no behavior {name!r}; there are {list(self.specs)}.")
            checked_actions(name, actions[name], self.specs[name].action_spec, 0)
        header = []
        raw: list[bytes] = []
        for name, rows in self._deciding.items():
            spec = self.specs[name].action_spec
            given = actions[name] if name in actions else spec.empty_action(rows)
            continuous, discrete = checked_actions(name, given, spec, rows)
            header.append((name, rows, spec.continuous_size, spec.discrete_size))
            raw += (continuous.tobytes(), discrete.tobytes())
        return header, raw


class _ArrayReader:
    """Reads consecutive arrays from a buffer, without copying them."""

    __slots__ = ("_offset", "_raw")

    def __init__(self, raw: memoryview) -> None:
        self._raw = raw
        self._offset = 0

    def take(self, dtype: str, *shape: int) -> Array:
        values: Array = np.ndarray(shape, dtype, self._raw, self._offset)
        self._offset += values.nbytes + -values.nbytes % _ALIGNMENT
        return values


def _read_behavior(
    reader: _ArrayReader, spec: BehaviorSpec, deciding: int, rows: int, dtypes: str
) -> tuple[DecisionSteps, TerminalSteps]:
    ids, groups = reader.take("i", rows), reader.take("i", rows)
    rewards, group_rewards = reader.take("f", rows), reader.take("f", rows)
    observations = [
        reader.take(dtype, rows, *sensor.shape)
        for dtype, sensor in zip(dtypes, spec.observation_specs, strict=True)
    ]
    interrupted = reader.take("?", rows - deciding) if deciding < rows else _NO_FLAGS
    masks = None  # Also with no deciding agents, as in ML-Agents.
    if deciding and (branches := spec.action_spec.discrete_branches):
        action_mask = reader.take("?", deciding, sum(branches))
        bounds = itertools.pairwise(itertools.accumulate(branches, initial=0))
        masks = [action_mask[:, start:end] for start, end in bounds]
    if deciding == rows:  # As in most steps.
        nothing = [values[:0] for values in observations]
        return (
            DecisionSteps(observations, rewards, ids, masks, groups, group_rewards),
            TerminalSteps(nothing, _NO_FLOATS, interrupted, _NO_IDS, _NO_IDS, _NO_FLOATS),
        )
    first, rest = slice(deciding), slice(deciding, None)
    return (
        DecisionSteps(
            [values[first] for values in observations],
            rewards[first],
            ids[first],
            masks,
            groups[first],
            group_rewards[first],
        ),
        TerminalSteps(
            [values[rest] for values in observations],
            rewards[rest],
            interrupted,
            ids[rest],
            groups[rest],
            group_rewards[rest],
        ),
    )


def checked_actions(
    name: str, actions: ActionTuple, spec: ActionSpec, rows: int
) -> tuple[Array, Array]:
    """Returns the continuous and discrete rows, or raises `ActionError` if they do not fit.

    Unity checks nothing: a wrong size throws inside it, and a NaN poisons its physics.
    """
    if not isinstance(actions, ActionTuple):
        raise ActionError(f"Behavior {name} needs an ActionTuple, not {type(actions).__name__}.")
    parts = []
    for kind, values, width in (
        ("continuous", actions.continuous, spec.continuous_size),
        ("discrete", actions.discrete, spec.discrete_size),
    ):
        values = np.zeros((rows, 0), np.float32) if values is None else values
        if values.shape != (rows, width) and (values.size or rows * width):
            raise ActionError(
                f"Behavior {name} ({describe_actions(spec)}) has {rows} deciding agents, so its "
                f"{kind} actions must have shape {(rows, width)}, not {values.shape}."
            )
        parts.append(values)
    continuous, discrete = parts
    if not is_finite(continuous):
        row, index = np.argwhere(~np.isfinite(continuous))[0]
        raise ActionError(
            f"Continuous action {index} in row {row} of behavior {name} is "
            f"{continuous[row, index]}. The policy is at fault; nothing was sent."
        )
    if discrete.size:
        # Unity wants a 0 even for a branch of size 0.
        outside = (discrete < 0) | (discrete >= np.maximum(spec.discrete_branches, 1))
        if outside.any():
            row, branch = np.argwhere(outside)[0]
            raise ActionError(
                f"Branch {branch} of behavior {name} has {spec.discrete_branches[branch]} "
                f"actions, but row {row} chooses action {discrete[row, branch]}."
            )
    return continuous, discrete
