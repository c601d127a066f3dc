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
from simherd.diagnosis.crash_report import read_crash_report
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.diagnosis.exit_status import ExitStatus, read_exit_status
from simherd.diagnosis.limits import limit_facts
from simherd.diagnosis.signatures import CRASHES, KILLS, KnownCause, Signature
from simherd.diagnosis.tracebacks import split_off_stack_dump, traceback_facts

_LAST_LINES = 12
"""Only this many last lines of output count for a Python process that has been running."""
_ANNOUNCED_ENDINGS = (None, "SIGABRT", "STATUS_STACK_BUFFER_OVERRUN", "SIGINT")
"""The ends that last lines can explain: an exit code, an abort, or OpenBLAS's signal."""


@dataclass(frozen=True)
class _PreparedEvidence:
    """Holds the evidence with its logs read and its facts gathered, ready for matching."""

    evidence: Evidence
    status: ExitStatus
    facts: dict[str, str]
    recent: list[str]
    """The texts in which a marker counts."""
    earlier: str = ""
    """What was logged while all was still well."""


@dataclass(frozen=True)
class _Match:
    """A row of the catalogue that fits the evidence, with the signature that matched."""

    known: KnownCause
    signature: Signature
    marker: re.Match[str] | None


# For evidence that fits no row, such as a fatal line that has since left the log.
_UNEXPLAINED = _Match(BY_CODE["sim-exit"], Signature("The {process} failed, and {ended}."), None)


def diagnose(evidence: Evidence) -> Cause:
    """Returns the best explanation. Evidence that fits no special row still gets a general one."""
    status = read_exit_status(evidence.returncode)
    written = {path: logs.read_log(path) for path in evidence.logs}
    texts = [*written.values(), evidence.output]
    traceback = evidence.traceback
    if evidence.process != "simulator" and traceback is None:
        texts, traceback = split_off_stack_dump(texts)

    if failure := evidence.finding:
        known, summary, quote = BY_CODE[failure.code], failure.summary, ""
        fix = failure.fix or known.fix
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


def cause_of(failure: KnownFailure, process: Process, phase: Phase) -> Cause:
    """Returns the `Cause` for a failure that the code has recognised itself."""
    return diagnose(Evidence(process=process, phase=phase, symptom="finding", finding=failure))


@dataclass(frozen=True)
class LiveMarker:
    """A line in a running player's log that ends its launch, or earns a warning."""

    code: str
    fatal: bool
    message: str


def live_markers(text: str, phase: Phase, facts: dict[str, str]) -> Iterator[LiveMarker]:
    """Yields the known markers among new lines of a running player's log."""
    evidence = Evidence(process="simulator", phase=phase, symptom="marker")
    prepared = _PreparedEvidence(evidence, read_exit_status(None), facts, [text])
    for match in _matches(prepared, live_only=True):
        assert match.marker
        quote = logs.lines_from(text, match.marker.start()).splitlines()[:2]
        summary = logs.printable(_filled(match.signature.summary, match, prepared))
        lines = [summary, *(f"    | {line}" for line in quote)]
        yield LiveMarker(match.known.code, match.signature.live == "fail", "\n".join(lines))


def _explain(
    evidence: Evidence, status: ExitStatus, texts: list[str]
) -> tuple[KnownCause, str, str, str]:
    """Returns the row, the summary, the fix, and the lines of the log that show the cause."""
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

    prepared = _PreparedEvidence(evidence, status, facts, recent, "\n".join(earlier))
    match = next(
        (match for match in _matches(prepared) if match.signature.live != "warn"), _UNEXPLAINED
    )
    quote = crash.quote if crash and "crashed" in facts else ""
    if match.marker and match.marker.string != evidence.traceback:
        quote = logs.lines_from(match.marker.string, match.marker.start())
    fix = _filled(match.signature.fix, match, prepared) if match.signature.fix else match.known.fix
    return match.known, _filled(match.signature.summary, match, prepared), fix, quote


def _recent_texts(evidence: Evidence, status: ExitStatus, texts: list[str]) -> list[str]:
    """Returns the output that may explain the failure, without what the process outlived."""
    if evidence.symptom == "exception" and evidence.traceback:
        return [evidence.traceback]
    recent = [evidence.traceback or "", *texts]
    if evidence.process != "simulator" and evidence.phase == "step":
        if evidence.symptom != "exit" or status.name not in _ANNOUNCED_ENDINGS:
            return []
        return ["\n".join(text.splitlines()[-_LAST_LINES:]) for text in recent]
    for index, (path, end) in enumerate(_healthy_parts(evidence), start=1):
        recent[index] = logs.read_log(path, end)
    return recent


def _healthy_parts(evidence: Evidence) -> Iterator[tuple[Path, int]]:
    return zip(evidence.logs, evidence.log_offsets, strict=False)


def _matches(prepared: _PreparedEvidence, live_only: bool = False) -> Iterator[_Match]:
    for known in CATALOGUE:
        for signature in known.signatures:
            if (live_only and not signature.live) or not _conditions_hold(signature, prepared):
                continue
            marker = _find_marker(signature, prepared)
            match = _Match(known, signature, marker)
            if (marker or not signature.marker) and (
                not signature.when or signature.when(_values(match, prepared))
            ):
                yield match


def _conditions_hold(signature: Signature, prepared: _PreparedEvidence) -> bool:
    evidence, status = prepared.evidence, prepared.status
    return (
        (
            not signature.statuses
            or status.name in signature.statuses
            or status.exit_code in signature.statuses
        )
        and (not signature.symptoms or evidence.symptom in signature.symptoms)
        and (not signature.processes or evidence.process in signature.processes)
        and (not signature.phases or evidence.phase in signature.phases)
        and signature.ran_before in (None, evidence.ran_before)
        and (signature.fact is None or signature.fact in prepared.facts)
        and not any(fact in prepared.facts for fact in signature.unless)
    )


def _find_marker(signature: Signature, prepared: _PreparedEvidence) -> re.Match[str] | None:
    if signature.marker is None:
        return None
    checked: set[str] = set()
    for text in prepared.recent:
        outlived = re.finditer(signature.outlived_by, text) if signature.outlived_by else ()
        start = max((found.end() for found in outlived), default=0)
        for marker in re.compile(signature.marker).finditer(text, start):
            # Unity follows an exception with its frames, and the first tells where it was thrown.
            entry = "\n".join(text[marker.start() : marker.start() + 1000].split("\n")[:2])
            if not signature.first_time_only or (
                entry not in checked and entry not in prepared.earlier
            ):
                return marker
            checked.add(entry)
    return None


def _values(match: _Match, prepared: _PreparedEvidence) -> defaultdict[str, str]:
    values: defaultdict[str, str] = defaultdict(
        lambda: "unknown", memory="", doing="", file_size=""
    )
    values.update(prepared.facts, process=prepared.evidence.process, ended=prepared.status.words)
    if "crashed" in prepared.facts and prepared.evidence.returncode is None:
        values["ended"] = "hung, so simherd ended it"
    if match.marker:
        values.update(match.marker.groupdict(default=""))
    return values


def _filled(text: str, match: _Match, prepared: _PreparedEvidence) -> str:
    values = _values(match, prepared)
    if "{glibc}" in text:
        values["glibc"] = platform.libc_ver()[1] or "an older one"
    return text.format_map(values).strip()
