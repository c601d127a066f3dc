"""Why a process ended, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

Process = Literal["simulator", "worker", "collector", "trainer"]
Phase = Literal["launch", "handshake", "reset", "step", "close"]


@dataclass(frozen=True, kw_only=True)
class Cause:
    """What ended, in which phase, how, and what to do about it. Survives pickling and JSON."""

    code: str
    """A stable id, such as `sim-crash`."""
    process: Process
    phase: Phase
    summary: str
    fix: str
    restartable: bool
    """Whether a restart can help."""
    exit_code: int | None = None
    signal: str | None = None
    """The name of the signal that ended the process, such as `SIGSEGV`."""
    traceback: str | None = None
    log_tail: str = ""
    """The most telling of the last lines that the process printed."""
    log_path: str | None = None
    transport_error: str | None = None
    """The EOF, broken pipe or reset that revealed the failure, if one did."""
    host: str | None = None
    """On Ray, the node where it happened: `name (address)`."""
    step: int | None = None
    """The step that the simulator failed to make, counted from 1 since its launch."""
    lesson: str | None = None
    unusual: str | None = None
    """Which agent's value lay furthest out in the steps just before."""
    in_common: str | None = None
    """What this failure shares with earlier ones of the same cause."""
    recording: str | None = None
    replay: str | None = None
    """The command that plays the `recording` again."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Cause:
        """The reverse of `to_dict`. Keys that a later release added are skipped."""
        return cls(**{field.name: data[field.name] for field in fields(cls) if field.name in data})

    def __str__(self) -> str:
        return self.report()

    def report(self, what_next: str | None = None) -> str:
        """What died and why, the evidence, the fix, what happens next, and where the log is."""
        where = f"{self.process} on {self.host}" if self.host else self.process
        lines = [f"{self.summary} [{self.code}; {where}, during {self.phase}]"]
        for title, text in (("Traceback", self.traceback), ("Last output", self.log_tail)):
            if text:
                lines.append(f"  {title}:")
                lines.extend(f"    | {line}" for line in text.splitlines())
        if self.step:
            lesson = f", in the lesson {self.lesson}" if self.lesson else ""
            lines.append(f"  When: in step {self.step} of this simulator{lesson}.")
        for title, sentence in (("Just before", self.unusual), ("In common", self.in_common)):
            if sentence:
                lines.append(f"  {title}: {sentence}")
        lines.append(f"  Fix: {self.fix}")
        if what_next:
            lines.append(f"  Next: {what_next}")
        if self.log_path:
            lines.append(f"  Full log: {self.log_path}")
        if self.replay:
            lines.append(f"  Replay: {self.replay}")
        return "\n".join(lines)
