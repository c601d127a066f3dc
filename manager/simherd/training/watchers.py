"""Whoever follows a run from outside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from simherd.herd.events import Event
from simherd.reporting.progress import ProgressView
from simherd.reporting.stats import Summary
from simherd.training.results import RunFolder


@dataclass(frozen=True)
class Watchers:
    on_start: Callable[[RunFolder], object] | None = None
    on_first_step: Callable[[], object] | None = None
    on_stats: Callable[[Summary], object] | None = None
    on_event: Callable[[Event], object] | None = None
    view: ProgressView | None = None
