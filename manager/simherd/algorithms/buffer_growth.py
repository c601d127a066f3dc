"""`initial_buffer_size`: how many steps the next update waits for."""

from __future__ import annotations

import math

from simherd.rollouts.carryover import trajectory_links
from simherd.rollouts.rollout import Rollout

_UPDATES_BEFORE_GROWTH = 20


class BufferGrowth:
    """Chooses a buffer size between `initial_buffer_size` and `buffer_size`.

    A poor policy improves with any rough gradient, and a good one needs an exact one. So the size
    grows with the square root of the step.
    """

    def __init__(self, *, initial: int, largest: int, time_horizon: int) -> None:
        self._size = self._initial = initial
        self._largest = largest
        self._time_horizon = time_horizon
        self._playing: set[int] = set()

    @property
    def rows(self) -> int:
        """With less than a trajectory of each agent, most steps would be several updates old."""
        return min(self._largest, max(self._size, len(self._playing) * self._time_horizon))

    def start_buffer(self, step: int) -> None:
        growth = math.sqrt(max(1.0, step / (_UPDATES_BEFORE_GROWTH * self._initial)))
        self._size = round(self._initial * growth)

    def note(self, rollout: Rollout) -> None:
        for agent, _, continues in trajectory_links(rollout):
            (self._playing.add if continues else self._playing.discard)(agent)
        self._playing.difference_update(rollout.abandoned)
