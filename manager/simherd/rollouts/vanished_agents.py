"""Tells agents that have vanished with no terminal step from those that seldom decide.

Nothing on the wire tells them apart, so an agent is waited for as long as that costs little. Each
one that comes back shows how long a wait may take. Time is counted in sweeps, which are a fixed
number of steps of the agent's own simulator.
"""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from simherd.specs import Array

SWEEP_STEPS = 32
MOST_REMEMBERED = 1 << 16
"""The most agents without an open decision of which anything is kept."""
_FIRST_PATIENCE = 256 // SWEEP_STEPS
_LONGEST_PATIENCE = 50_000 // SWEEP_STEPS
_TOLERATED_AGENTS, _TOLERATED_MEMBERS, _TOLERATED_BYTES = 1024, 64, 16 << 20
"""How much each simulator's silent agents may hold. Group members cost their mates' time too."""
_HARD_LIMIT = 16
"""At this multiple of what is tolerated, patience no longer counts."""


class VanishedAgents:
    """Decides which of one behavior's agents to give up on."""

    def __init__(self) -> None:
        self._patience = _FIRST_PATIENCE
        self._sweeps: Counter[int] = Counter()
        self._silent_since: dict[int, dict[int, int]] = {}
        """The sweep at which each agent fell silent, by worker, also for those that were given up.
        """

    def note_return(self, worker: int, key: int) -> None:
        """Notes that an agent was heard from. After a silence, others are waited for longer."""
        if (since := self._silent_since.get(worker, {}).pop(key, None)) is not None:
            self._patience = max(self._patience, 2 * (self._sweeps[worker] - since))

    def forget(self, worker: int) -> None:
        self._silent_since.pop(worker, None)

    def sweep(self, worker: int, keys: Array, silence: Array, size: Array, grouped: Array) -> Array:
        """Returns which of a worker's open agents to give up on.

        `silence` is the number of whole sweeps since each one's last decision, `size` the bytes
        that it holds, and `grouped` whether it is some group's member.
        """
        self._sweeps[worker] += 1
        if known := self._silent_since.get(worker):
            for key in known.keys() & keys[silence == 0].tolist():
                self.note_return(worker, key)
        if not silence.any():
            return np.zeros(len(keys), np.bool_)
        share = np.maximum(
            size / _TOLERATED_BYTES, 1 / np.where(grouped, _TOLERATED_MEMBERS, _TOLERATED_AGENTS)
        )
        is_overdue = silence > self._patience
        if share[is_overdue].sum() <= 1:
            is_overdue &= silence > _LONGEST_PATIENCE
        newest_first = np.argsort(silence, kind="stable")
        held = np.cumsum((share * (silence > _FIRST_PATIENCE))[newest_first])
        is_overdue[newest_first[held > _HARD_LIMIT]] = True

        known = self._silent_since.setdefault(worker, {})
        known.update(dict.fromkeys(keys[silence == 1].tolist(), self._sweeps[worker] - 2))
        drop_oldest(known)
        return is_overdue


def drop_oldest(remembered: dict[int, int]) -> None:
    """Keeps a dict within `MOST_REMEMBERED` entries, by dropping the older half when it is full."""
    if len(remembered) > MOST_REMEMBERED:
        for key in list(itertools.islice(remembered, len(remembered) - MOST_REMEMBERED // 2)):
            del remembered[key]
