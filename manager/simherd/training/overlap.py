"""`threaded: true`: an update runs on its own thread while the next steps are collected."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from simherd.learning.rollout import Rollout
from simherd.learning.stats import Stats


class Overlap:
    """Rollouts wait here while the learner is busy.

    Once they would fill the next update, collecting has to wait too. So no step is learned from
    more than one update later than it would have been without threads.
    """

    def __init__(self, on_done: Callable[[], None]) -> None:
        self.waiting: deque[Rollout] = deque()
        self._room = 0
        self._on_done = on_done
        self._update: Future[Stats] | None = None

    @property
    def is_updating(self) -> bool:
        """Until `finish` has been called."""
        return self._update is not None

    @property
    def room_left(self) -> int:
        return self._room - sum(map(len, self.waiting))

    @property
    def is_due(self) -> bool:
        return self._update is not None and (self._update.done() or self.room_left <= 0)

    def start(self, update: Callable[[], Stats], room: int) -> None:
        """`room` is how many steps would fill the next."""
        self._room = room
        thread = ThreadPoolExecutor(1, "simherd-learner")
        self._update = thread.submit(update)
        self._update.add_done_callback(lambda _: self._on_done())
        thread.shutdown(wait=False)

    def finish(self) -> Stats:
        """Waits for the update, and raises what it raised."""
        assert self._update
        try:
            return self._update.result()
        finally:
            if self._update.done():
                self._update = None
