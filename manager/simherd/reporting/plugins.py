"""Stats writers that other packages provide, or that a caller passes in."""

from __future__ import annotations

import importlib.metadata
import logging
from collections.abc import Callable
from pathlib import Path

from simherd.reporting.stats import StatsWriter, Summary

ENTRY_POINTS = "simherd.stats_writers"
_log = logging.getLogger(__name__)


class CallbackWriter:
    """A stats writer that passes each summary to a function."""

    def __init__(self, callback: Callable[[Summary], object]) -> None:
        self._callback = callback

    def write(self, summary: Summary) -> None:
        self._callback(summary)

    def close(self) -> None:
        """Nothing is held open."""


class GuardedWriter:
    """Wraps another package's writer, and drops it if it fails: a dashboard must not end a run."""

    def __init__(self, name: str, build: Callable[[], StatsWriter]) -> None:
        self._name = name
        self._writer: StatsWriter | None = None
        try:
            self._writer = build()
        except Exception as error:
            self._warn(error)

    def write(self, summary: Summary) -> None:
        try:
            if self._writer is not None:
                self._writer.write(summary)
        except Exception as error:
            self._warn(error)
            self.close()  # So that what it has buffered is kept.

    def close(self) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer is not None:
                writer.close()
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        warn_of_failed_writer(self._name, error)


def warn_of_failed_writer(name: str, error: BaseException) -> None:
    _log.warning(
        "The stats writer %s is switched off, as it raised %s: %s",
        name,
        type(error).__name__,
        error,
    )


def describe_entry(entry: importlib.metadata.EntryPoint) -> str:
    return f"{entry.name} ({entry.value})"


def installed_writers(behavior: str, run: Path) -> list[StatsWriter]:
    def guarded(entry: importlib.metadata.EntryPoint) -> StatsWriter:
        return GuardedWriter(describe_entry(entry), lambda: entry.load()(behavior, run))

    return [*map(guarded, importlib.metadata.entry_points(group=ENTRY_POINTS))]
