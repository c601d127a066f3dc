"""What passes from an agent's trajectory to its next, within a rollout or across two."""

from __future__ import annotations

from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from simherd.networks.memory import Memory
from simherd.rollouts.rollout import Rollout
from simherd.specs import Array

_T = TypeVar("_T")


class Carryover(Generic[_T]):
    """Keeps one value for each agent whose trajectory is to be continued."""

    def __init__(self) -> None:
        self._kept: dict[int, _T] = {}

    def take(self, agent: int, begins: bool) -> _T | None:
        """A simulator's successor reuses its agents' ids, so `begins` drops what they left."""
        kept = self._kept.pop(agent, None)
        return None if begins else kept

    def keep(self, agent: int, value: _T) -> None:
        self._kept[agent] = value

    def drop_abandoned(self, rollout: Rollout) -> None:
        """Call after the rollout's trajectories."""
        for agent in rollout.abandoned:
            self._kept.pop(agent, None)


def trajectory_links(rollout: Rollout) -> list[tuple[int, bool, bool]]:
    """Returns each trajectory's agent, and its `begins` and `continues`."""
    columns = (rollout.agent, rollout.begins, rollout.continues)
    return list(zip(*(column.tolist() for column in columns), strict=True))


class EpisodeSums:
    """Sums a value over each episode, however many trajectories and rollouts that spans."""

    def __init__(self) -> None:
        self._so_far: Carryover[float] = Carryover()

    def add(self, rollout: Rollout, per_row: Array) -> Array:
        """Returns one sum for each of the rollout's `episodes`."""
        sums = np.add.reduceat(per_row, rollout.lengths.cumsum() - rollout.lengths).tolist()
        for index, (agent, begins, continues) in enumerate(trajectory_links(rollout)):
            sums[index] += self._so_far.take(agent, begins) or 0.0
            if continues:
                self._so_far.keep(agent, sums[index])
        self._so_far.drop_abandoned(rollout)
        result: Array = np.array(sums)[rollout.last_trajectories]
        return result


class CriticMemory:
    """Works out a critic's memory for each agent after the fact, since a critic does not act."""

    def __init__(self, layer: Memory) -> None:
        self._layer = layer
        self._kept: Carryover[Tensor] = Carryover()

    def replay(self, inputs: Tensor, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Returns the state before each row and after each trajectory, from the LSTM's inputs."""
        lengths, ends = rollout.lengths, rollout.lengths.cumsum()
        # An episode's trajectories share one running state, and each waits for those before it.
        episode, start = np.zeros((2, len(lengths)), np.intp)
        states = inputs.new_zeros(len(lengths), 2 * self._layer.units)
        unfinished: dict[int, int] = {}
        for index, (agent, begins, continues) in enumerate(trajectory_links(rollout)):
            earlier, episode[index] = unfinished.pop(agent, None), index
            if earlier is not None and not begins:
                episode[index], start[index] = episode[earlier], start[earlier] + lengths[earlier]
            elif (kept := self._kept.take(agent, begins)) is not None:
                states[index] = kept
            if continues:
                unfinished[agent] = index

        turn = np.arange(len(inputs)) + np.repeat(start - ends + lengths, lengths)
        order = np.argsort(turn, kind="stable")
        sizes = np.bincount(turn).tolist()
        columns = (order, np.repeat(episode, lengths)[order])
        before, after = inputs.new_empty(2, len(inputs), states.shape[1])
        for rows, owners in zip(*(torch.from_numpy(c).split(sizes) for c in columns), strict=True):
            before[rows] = states[owners]
            after[rows] = states[owners] = self._layer(inputs[rows], before[rows])[1]
        final = after[torch.from_numpy(ends - 1)]
        for agent, index in unfinished.items():
            self._kept.keep(agent, final[index].clone())
        self._kept.drop_abandoned(rollout)
        return before, final
