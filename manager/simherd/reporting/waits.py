"""Says what a run is waiting for, so that no wait goes unexplained."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from simherd.reporting.progress import NOT_CONNECTED, RETIRED, STEPPING, WorkerProgress
from simherd.settings.run import EnvSettings

_COUNTDOWN_S, _MOST_LINES_IN_A_COUNTDOWN = 10.0, 6
_FIRST_REMINDER_S = 10.0
_MOST_NAMED = 8
_log = logging.getLogger(__name__)


class WaitReports:
    """Counts down to restarts that are held back, names missing players, and adds up downtime."""

    def __init__(self, env: EnvSettings, now: float) -> None:
        self.down_s = self.held_back_s = 0.0
        """For the average worker. The second is the part that the rate limit has added."""
        self.is_any_down = False
        self._env = env
        self._workers: Sequence[WorkerProgress] = ()
        self._looked_at = now
        self._next_countdown = 0.0
        self._stood_still = False
        self._missing_since: dict[int, float] = {}
        self._reminder_after = _FIRST_REMINDER_S

    def note(self, workers: Sequence[WorkerProgress], now: float) -> None:
        share = (now - self._looked_at) / max(1, len(self._workers))
        self.down_s += share * sum(map(_is_down, self._workers))
        self.held_back_s += share * sum(each.restart_in is not None for each in self._workers)
        self._workers, self._looked_at = workers, now
        self.is_any_down = any(_is_down(each) and each.state != RETIRED for each in workers)
        self._count_down(now)
        if self._has_players_started_by_hand:
            self._remind_of_players(now)

    def name_players_that_never_came(self) -> None:
        missing = [w for w in self._workers if w.state == NOT_CONNECTED and not w.agent_steps]
        if missing and self._has_players_started_by_hand:
            _log.warning("No player ever came for %s.", _named(missing))

    @property
    def _has_players_started_by_hand(self) -> bool:
        return self._env.env_path is None and self._env.first_count > 1

    def _count_down(self, now: float) -> None:
        held = {w.worker_id: w.restart_in for w in self._workers if w.restart_in is not None}
        stood_still, self._stood_still = self._stood_still, False
        if not held:
            self._next_countdown = 0.0
            return
        soonest = min(held, key=held.__getitem__)
        others = f", and {len(held) - 1} more after it" * (len(held) > 1)
        countdown = f"Worker {soonest} restarts in {math.ceil(held[soonest])} s{others}."
        self._stood_still = all(w.worker_id in held or w.state == RETIRED for w in self._workers)
        period = self._env.restarts_rate_limit_period_s
        if self._stood_still and not stood_still:
            _log.warning(
                "No simulator is running, so training stands still. The rate limit holds back "
                "restarts, and allows each worker %d in %d s. %s With --restarts-rate-limit-n -1, "
                "there is no such wait.",
                self._env.restarts_rate_limit_n,
                period,
                countdown,
            )
        elif now < self._next_countdown:
            return
        elif self._next_countdown:  # The failure's own report has given the first figure.
            _log.info("%s The rate limit holds it back (--restarts-rate-limit-n).", countdown)
        self._next_countdown = now + max(_COUNTDOWN_S, period / _MOST_LINES_IN_A_COUNTDOWN)

    def _remind_of_players(self, now: float) -> None:
        missing = [each for each in self._workers if each.state == NOT_CONNECTED]
        self._missing_since = {
            each.worker_id: self._missing_since.get(each.worker_id, now) for each in missing
        }
        if not missing:
            self._reminder_after = _FIRST_REMINDER_S
        elif (waited := now - min(self._missing_since.values())) >= self._reminder_after:
            self._reminder_after = 3 * waited
            _log.warning(
                "After %.0f s, there is no player for %s. Start one for each, with "
                "--mlagents-port PORT.",
                waited,
                _named(missing),
            )


def _is_down(worker: WorkerProgress) -> bool:
    has_failed = worker.restarts > 0 or (worker.agent_steps > 0 and worker.state == NOT_CONNECTED)
    return worker.state == RETIRED or (has_failed and worker.state != STEPPING)


def _named(workers: Sequence[WorkerProgress]) -> str:
    named = ", ".join(f"worker {w.worker_id} (port {w.port})" for w in workers[:_MOST_NAMED])
    return named + f" and {len(workers) - _MOST_NAMED} more" * (len(workers) > _MOST_NAMED)
