"""What all adapters do alike about their herd and its failures."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from simherd.cause import Cause
from simherd.errors import EnvExitedError
from simherd.herd.adapter_herd import AdapterHerd
from simherd.herd.events import Event, Outcome
from simherd.reporting.failures import FailureReports
from simherd.side_channels import StatsAggregationMethod, StatsSideChannel
from simherd.unity.sources import UnityListener, UnityPlayer

CAUSE_KEY = "env_exited"
"""The key in `info` that holds the `Cause` when a restart has truncated an episode."""
STATS_KEY = "stats"
"""The key in `info` that holds what the game gave to `Academy.StatsRecorder`."""
_log = logging.getLogger(__name__)


class Supervisor:
    """Owns an adapter's herd, reports its failures, and resets or reseeds its simulators."""

    def __init__(
        self,
        sources: Iterable[Any],
        options: dict[str, Any],
        as_agents: bool,
        keeps_stats: bool = False,
    ) -> None:
        """With `keeps_stats`, it collects the game's own stats, unless a caller's channel does."""
        self._stats: dict[int, StatsSideChannel] = {}
        if keeps_stats and isinstance(sources, Iterable):
            first_id, shared = options.get("first_worker_id", 0), options.get("side_channels", ())
            sources = [self._with_stats(*each, shared) for each in enumerate(sources, first_id)]
        # An adapter steps all its environments together, so a delayed restart would stall all.
        options.setdefault("restarts_rate_limit_n", -1)
        self.herd = AdapterHerd(sources, serves_requests=not as_agents, **options)
        self._reports = FailureReports()
        self._warned: set[str] = set()

    def _with_stats(self, worker_id: int, source: Any, shared: Iterable[Any]) -> Any:
        if not isinstance(source, UnityPlayer | UnityListener):
            return source
        stats = StatsSideChannel()
        taken = [getattr(each, "channel_id", None) for each in (*shared, *source.side_channels)]
        if stats.channel_id in taken:
            return source
        self._stats[worker_id] = stats
        return dataclasses.replace(source, side_channels=[*source.side_channels, stats])

    def take_stats(self, worker_id: int) -> dict[str, float]:
        """Returns what the game has recorded since the last call, combined as it asked."""
        channel = self._stats.get(worker_id)
        if not (channel and channel.stats):
            return {}
        combined = {}
        for key, samples in channel.get_and_reset_stats().items():
            values, method = [value for value, _ in samples], samples[-1][1]
            if method is StatsAggregationMethod.MOST_RECENT:
                combined[key] = values[-1]
            else:
                combined[key] = sum(values) / (
                    1 if method is StatsAggregationMethod.SUM else len(values)
                )
        return combined

    def handle_exit(self, event: Event) -> Cause:
        """Reports an exit and returns its cause. Raises if no replacement is coming."""
        assert event.cause
        if event.outcome in (Outcome.FATAL, Outcome.RETIRED):
            self.close()
            raise EnvExitedError(event.cause)
        waits = event.outcome is Outcome.WAITING
        then = "waiting for it to be started again" if waits else "it is replaced"
        self._reports.flush()
        self._reports.report(event.worker_id, event.cause, f"Its episodes are truncated; {then}.")
        return event.cause

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("%s", text)

    def restart_episodes(self, seed: int | None, options: Any, is_untouched: bool) -> bool:
        """Resets all agents. Returns False if the current steps are the wanted ones already."""
        if options:
            self.warn_once("reset(options=...) has no effect on agents; use a side channel.")
        if seed is None:
            self.herd.reset()
        elif self.herd.is_started_by_user:
            self.warn_once("reset(seed=...) cannot reseed a simulator that you start yourself.")
            self.herd.reset()
        elif is_untouched and seed == self.herd.seed:
            return False
        else:
            self.herd.relaunch(seed)  # Unity takes a seed only as it connects.
        return True

    def close(self) -> None:
        self._reports.flush(everything=True)
        self.herd.close()
