"""How a run is asked to end from outside its loop."""

from __future__ import annotations

from collections.abc import Callable


class StopRequest:
    """Only sets flags, so it is safe in a signal handler, and cannot interrupt a save."""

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
