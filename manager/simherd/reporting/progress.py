"""A run at one moment, as the live view shows it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol


class BehaviorProgress(NamedTuple):
    name: str
    step: int
    max_steps: int
    reward: float | None
    elo: float | None
    is_training: bool


class WorkerProgress(NamedTuple):
    worker_id: int
    state: str
    agent_steps: int
    restarts: int


class Progress(NamedTuple):
    behaviors: list[BehaviorProgress]
    workers: list[WorkerProgress]
    lessons: dict[str, str]
    latest_failure: str | None
    seconds_left: float = math.inf
    """Until `--stop-after-minutes`."""


class ProgressView(Protocol):
    def offer(self, progress: Callable[[], Progress]) -> None:
        """Called often. The view asks for the progress only when it wants to draw."""
