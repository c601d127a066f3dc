"""One behavior's entries, read from protobuf into arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlagents_envs.base_env import ActionSpec, BehaviorSpec
from numpy.typing import NDArray

from simherd.diagnosis.evidence import KnownFailure
from simherd.specs import AgentEntries, Array, ImageFormat
from simherd.unity.images import ImageLayout
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.sensors import SensorReader, refuse_non_finite

_MOST_ACTIONS = 1 << 20
"""Unity takes replies of 4 MiB at most, so a larger spec is damage."""


def read_action_spec(brain: pb.BrainParameters) -> ActionSpec:
    continuous = brain.action_spec.num_continuous_actions
    branches = tuple(brain.action_spec.discrete_branch_sizes)
    if not continuous and not brain.action_spec.num_discrete_actions and not branches:
        sizes = tuple(brain.vector_action_size_deprecated)  # Communicators before 1.3.
        if brain.vector_action_space_type_deprecated == pb.CONTINUOUS:
            continuous = sizes[0] if sizes else 0
        else:
            branches = sizes
    if min([continuous, *branches]) < 0 or continuous + sum(branches) > _MOST_ACTIONS:
        raise KnownFailure(
            "bad-behavior",
            f"Behavior {brain.brain_name} declares {continuous} continuous actions and discrete "
            f"branches {list(branches)}.",
        )
    return ActionSpec(continuous, branches)


class BehaviorReader:
    """Reads one behavior's agents from protobuf into arrays.

    Unity never declares sensors, so the behavior's first agent defines them.
    """

    def __init__(
        self,
        name: str,
        actions: ActionSpec,
        first: pb.AgentInfo,
        layout: ImageLayout,
        image_format: ImageFormat = "float32",
    ) -> None:
        self._name = name
        self._sensors = [
            SensorReader(name, index, observation, layout, image_format)
            for index, observation in enumerate(first.observations)
        ]
        self._reward_label = f"the reward in behavior {name}"
        self._group_reward_label = f"the group reward in behavior {name}"
        self._mask_size = sum(actions.discrete_branches)
        self.values_per_agent = self._mask_size + sum(sensor.values for sensor in self._sensors)
        self.spec = BehaviorSpec([sensor.spec for sensor in self._sensors], actions)

    def read_step(self, infos: Sequence[pb.AgentInfo]) -> AgentEntries:
        """Returns one message's entries. Raises a `KnownFailure` for NaN or infinity."""
        arrived = list(infos)
        rows = [info for info in arrived if not info.done]
        deciding = len(rows)
        terminal = [info for info in arrived if info.done] if deciding < len(arrived) else []
        rows += terminal
        ids = [info.id for info in rows]
        rewards, group_rewards = [info.reward for info in rows], [row.group_reward for row in rows]
        entries = AgentEntries(
            deciding=deciding,
            agent_id=np.array(ids, np.int32),
            reward=np.array(rewards, np.float32),
            group_id=np.array([info.group_id for info in rows], np.int32),
            group_reward=np.array(group_rewards, np.float32),
            observations=self.read_observations(rows, ids),
            interrupted=np.array([info.max_step_reached for info in terminal], np.bool_),
            action_mask=self.read_masks(rows[:deciding]),
            superseded=_superseded_decisions(arrived) if len(set(ids)) < len(ids) else [],
        )
        if not math.isfinite(sum(rewards) + sum(group_rewards)):  # Quicker than asking NumPy.
            refuse_non_finite(entries.reward, ids, self._reward_label)
            refuse_non_finite(entries.group_reward, ids, self._group_reward_label)
        return entries

    def read_observations(self, rows: Sequence[pb.AgentInfo], ids: Sequence[int]) -> list[Array]:
        per_agent = [info.observations for info in rows]
        if set(map(len, per_agent)) != {len(self._sensors)}:
            odd = next(info for info in rows if len(info.observations) != len(self._sensors))
            raise KnownFailure(
                "obs-size",
                f"Agent {odd.id} of behavior {self._name} has {len(odd.observations)} sensors, "
                f"where its first agent had {len(self._sensors)}.",
            )
        return [
            sensor.read([observations[index] for observations in per_agent], ids)
            for index, sensor in enumerate(self._sensors)
        ]

    def read_masks(self, rows: Sequence[pb.AgentInfo]) -> NDArray[np.bool_]:
        """Returns the masks, in which True forbids. An agent that never set a mask sends none."""
        size = self._mask_size
        masks = [info.action_mask for info in rows] if size else []
        if size not in map(len, masks):
            return np.zeros((len(rows), size), np.bool_)
        allow_all = bytes(size)
        data = b"".join([mask if len(mask) == size else allow_all for mask in masks])
        return np.frombuffer(data, np.uint8).reshape(len(rows), size).astype(np.bool_)


def _superseded_decisions(arrived: Sequence[pb.AgentInfo]) -> list[int]:
    """Returns the decision rows whose agent appears again later in the same message.

    An episode that ends while observations are collected sends a decision, then a terminal step.
    """
    row_of_agent: dict[int, int] = {}
    superseded = []
    row = 0
    for info in arrived:
        if info.id in row_of_agent:
            superseded.append(row_of_agent.pop(info.id))
        if not info.done:
            row_of_agent[info.id] = row
            row += 1
    return superseded
