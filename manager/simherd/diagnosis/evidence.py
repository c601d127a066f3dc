"""What was observed when something ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from simherd.cause import Phase, Process

Symptom = Literal["exit", "quit", "silence", "disconnect", "exception", "marker", "finding"]
"""How a failure showed. `marker` is a log line of a live process; `finding` is a `KnownFailure`."""


class KnownFailure(Exception):
    """Raised by code that sees the cause itself, such as a NaN or a missing file.

    `code` is a row of the catalogue, whose advice applies unless `fix` has better.
    """

    def __init__(self, code: str, summary: str, fix: str | None = None) -> None:
        super().__init__(summary)
        self.code = code
        self.summary = summary
        self.fix = fix

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.summary, self.fix)


@dataclass(kw_only=True)
class Evidence:
    """Holds all that is known about one failure, before it is explained."""

    process: Process
    phase: Phase
    symptom: Symptom
    returncode: int | None = None
    """As `subprocess` gives it. None if the process did not end by itself."""
    finding: KnownFailure | None = None
    traceback: str | None = None
    transport_error: str | None = None
    logs: list[Path] = field(default_factory=list)
    """The main log first."""
    log_offsets: list[int] = field(default_factory=list)
    """How much of each log was written while all was still well, if that is known."""
    output: str = ""
    """Last output that is in no file."""
    facts: dict[str, str] = field(default_factory=dict)
    """Named observations that the catalogue's rows ask for and quote, such as `port`."""
    ran_before: bool = False
    """Whether this source has ever stepped."""
    steps: int = 0
    """How many steps this simulator has made since its launch, if they were counted."""
