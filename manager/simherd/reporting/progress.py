"""A run at one moment, as the live view shows it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

STEPPING, NOT_CONNECTED, RETIRED = "stepping", "not connected yet", "retired"
"""Three of a worker's states."""


class BehaviorProgress(NamedTuple):
    """How far one behavior has come, and how well it is doing."""

    name: str
    step: int
    max_steps: int
    reward: float | None
    elo: float | None
    is_training: bool


class WorkerProgress(NamedTuple):
    """What one worker is doing, and how much it has done."""

    worker_id: int
    state: str
    agent_steps: int
    restarts: int
    port: int | None = None
    restart_in: float | None = None
    """The seconds for which the rate limit still holds its restart back."""


class Progress(NamedTuple):
    """The state of a whole run, as the live view shows it."""

    behaviors: list[BehaviorProgress]
    workers: list[WorkerProgress]
    lessons: dict[str, str]
    latest_failure: str | None
    seconds_left: float = math.inf
    """The time until `--stop-after-minutes` ends the run."""
    findings: tuple[str, ...] = ()
    """The behavior and the code of each reason found why it may not learn."""


class ProgressView(Protocol):
    """Something that shows a run's progress."""

    def offer(self, progress: Callable[[], Progress]) -> None:
        """Called often. The view asks for the progress only when it wants to draw."""
