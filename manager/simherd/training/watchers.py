"""The callbacks through which a run is followed from outside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from simherd.checkpoints.results import RunFolder
from simherd.herd.events import Event
from simherd.reporting.progress import ProgressView
from simherd.reporting.stats import Summary


@dataclass(frozen=True)
class Watchers:
    """The callbacks and the live view that follow a run. Each is optional."""

    on_start: Callable[[RunFolder], object] | None = None
    on_first_step: Callable[[], object] | None = None
    on_stats: Callable[[Summary], object] | None = None
    on_event: Callable[[Event], object] | None = None
    view: ProgressView | None = None
