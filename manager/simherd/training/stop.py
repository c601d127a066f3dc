"""How a run is asked to end from outside its loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class StopRequest:
    """Ends every run that is given it. Safe in a signal handler or another thread."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._runs: list[Stop] = []

    def request(self, reason: str = "requested") -> None:
        """The first request stands, and its `reason` becomes the result's `ended`."""
        self._reason = self._reason or reason
        for run in tuple(self._runs):
            run.request(self._reason)

    def is_requested(self) -> bool:
        return self._reason is not None

    @contextlib.contextmanager
    def _for_one_run(self) -> Iterator[Stop]:
        """What stops that run alone, such as its time limit, must not reach the next."""
        self._runs.append(own := Stop())
        try:
            if self._reason:
                own.request(self._reason)
            yield own
        finally:
            self._runs.remove(own)


class Stop:
    """One run's. It only sets flags, so is safe in a signal handler and cannot interrupt a save."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.error: BaseException | None = None
        self.wake: Callable[[], None] = lambda: None

    def request(self, reason: str = "requested", error: BaseException | None = None) -> None:
        """The first request stands. With an `error`, the run ends by raising it."""
        if self.reason is None:
            self.reason, self.error = reason, error
        self.wake()

    def is_requested(self) -> bool:
        return self.reason is not None
