"""The agents of a `mlagents_envs.base_env.BaseEnv`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple, BaseEnv, BehaviorSpec, DecisionSteps, TerminalSteps

from simherd.diagnosis.evidence import Finding
from simherd.specs import Array, Entries, describe_sensor


class BaseEnvAgents:
    def __init__(self, env: BaseEnv) -> None:
        self._env = env

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return dict(self._env.behavior_specs)

    def reset(self) -> dict[str, Entries]:
        self._env.reset()
        return self._read()

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, Entries]:
        for name, (continuous, discrete) in actions.items():
            self._env.set_actions(name, ActionTuple(continuous, discrete))
        self._env.step()
        return self._read()

    def _read(self) -> dict[str, Entries]:
        steps = {name: (spec, *self._env.get_steps(name)) for name, spec in self.specs.items()}
        return {
            name: _entries(name, spec, decisions, terminals)
            for name, (spec, decisions, terminals) in steps.items()
            if len(decisions) or len(terminals)
        }


def _entries(
    name: str, spec: BehaviorSpec, decisions: DecisionSteps, terminals: TerminalSteps
) -> Entries:
    halves = [half for half in (decisions, terminals) if len(half)]

    def joined(what: str, parts: list[Any], dtype: type, shape: tuple[int, ...] = ()) -> Array:
        for half, part in zip(halves, parts, strict=True):
            if np.shape(part) != (len(half), *shape):
                raise Finding(
                    "obs-size",
                    f"In behavior {name}, {what} has shape {np.shape(part)} where "
                    f"{(len(half), *shape)} is declared.",
                    "Make get_steps() agree with behavior_specs.",
                )
        values: Array = np.concatenate(parts).astype(dtype, copy=False)
        if not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0].tolist()
            raise Finding(
                "nan-data", f"In behavior {name}, {what} is {values[tuple(index)]} at {index}."
            )
        return values

    def column(field: str, dtype: type) -> Array:
        return joined(field, [getattr(half, field) for half in halves], dtype)

    mask_shape = (len(decisions), sum(spec.action_spec.discrete_branches))
    forbidden = np.zeros(mask_shape, np.bool_)
    if decisions.action_mask and len(decisions):
        forbidden[:] = np.concatenate(decisions.action_mask, axis=1)
    return Entries(
        deciding=len(decisions),
        agent_id=column("agent_id", np.int32),
        reward=column("reward", np.float32),
        group_id=column("group_id", np.int32),
        group_reward=column("group_reward", np.float32),
        observations=[
            joined(
                describe_sensor(index, sensor.name),
                [half.obs[index] for half in halves],
                np.float32,
                tuple(sensor.shape),
            )
            for index, sensor in enumerate(spec.observation_specs)
        ],
        interrupted=np.asarray(terminals.interrupted, np.bool_).reshape(len(terminals)),
        forbidden=forbidden,
        superseded=[],
    )
