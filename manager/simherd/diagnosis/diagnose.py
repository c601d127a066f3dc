"""Matches evidence against the catalogue."""

from __future__ import annotations

import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from simherd.cause import Cause, Phase, Process
from simherd.diagnosis import logs
from simherd.diagnosis.catalogue import BY_CODE, CATALOGUE
from simherd.diagnosis.catalogue.common import CRASHES, KILLS
from simherd.diagnosis.crash_report import read_crash_report
from simherd.diagnosis.evidence import Evidence, Finding
from simherd.diagnosis.exit_status import ExitStatus, read_exit_status
from simherd.diagnosis.limits import limit_facts
from simherd.diagnosis.signs import KnownCause, Sign
from simherd.diagnosis.tracebacks import split_off_stack_dump, traceback_facts

_LAST_WORDS = 12
"""Lines. A Python process that has been running is judged by no earlier output than this."""
_ENDS_WITH_LAST_WORDS = (None, "SIGABRT", "STATUS_STACK_BUFFER_OVERRUN", "SIGINT")
"""An exit code, an abort, or the signal that OpenBLAS raises. Nothing announces any other end."""


@dataclass(frozen=True)
class _Case:
    """The evidence, read and made ready for matching."""

    evidence: Evidence
    status: ExitStatus
    facts: dict[str, str]
    recent: list[str]
    """The texts in which a marker counts."""
    earlier: str = ""
    """What was logged while all was still well."""


@dataclass(frozen=True)
class _Match:
    known: KnownCause
    sign: Sign
    marker: re.Match[str] | None


# For evidence that fits no row, such as a fatal line that has since left the log.
_UNEXPLAINED = _Match(BY_CODE["sim-exit"], Sign("The {process} failed, and {ended}."), None)


def diagnose(evidence: Evidence) -> Cause:
    """The best explanation. Evidence that fits no special row still gets a general one."""
    status = read_exit_status(evidence.returncode)
    written = {path: logs.read_log(path) for path in evidence.logs}
    texts = [*written.values(), evidence.output]
    traceback = evidence.traceback
    if evidence.process != "simulator" and traceback is None:
        texts, traceback = split_off_stack_dump(texts)

    if finding := evidence.finding:
        known, summary, quote = BY_CODE[finding.code], finding.summary, ""
        fix = finding.fix or known.fix
    else:
        known, summary, fix, quote = _explain(evidence, status, texts)

    main_log = next((path for path, text in written.items() if text), None)
    return Cause(
        code=known.code,
        process=evidence.process,
        phase=evidence.phase,
        summary=logs.printable(summary),
        fix=logs.printable(fix),
        restartable=known.restart.may_help(evidence),
        exit_code=status.exit_code,
        signal=status.signal,
        traceback=traceback and logs.printable(traceback.rstrip()),
        log_tail=quote or "\n".join(filter(None, map(logs.last_lines, texts))),
        log_path=str(main_log) if main_log else None,
        transport_error=evidence.transport_error,
    )


def cause_of(finding: Finding, process: Process, phase: Phase) -> Cause:
    return diagnose(Evidence(process=process, phase=phase, symptom="finding", finding=finding))


@dataclass(frozen=True)
class LiveMarker:
    """A line in a running player's log that ends its launch, or earns a warning."""

    code: str
    fatal: bool
    message: str


def live_markers(text: str, phase: Phase, facts: dict[str, str]) -> Iterator[LiveMarker]:
    """What new lines in a running player's log give away."""
    evidence = Evidence(process="simulator", phase=phase, symptom="marker")
    case = _Case(evidence, read_exit_status(None), facts, [text])
    for match in _matches(case, live_only=True):
        assert match.marker
        quote = logs.lines_from(text, match.marker.start()).splitlines()[:2]
        summary = logs.printable(_filled(match.sign.says, match, case))
        lines = [summary, *(f"    | {line}" for line in quote)]
        yield LiveMarker(match.known.code, match.sign.live == "fail", "\n".join(lines))


def _explain(
    evidence: Evidence, status: ExitStatus, texts: list[str]
) -> tuple[KnownCause, str, str, str]:
    """The row, the summary, the fix, and the lines of the log that show it."""
    recent = _recent_texts(evidence, status, texts)
    facts = limit_facts() | evidence.facts
    if status.name in CRASHES:
        facts["crashed"] = "yes"
    if status.name in KILLS:
        facts["killed"] = "yes"
    if facts.get("activity", "").startswith("stopped"):
        facts["stopped"] = "yes"
    if evidence.traceback:
        facts |= traceback_facts(evidence.traceback)
    crash = None
    if evidence.process == "simulator":
        crash = read_crash_report("\n".join(recent), has_crashed="crashed" in facts)
    # Without frames or a bad exit status, "Crash!!!" may be a racing game's own message.
    if crash and (crash.facts or (evidence.returncode and "killed" not in facts)):
        facts |= crash.facts | {"crashed": "yes"}
    earlier = (logs.read_log(path, end=end) for path, end in _healthy_parts(evidence))

    case = _Case(evidence, status, facts, recent, "\n".join(earlier))
    match = next((match for match in _matches(case) if match.sign.live != "warn"), _UNEXPLAINED)
    quote = crash.quote if crash and "crashed" in facts else ""
    if match.marker and match.marker.string != evidence.traceback:
        quote = logs.lines_from(match.marker.string, match.marker.start())
    fix = _filled(match.sign.fix, match, case) if match.sign.fix else match.known.fix
    return match.known, _filled(match.sign.says, match, case), fix, quote


def _recent_texts(evidence: Evidence, status: ExitStatus, texts: list[str]) -> list[str]:
    """A process that went on working after a line was not ended by what that line says."""
    if evidence.symptom == "exception" and evidence.traceback:
        return [evidence.traceback]
    recent = [evidence.traceback or "", *texts]
    if evidence.process != "simulator" and evidence.phase == "step":
        if evidence.symptom != "exit" or status.name not in _ENDS_WITH_LAST_WORDS:
            return []
        return ["\n".join(text.splitlines()[-_LAST_WORDS:]) for text in recent]
    for index, (path, end) in enumerate(_healthy_parts(evidence), start=1):
        recent[index] = logs.read_log(path, end)
    return recent


def _healthy_parts(evidence: Evidence) -> Iterator[tuple[Path, int]]:
    return zip(evidence.logs, evidence.log_offsets, strict=False)


def _matches(case: _Case, live_only: bool = False) -> Iterator[_Match]:
    for known in CATALOGUE:
        for sign in known.signs:
            if (live_only and not sign.live) or not _conditions_hold(sign, case):
                continue
            marker = _find_marker(sign, case)
            match = _Match(known, sign, marker)
            if (marker or not sign.marker) and (not sign.when or sign.when(_values(match, case))):
                yield match


def _conditions_hold(sign: Sign, case: _Case) -> bool:
    evidence, status = case.evidence, case.status
    return (
        (not sign.statuses or status.name in sign.statuses or status.exit_code in sign.statuses)
        and (not sign.symptoms or evidence.symptom in sign.symptoms)
        and (not sign.processes or evidence.process in sign.processes)
        and (not sign.phases or evidence.phase in sign.phases)
        and sign.ran_before in (None, evidence.ran_before)
        and (sign.fact is None or sign.fact in case.facts)
        and not any(fact in case.facts for fact in sign.unless)
    )


def _find_marker(sign: Sign, case: _Case) -> re.Match[str] | None:
    if sign.marker is None:
        return None
    judged: set[str] = set()
    for text in case.recent:
        outlived = re.finditer(sign.outlived_by, text) if sign.outlived_by else ()
        start = max((found.end() for found in outlived), default=0)
        for marker in re.compile(sign.marker).finditer(text, start):
            # Unity follows an exception with its frames, and the first tells where it was thrown.
            entry = "\n".join(text[marker.start() : marker.start() + 1000].split("\n")[:2])
            if not sign.first_time_only or (entry not in judged and entry not in case.earlier):
                return marker
            judged.add(entry)
    return None


def _values(match: _Match, case: _Case) -> defaultdict[str, str]:
    values: defaultdict[str, str] = defaultdict(
        lambda: "unknown", memory="", doing="", file_size=""
    )
    values.update(case.facts, process=case.evidence.process, ended=case.status.words)
    if "crashed" in case.facts and case.evidence.returncode is None:
        values["ended"] = "hung, so simherd ended it"
    if match.marker:
        values.update(match.marker.groupdict(default=""))
    return values


def _filled(text: str, match: _Match, case: _Case) -> str:
    values = _values(match, case)
    if "{glibc}" in text:
        values["glibc"] = platform.libc_ver()[1] or "an older one"
    return text.format_map(values).strip()
