"""The result of one check, and how a list of them is printed."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from simherd.cause import Cause
from simherd.cli import exit_codes
from simherd.diagnosis.logs import printable
from simherd.reporting.findings import Finding

_STATUS_WIDTH, _NAME_WIDTH = 9, 13


@dataclass(frozen=True)
class Check:
    """The result of one check of `doctor` or `check`: what was found, and how to fix it."""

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


def report_checks(results: Iterable[Check], as_json: bool) -> int:
    """Prints each as it comes, and returns the exit code."""
    checks = []
    for check in results:
        checks.append(check)
        if not as_json:
            _print(check)
    problems = sum(check.status == "problem" for check in checks)
    if as_json:
        report = {"ok": not problems, "checks": list(map(asdict, checks))}
        print(json.dumps(report, indent=2))
    else:
        notes = sum(check.status == "note" for check in checks)
        verdict = f"Problems found: {problems}." if problems else "No problem found."
        print(f"\n{verdict}" + f" Notes to read: {notes}." * bool(notes))
    return exit_codes.FAILED if problems else exit_codes.DONE


def _print(check: Check) -> None:
    text = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
    body = textwrap.indent(printable(text), " " * (_STATUS_WIDTH + _NAME_WIDTH)).lstrip()
    status = check.status if check.status == "ok" else check.status.upper()
    line = f"{status:<{_STATUS_WIDTH}}{check.name:<{_NAME_WIDTH}}{body}"
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
