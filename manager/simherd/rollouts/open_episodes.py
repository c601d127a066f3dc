"""Follows the episodes of agents that come and go, for training and for `eval`. Loads no torch."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from simherd.rollouts.row_pool import NO_ROW, RowPool
from simherd.specs import Array

WORKER_SHIFT = 32
"""An agent's key holds its worker's id above this many bits."""
OWN, GROUP, STEPS, LESSON = range(4)
"""The places in a row of `totals` or `outcome`. `LESSON` is the caller's to set."""
_ONE_STEP = np.array([[0, 0, 1, 0]], np.float32)


def agent_keys(worker_id: int, agent_ids: Array) -> Array:
    """Returns a number for each agent that is unique over all workers. The array is read-only."""
    return _keys_of(worker_id, agent_ids.tobytes())


@functools.lru_cache(256)  # Most steps have the same agents as the one before.
def _keys_of(worker_id: int, agent_ids: bytes) -> Array:
    keys = np.add(np.frombuffer(agent_ids, np.uint32), worker_id << WORKER_SHIFT, dtype=np.int64)
    keys.flags.writeable = False
    return keys


@dataclass(slots=True)
class AgentSteps:
    """Decisions or terminal steps of one behavior, from any number of workers and teams."""

    keys: Array
    observations: list[Array]
    reward: Array
    group_reward: Array

    def only(self, rows: Array) -> AgentSteps:
        observations = [values[rows] for values in self.observations]
        return AgentSteps(self.keys[rows], observations, self.reward[rows], self.group_reward[rows])


class OpenEpisodes:
    """Knows each agent's latest decision, and what its episode has earned so far.

    Every decision takes a row from `pool`, and the agent's next step completes that row with its
    reward. The caller may add columns, and releases the rows that it no longer needs. These
    columns are kept here:

    - `totals`: the episode's own reward, group reward and steps before the decision.
    - `outcome`: the same for the one step that followed the decision.
    - `silent_sweeps`: how many calls of `sweep` the agent has let pass since the decision.
    """

    def __init__(self) -> None:
        self.pool = RowPool(
            {
                "totals": np.zeros((1, 4), np.float64),
                "outcome": _ONE_STEP,
                "silent_sweeps": np.zeros(1, np.intp),
            }
        )
        self.last_row: dict[int, int] = {}
        """The row of each agent's latest decision, by the agent's key."""

    def decide(self, deciding: AgentSteps) -> tuple[Array, Array, list[int]]:
        """Gives each deciding agent a new row, and completes its previous one.

        Returns the previous rows, the new rows, and the indices of the agents that begin an
        episode, whose previous row is `NO_ROW`.
        """
        keys = deciding.keys.tolist()
        rows = self.pool.claim(len(keys))
        last = np.fromiter(map(self.last_row.get, keys, itertools.repeat(NO_ROW)), np.intp)
        self.last_row.update(zip(keys, rows.tolist(), strict=True))
        totals = self._complete(last, deciding)
        if beginning := (last == NO_ROW).nonzero()[0].tolist():
            totals[beginning] = 0  # A reward before the first action belongs to no episode.
        columns = self.pool.columns
        columns["totals"][rows] = totals
        columns["silent_sweeps"][rows] = 0
        return last, rows, beginning

    def end(self, ended: AgentSteps) -> tuple[Array, Array, Array]:
        """Ends the episodes of agents with a terminal step, and ignores those that had none open.

        Returns which agents had one, and for those their last rows and their episodes' totals.
        """
        last = self.drop(ended.keys)
        totals = self._complete(last, ended)
        had_episode = last != NO_ROW
        return had_episode, last[had_episode], totals[had_episode]

    def drop(self, keys: Array) -> Array:
        """Forgets these agents, and returns their last rows: `NO_ROW` for an unknown one."""
        return np.fromiter(map(self.last_row.pop, keys.tolist(), itertools.repeat(NO_ROW)), np.intp)

    def latest(self, column: str, keys: Array) -> Array:
        """A column's values at these agents' latest decisions: zeros before an episode's first."""
        last = np.fromiter(map(self.last_row.get, keys.tolist(), itertools.repeat(NO_ROW)), np.intp)
        values: Array = self.pool.columns[column][last]
        return values

    def add_to_totals(self, keys: Array, rewards: Array) -> None:
        """Adds own and group `rewards`, of shape [agents, 2], without counting a step."""
        for key, reward in zip(keys.tolist(), rewards, strict=True):
            if key in self.last_row:
                self.pool.columns["totals"][self.last_row[key], :STEPS] += reward

    def agents_of(self, worker_id: int) -> tuple[Array, Array]:
        """Returns the keys and the last rows of a worker's agents that are in an episode."""
        keys = np.fromiter(self.last_row, np.int64)
        is_own = keys >> WORKER_SHIFT == worker_id
        return keys[is_own], np.fromiter(self.last_row.values(), np.intp)[is_own]

    def sweep(self, worker_id: int) -> tuple[Array, Array, Array]:
        """Measures silence, to find vanished agents. Call it at a fixed period of a worker's steps.

        Returns the same as `agents_of`, and the number of whole periods since each one's decision.
        """
        keys, rows = self.agents_of(worker_id)
        silence = self.pool.columns["silent_sweeps"][rows]
        self.pool.columns["silent_sweeps"][rows] = silence + 1
        return keys, rows, silence

    def _complete(self, last: Array, steps: AgentSteps) -> Array:
        """Gives the previous rows their rewards, and returns the episodes' totals so far."""
        outcome = _ONE_STEP.repeat(len(last), 0)
        outcome[:, OWN], outcome[:, GROUP] = steps.reward, steps.group_reward
        self.pool.columns["outcome"][last] = outcome
        totals: Array = self.pool.columns["totals"][last] + outcome
        return totals
