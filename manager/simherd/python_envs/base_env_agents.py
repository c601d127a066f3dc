"""The agents of a `mlagents_envs.base_env.BaseEnv`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import (
    ActionSpec,
    ActionTuple,
    BaseEnv,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    TerminalSteps,
)

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs.values import Warn, as_numbers, describe, fits_shape, not_finite
from simherd.specs import AgentEntries, Array, describe_sensor, split_behavior_key

_TEAM_STRIDE = 0x9E3779B1
"""Multiples of 2**32 over the golden ratio lie far apart, modulo 2**32, however many there are."""
_FIX = "Make get_steps() agree with behavior_specs."


class BaseEnvAgents:
    """Steps a `BaseEnv`, and checks its steps against its specs."""

    def __init__(self, env: BaseEnv, separates_teams: bool, warn: Warn) -> None:
        """With `separates_teams`, ids are shifted so that a behavior's teams share none."""
        self._env = env
        self._separates_teams = separates_teams
        self._warn = warn
        self._id_shifts: dict[str, np.uint32] = {}

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return {name: _plain(spec) for name, spec in self._env.behavior_specs.items()}

    def reset(self) -> dict[str, AgentEntries]:
        self._env.reset()
        return self._read()

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, AgentEntries]:
        for name, (continuous, discrete) in actions.items():
            self._env.set_actions(name, ActionTuple(continuous, discrete))
        self._env.step()
        return self._read()

    def _read(self) -> dict[str, AgentEntries]:
        entries = {}
        for name, spec in dict(self._env.behavior_specs).items():
            steps = self._env.get_steps(name)
            if not (isinstance(steps, tuple | list) and len(steps) == 2):
                raise KnownFailure(
                    "bad-behavior",
                    f"get_steps({name!r}) returned {describe(steps)}.",
                    "Return (DecisionSteps, TerminalSteps), with .empty(spec) for one that has "
                    "no agents.",
                )
            if len(steps[0]) or len(steps[1]):
                entries[name] = rows = _entries(name, spec, steps[0], steps[1], self._warn)
                if self._separates_teams and (shift := self._id_shift(name)):
                    rows.agent_id = (rows.agent_id.view(np.uint32) + shift).view(np.int32)
        return entries

    def _id_shift(self, key: str) -> np.uint32:
        if key not in self._id_shifts:
            behavior = split_behavior_key(key)[0]
            earlier = sum(split_behavior_key(other)[0] == behavior for other in self._id_shifts)
            self._id_shifts[key] = np.uint32(earlier * _TEAM_STRIDE % (1 << 32))
        return self._id_shifts[key]


def _plain(spec: BehaviorSpec) -> BehaviorSpec:
    """Returns the spec with tuples of ints, where a user may have written lists or arrays."""
    sensors = [
        ObservationSpec(
            tuple(map(int, sensor.shape)),
            tuple(sensor.dimension_property),
            sensor.observation_type,
            sensor.name,
        )
        for sensor in spec.observation_specs
    ]
    continuous, branches = spec.action_spec
    return BehaviorSpec(sensors, ActionSpec(int(continuous), tuple(map(int, branches))))


def _entries(
    name: str, spec: BehaviorSpec, decisions: DecisionSteps, terminals: TerminalSteps, warn: Warn
) -> AgentEntries:
    halves = [half for half in (decisions, terminals) if len(half)]

    def joined(what: str, parts: list[Any], shape: tuple[int, ...] = ()) -> Array:
        rows = zip(halves, parts, strict=True)
        return np.concatenate([_array(name, what, part, (len(h), *shape)) for h, part in rows])

    def floats(what: str, parts: list[Any], shape: tuple[int, ...] = ()) -> Array:
        given = joined(what, parts, shape)
        values = given.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise not_finite(given, values, f"{what} in behavior {name}")
        return values

    def ids(field: str) -> Array:
        given = joined(field, [getattr(half, field) for half in halves])
        values = given.astype(np.int32, copy=False)
        if values is not given and (values != given).any():
            warn(
                f"In behavior {name}, {field} has values that do not fit int32. They are cut to "
                "fit, which may make two of them equal. Number agents and groups with small "
                "integers."
            )
        return values

    for half in halves:
        if len(half.obs) != len(spec.observation_specs):
            raise KnownFailure(
                "obs-size",
                f"In behavior {name}, obs has {len(half.obs)} arrays, but "
                f"{len(spec.observation_specs)} sensors are declared.",
                "Give obs as a list with one array for each sensor, each with a row for an agent.",
            )
    agent_id = ids("agent_id")
    if len(set(deciding := agent_id[: len(decisions)].tolist())) < len(deciding):
        twice = next(each for each in deciding if deciding.count(each) > 1)
        raise KnownFailure(
            "bad-behavior",
            f"In behavior {name}, several deciding agents have the agent_id {twice}.",
            "Give each agent of one behavior and team an id of its own.",
        )
    interrupted = terminals.interrupted if len(terminals) else ()
    return AgentEntries(
        deciding=len(decisions),
        agent_id=agent_id,
        reward=floats("reward", [half.reward for half in halves]),
        group_id=ids("group_id"),
        group_reward=floats("group_reward", [half.group_reward for half in halves]),
        observations=[
            floats(
                describe_sensor(index, sensor.name),
                [half.obs[index] for half in halves],
                tuple(sensor.shape),
            )
            for index, sensor in enumerate(spec.observation_specs)
        ],
        interrupted=_array(name, "interrupted", interrupted, (len(terminals),)).astype(np.bool_),
        action_mask=_action_mask(name, spec.action_spec, decisions),
        superseded=[],
    )


def _array(name: str, what: str, given: Any, shape: tuple[int, ...]) -> Array:
    if type(given) is np.ndarray and given.shape == shape and given.dtype.kind in "biuf":
        return given
    values = as_numbers(given)
    if values is None:
        raise KnownFailure(
            "obs-size", f"In behavior {name}, {what} holds something other than numbers.", _FIX
        )
    if not fits_shape(values, shape):
        raise KnownFailure(
            "obs-size",
            f"In behavior {name}, {what} has shape {values.shape} where {shape} is declared.",
            _FIX,
        )
    return values.reshape(shape)


def _action_mask(name: str, actions: ActionSpec, decisions: DecisionSteps) -> Array:
    masks, branches, agents = decisions.action_mask, actions.discrete_branches, len(decisions)
    action_mask = np.zeros((agents, sum(branches)), np.bool_)
    if masks is None or not len(masks) or not action_mask.size:
        return action_mask
    shapes = [np.shape(mask) for mask in masks]
    # One row may stand for all agents, and one array for all branches.
    has_rows = all(len(shape) == 2 and shape[0] in (1, agents) for shape in shapes)
    if not has_rows or [shape[1] for shape in shapes] not in ([*branches], [sum(branches)]):
        raise KnownFailure(
            "bad-behavior",
            f"In behavior {name}, action_mask holds arrays of the shapes {shapes}, where "
            f"{[(agents, int(size)) for size in branches]} are needed.",
            "Give a list with one array for each branch, in which True forbids an action.",
        )
    start = 0
    for mask, (_, width) in zip(masks, shapes, strict=True):
        action_mask[:, start : (start := start + width)] = mask
    return action_mask
