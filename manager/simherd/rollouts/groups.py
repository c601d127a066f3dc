"""Tracks each agent's groupmates, while members come, go and decide at different times.

It adds columns to the assembler's pool, and refers to a mate's decision by its row there.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simherd.rollouts.rollout import Groupmates
from simherd.rollouts.row_pool import NO_ROW, RowPool
from simherd.specs import Array

_MATE_COLUMNS = ("mates", "next_mates")
_NO_ROWS = np.zeros(0, np.intp)


def group_keys(workers: Array, team: Array, group: Array) -> Array:
    """Returns a unique number for each group, since group ids start anew in each simulator."""
    keys: Array = (workers << 48) | ((team.astype(np.int64) & 0xFFFF) << 32) | group.view(np.uint32)
    return keys


class GroupTracker:
    """Records, for each decision, what the agent's groupmates saw, did and earned.

    For each step, call `note_endings` and `note_decisions`, and then `settle`.
    """

    def __init__(self, pool: RowPool, sensors: Sequence[str]) -> None:
        self._pool = pool
        self._sensors = sensors
        for name, dtype in (
            ("group_key", np.int64),
            ("successor", np.intp),
            ("earned", np.float32),
            ("mates_reward", np.float32),
            ("is_ending", np.bool_),
            ("mates_go_on", np.bool_),
        ):
            pool.add_column(name, np.zeros(1, dtype))
        for name in _MATE_COLUMNS:
            pool.add_column(name, np.zeros((1, 0), np.intp))
        self._open = _NO_ROWS
        """The latest decision of every member."""
        self._joining = _NO_ROWS
        self._held = _NO_ROWS
        """Rows that belong to no trajectory any more, but that a mate's row may still refer to."""

    def note_endings(self, last: Array, reward: Array, observations: Sequence[Array]) -> None:
        rows, columns = self._pool.claim(len(last)), self._pool.columns
        for sensor, values in zip(self._sensors, observations, strict=True):
            columns[sensor][rows] = values
        columns["is_ending"][rows] = True
        columns["successor"][last], columns["earned"][last] = rows, reward
        self._held = np.concatenate([self._held, rows])

    def note_decisions(self, last: Array, reward: Array, rows: Array, keys: Array) -> None:
        columns = self._pool.columns
        for name in ("successor", "mates_reward", "is_ending", "mates_go_on", *_MATE_COLUMNS):
            columns[name][rows] = 0
        columns["group_key"][rows] = keys
        columns["successor"][last], columns["earned"][last] = rows, reward
        columns["successor"][NO_ROW] = NO_ROW
        self._joining = rows[columns["group"][rows] != 0]

    def settle(self) -> None:
        """Shares out the step's rewards, and writes down the mates of the rows that it touched."""
        columns, members = self._pool.columns, self._open
        arrived = columns["successor"][members] != NO_ROW
        earned = np.where(arrived, columns["earned"][members], 0)
        _, group = np.unique(columns["group_key"][members], return_inverse=True)
        columns["mates_reward"][members] += np.bincount(group, earned)[group] - earned

        completed = members[arrived]
        mates = self._others(completed, members)
        successors = columns["successor"][mates]
        latest = np.where(successors == NO_ROW, mates, successors)
        self._write("next_mates", completed, latest)
        columns["mates_go_on"][completed] = (
            (latest != NO_ROW) & ~columns["is_ending"][latest]
        ).any(1)

        joining, self._joining = self._joining, _NO_ROWS
        self._open = np.concatenate([members[~arrived], joining])
        self._write("mates", joining, self._others(joining, self._open))

    def mates_of(self, rows: Array, last_rows: Array) -> Groupmates:
        """Returns the mates of a rollout's `rows`, and of its trajectories' `last_rows`."""
        columns = self._pool.columns
        of_rows, of_finals = columns["mates"][rows], columns["next_mates"][last_rows]
        table = np.setdiff1d(np.concatenate([of_rows.ravel(), of_finals.ravel()]), [NO_ROW])
        index = np.full(self._pool.capacity, -1)
        index[table] = np.arange(len(table))
        return Groupmates(
            [columns[sensor][table] for sensor in self._sensors],
            columns["continuous"][table],
            columns["discrete"][table],
            index[of_rows[:, of_rows.any(0)]],
            index[of_finals[:, of_finals.any(0)]],
            columns["mates_reward"][rows],
            columns["mates_go_on"][last_rows],
        )

    def retire(self, rows: Array, in_use: Array) -> Array:
        """Returns those of `rows`, and of earlier ones, that no row `in_use` refers to."""
        self._open = np.setdiff1d(self._open, rows)
        is_needed = np.zeros(self._pool.capacity, np.bool_)
        for name in _MATE_COLUMNS:
            is_needed[self._pool.columns[name][in_use]] = True
        candidates = np.concatenate([self._held, rows])
        self._held = candidates[is_needed[candidates]]
        free: Array = candidates[~is_needed[candidates]]
        return free

    def _others(self, rows: Array, members: Array) -> Array:
        """Returns the `members` in each row's group, less the row itself: [rows, most mates]."""
        keys = self._pool.columns["group_key"]
        members = members[np.argsort(keys[members], kind="stable")]
        first, end = (np.searchsorted(keys[members], keys[rows], s) for s in ("left", "right"))
        places = first[:, None] + np.arange((end - first).max(initial=1))
        found = np.where(places < end[:, None], members.take(places, mode="clip"), NO_ROW)
        found[found == rows[:, None]] = NO_ROW
        others: Array = np.sort(found, 1)[:, :0:-1]
        return others

    def _write(self, name: str, rows: Array, mates: Array) -> None:
        columns = self._pool.columns
        if (missing := mates.shape[1] - columns[name].shape[1]) > 0:
            columns[name] = np.pad(columns[name], ((0, 0), (0, missing)))
        columns[name][rows, : mates.shape[1]] = mates
