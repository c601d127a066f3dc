"""Compares a replay's answers with the recorded ones, and fits the recorded actions to them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from mlagents_envs.base_env import ActionTuple

from simherd.errors import SettingsError
from simherd.herd.events import Event
from simherd.recording.answers import (
    LARGEST_SUMMED,
    AgentTable,
    Answer,
    checksum_of,
    projected,
    without_sentinels,
)
from simherd.specs import Array, describe_actions

_NOISE, _DIGEST_ROUNDING = 1e-3, 1e-5
"""As shares of the length of an agent's values in one sensor."""
_SHORTEST_LENGTH = 0.1


@dataclass(frozen=True)
class Difference:
    """The largest way in which one step's answer differs from the recorded one."""

    step: int
    behavior: str
    what: str
    agent: int | None = None
    sensor: str | None = None
    size: float = math.inf
    """As a share of the recorded values."""

    @property
    def is_noise(self) -> bool:
        return self.size <= _NOISE


def compare(step: int, recorded: Answer, replayed: Answer) -> Difference | None:
    found = []
    for behavior in dict.fromkeys([*recorded, *replayed]):
        before, now = recorded.get(behavior), replayed.get(behavior)
        if not before or not now or len(before.agent_id) != len(now.agent_id):
            counts = [len(each.agent_id) if each else 0 for each in (now, before)]
            what = f"{behavior} had {counts[0]} agents in place of {counts[1]}"
            found.append(Difference(step, behavior, what))
        else:
            found += _differences(step, behavior, before, now)
    return max(found, key=lambda each: each.size, default=None)


def _differences(step: int, behavior: str, before: AgentTable, now: AgentTable) -> list[Difference]:
    order = _matching_rows(_keys(before), _keys(now))
    if (changed := np.flatnonzero(before.ended != now.ended[order])).size:
        agent: int | None = int(before.agent_id[changed[0]])
        how = "went on" if before.ended[changed[0]] else "ended"
        return [
            Difference(step, behavior, f"the episode of agent {agent} of {behavior} {how}", agent)
        ]
    if len(before.columns) != len(now.columns):
        return [Difference(step, behavior, f"{behavior} had another number of sensors")]
    found = []
    for place, (label, values) in enumerate(zip(before.columns, now.columns.values(), strict=True)):
        if difference := _column_difference(before, place, label, values[order]):
            agent, size, how = difference
            whose = behavior if agent is None else f"agent {agent} of {behavior}"
            found.append(
                Difference(step, behavior, f"{label} of {whose} {how}", agent, label, size)
            )
    return found


def _column_difference(
    before: AgentTable, place: int, label: str, values: Array
) -> tuple[int | None, float, str] | None:
    """Returns the agent that differs most, the size of that, and how it differs."""
    was, is_digest = before.columns[label], bool(before.checksums)
    if is_digest and 0 != before.checksums[place] == checksum_of(values):
        return None
    compared = projected(values) if is_digest else values
    if was.shape != compared.shape:
        return None, math.inf, "had another shape"
    if not is_digest and np.array_equal(was, compared, equal_nan=True):
        return None
    gaps = np.abs(_rows(compared) - _rows(was))
    lengths = np.linalg.norm(without_sentinels(_rows(values)), axis=1)
    sizes = np.linalg.norm(gaps, axis=1) / np.maximum(lengths, _SHORTEST_LENGTH)
    row = int(sizes.argmax())
    if is_digest and not before.checksums[place] and sizes[row] <= _DIGEST_ROUNDING:
        return None  # Another CPU may round the sum itself differently.
    index = int(gaps[row].argmax())
    how = f"had {_rows(values)[row, index]:.9g} in place of {_rows(was)[row, index]:.9g}"
    if values.ndim > 1:
        how = f"differed by about {gaps[row, 0]:.3g}" if is_digest else f"{how} at index {index}"
    return int(before.agent_id[row]), float(sizes[row]), how


def _rows(values: Array) -> Array:
    rows = values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float64)
    finite: Array = np.nan_to_num(rows, nan=-2 * LARGEST_SUMMED).clip(
        -1e9 * LARGEST_SUMMED, 1e9 * LARGEST_SUMMED
    )
    return finite


def largest_values(answer: Answer) -> dict[tuple[str, str], float]:
    """By behavior and sensor."""
    return {
        (behavior, label): float(np.abs(without_sentinels(_rows(values))).max(initial=0))
        for behavior, table in answer.items()
        for label, values in table.columns.items()
    }


def _keys(table: AgentTable) -> list[int]:
    keys: list[int] = (2 * table.agent_id.astype(np.int64) + table.ended).tolist()
    return keys


def _matching_rows(wanted: list[int], present: list[int]) -> Array:
    """For each wanted key, its row among those present.

    Agents are matched by their id where that can be done, and else by their place. The Editor
    numbers agents on from one Play to the next if it does not reload its scripts.
    """
    if wanted == present or not set(wanted) <= set(present):
        return np.arange(len(wanted)) % len(present)
    row_of = {key: row for row, key in enumerate(present)}
    return np.array([row_of[key] for key in wanted])


def fitted_actions(
    event: Event,
    recorded: Mapping[str, tuple[Array, Array]],
    asked: Answer,
    obeys_masks: bool,
) -> dict[str, ActionTuple]:
    """Gives each deciding agent its recorded action. `asked` is the step that those answered."""
    actions = {}
    for name, (decisions, _) in event.steps.items():
        spec = event.specs[name].action_spec
        if not len(decisions):
            continue
        continuous, discrete = spec.empty_action(len(decisions)).continuous, None
        if name in recorded and name in asked and len(recorded[name][0]):
            continuous, discrete = recorded[name]
            if (continuous.shape[1], discrete.shape[1]) != (
                spec.continuous_size,
                spec.discrete_size,
            ):
                raise SettingsError(
                    f"Behavior {name} now has {describe_actions(spec)}, which the recorded actions "
                    "do not fit. Replay with a build that has the same actions."
                )
            ids = asked[name].agent_id[~asked[name].ended].tolist()
            rows = _matching_rows(decisions.agent_id.tolist(), ids) % len(continuous)
            continuous, discrete = continuous[rows], discrete[rows]
        if discrete is None:
            discrete = np.zeros((len(decisions), spec.discrete_size), np.int32)
        for branch, mask in enumerate(decisions.action_mask or () if obeys_masks else ()):
            if mask.size:
                chosen = discrete[:, branch] % mask.shape[1]
                is_masked = mask[np.arange(len(mask)), chosen]
                discrete[:, branch] = np.where(is_masked, mask.argmin(1), chosen)
        actions[name] = ActionTuple(continuous, discrete)
    return actions
