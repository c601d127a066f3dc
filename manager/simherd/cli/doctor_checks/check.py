"""The result of one check."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from simherd.cause import Cause
from simherd.reporting.findings import Finding


@dataclass(frozen=True)
class Check:
    """The result of one of the doctor's checks: what was found, and how to fix it."""

    name: str
    status: Literal["ok", "note", "warning", "problem"]
    detail: str
    fix: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    """The same facts for programs."""

    @classmethod
    def of_cause(cls, name: str, cause: Cause) -> Check:
        evidence = "\n".join(filter(None, (cause.traceback, cause.log_tail)))
        lines = [f"{cause.summary} [{cause.code}]", *(f"| {s}" for s in evidence.splitlines())]
        lines += [f"Full log: {cause.log_path}"] if cause.log_path else []
        lines += [f"Replay: {cause.replay}"] if cause.replay else []
        return cls(name, "problem", "\n".join(lines), cause.fix, {"cause": cause.to_dict()})

    @classmethod
    def of_finding(cls, finding: Finding) -> Check:
        detail = f"{finding.behavior}: {finding.evidence} [{finding.code}]"
        data = {"finding": asdict(finding)}
        return cls(
            "learning", "problem" if finding.is_problem else "note", detail, finding.fix, data
        )
