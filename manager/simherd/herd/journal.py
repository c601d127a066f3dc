"""Reports a herd's events and notices to the log and to events.jsonl."""

from __future__ import annotations

import logging
from pathlib import Path

from simherd.diagnosis.logs import printable
from simherd.files import EVENTS_FILE, append_event
from simherd.herd.events import Event

_log = logging.getLogger("simherd.herd")
_REMEMBERED_NOTICES = 1000


class Journal:
    """Writes a herd's events to events.jsonl, and its notices to the log."""

    def __init__(self, log_dir: Path | None) -> None:
        self._path = log_dir and log_dir / EVENTS_FILE
        self._notice_hashes: dict[int, None] = {}
        """The hashes of the latest notices, oldest first."""
        self.has_exits = False

    def record(self, kind: str, worker_id: int, generation: int, **details: object) -> None:
        if self._path:
            whose = {"worker_id": worker_id, "generation": generation}
            append_event(self._path, kind, whose | details)

    def record_exit(self, event: Event) -> None:
        assert event.cause
        assert event.outcome
        self.has_exits = True
        self.record(
            event.kind.value,
            event.worker_id,
            event.generation,
            env_index=event.env_index,
            outcome=event.outcome.value,
            cause=event.cause.to_dict(),
        )

    def notice(self, worker_id: int, generation: int, level: int, text: str) -> None:
        """Logs a worker's notice, unless the same text was logged recently for any worker."""
        if hash(text) not in self._notice_hashes:
            self._notice_hashes[hash(text)] = None
            if len(self._notice_hashes) > _REMEMBERED_NOTICES:
                del self._notice_hashes[next(iter(self._notice_hashes))]
            _log.log(level, "%s", printable(text))
            if level >= logging.WARNING:
                self.record("WARNING", worker_id, generation, message=text)
