"""Tells the user of failed workers, and of what the herd does about them."""

from __future__ import annotations

import logging
import re
import time
from dataclasses import dataclass, field

from simherd.cause import Cause
from simherd.herd.events import Event, Outcome

_FOLD_S = 3.0
_log = logging.getLogger(__name__)


def name_worker(worker_id: int, cause: Cause) -> str:
    return f"{worker_id} on {cause.host}" if cause.host else str(worker_id)


@dataclass
class _Reported:
    """When a failure was last printed, and the workers whose repeats have not been yet."""

    last_printed: float
    folded: list[int] = field(default_factory=list)
    latest: Cause | None = None


class FailureReports:
    """Logs failed workers. A cause is explained once, however many workers it strikes."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str | None, ...], _Reported] = {}

    def report(self, worker_id: int, cause: Cause, what_next: str) -> None:
        now = time.monotonic()
        # Ports and agent ids differ.
        key = (cause.code, cause.host, re.sub(r"\d+", "", cause.summary))
        seen = self._seen.get(key)
        if seen is None:
            self._seen[key] = _Reported(now)
            _log.warning("Worker %d: %s", worker_id, cause.report(what_next))
        elif now - seen.last_printed < _FOLD_S:
            seen.folded.append(worker_id)
            seen.latest = cause
        else:
            seen.last_printed = now
            where = f" Log: {cause.log_path}" if cause.log_path else ""
            _log.warning(
                "Worker %s: %s [%s, as before] %s%s",
                name_worker(worker_id, cause),
                cause.summary,
                cause.code,
                what_next,
                where + _news(cause),
            )

    def flush(self, everything: bool = False) -> None:
        """Prints one line for the repeats that followed a report closely."""
        for seen in self._seen.values():
            if seen.folded and (everything or time.monotonic() - seen.last_printed >= _FOLD_S):
                workers = ", ".join(map(str, sorted(set(seen.folded))))
                _log.warning(
                    "The same happened %d more times, in worker %s. See events.jsonl.%s",
                    len(seen.folded),
                    workers,
                    _news(seen.latest) if seen.latest else "",
                )
                seen.folded.clear()


def _news(repeat: Cause) -> str:
    lines = (("In common", repeat.in_common), ("Replay", repeat.replay))
    return "".join(f"\n  {title}: {text}" for title, text in lines if text)


def what_next(event: Event, is_alone: bool) -> str:
    """Says what follows an exit that is not fatal.

    A simulator that `is_alone`, and that is waited for, is the Editor.
    """
    assert event.cause
    who = "collector" if event.cause.process == "collector" else "worker"
    if event.outcome is Outcome.WAITING:
        return "Press Play to continue." if is_alone else "Start that player again."
    if event.outcome is Outcome.RETIRED and not event.cause.restartable:
        which = "The collector there" if who == "collector" else "This worker"
        return f"{which} is retired; the others go on."
    if event.outcome is Outcome.RETIRED:
        return f"This {who} is retired (see --max-lifetime-restarts); the others go on."
    if who == "collector":
        return "Ray restarts the collector once a node has room. Any others go on."
    if event.env_index is not None:
        return f"Replacing its environment {event.env_index}."
    if event.restart_in:
        return f"Restarting it in {event.restart_in:.0f} s (see --restarts-rate-limit-n)."
    return "Restarting it."
