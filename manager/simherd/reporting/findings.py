"""A reason why a behavior may not learn, and the log that tells each reason once."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from simherd.files import EVENTS_FILE, append_event

FINDING = "FINDING"
"""Its kind in events.jsonl."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    """What was seen in a behavior that keeps it from learning, and how to fix that."""

    code: str
    behavior: str
    evidence: str
    fix: str
    subject: str = ""
    """The sensor, action or lesson that it is about, if it is not the whole behavior."""
    is_problem: bool = False
    """Whether there is nothing to learn from. Otherwise it is a doubt."""

    def __str__(self) -> str:
        return f"Behavior {self.behavior}: {self.evidence} [{self.code}]\n  Fix: {self.fix}"


class FindingLog:
    """Logs a run's findings, and adds them to its events.jsonl."""

    def __init__(self, log_dir: Path) -> None:
        self.told: dict[tuple[str, str, str], Finding] = {}
        self._path = log_dir / EVENTS_FILE

    def tell(self, findings: Iterable[Finding], step: int) -> None:
        for finding in findings:
            if (key := (finding.behavior, finding.code, finding.subject)) not in self.told:
                self.told[key] = finding
                _log.warning("%s", finding)
                details = {"step": step, "finding": dataclasses.asdict(finding)}
                append_event(self._path, FINDING, details)
