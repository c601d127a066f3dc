"""How a run is asked to end from outside its loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class StopRequest:
    """Lets a program end the runs that are given it, from a signal handler or another thread."""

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
        """Yields a `Stop` for one run, so that its own time limit cannot end the next run."""
        self._runs.append(own := Stop())
        try:
            if self._reason:
                own.request(self._reason)
            yield own
        finally:
            self._runs.remove(own)


class Stop:
    """Tells one run to end. It only sets flags, so a signal handler cannot interrupt a save."""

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
