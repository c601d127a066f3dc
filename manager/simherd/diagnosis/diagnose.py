"""Matches evidence against the catalogue."""

from __future__ import annotations

import linecache
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from simherd.cause import Cause, Phase, Process
from simherd.diagnosis import logs
from simherd.diagnosis.catalogue import BY_CODE, CATALOGUE, KnownCause, Restart, Sign
from simherd.diagnosis.evidence import Evidence, Finding
from simherd.diagnosis.exit_status import ExitStatus, read_exit_status

_PYTHON_STACK = re.compile(
    r"(?m)^(Fatal Python error|Windows fatal exception|(Current thread|Thread|Stack) .*first\)).*"
)
_STACK_LINES = 24
_FRAME = re.compile(r'  File "(?P<file>.+)", line (?P<line>\d{1,9}) in ')
_HOST_CODE = re.compile(r"simherd.hosts.python.")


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
        texts, traceback = _split_off_python_stack(texts)
    recent = list(texts)
    if evidence.logs and evidence.log_offset:
        recent[0] = logs.read_log(evidence.logs[0], evidence.log_offset)

    quote = ""
    if evidence.finding:
        known = BY_CODE[evidence.finding.code]
        summary, fix = evidence.finding.summary, evidence.finding.fix or known.fix
    else:
        matches = _matches(evidence, status, [evidence.traceback or "", *recent])
        match = next((match for match in matches if match.sign.live != "warn"), _UNEXPLAINED)
        known, summary, fix = match.known, _summary(match, evidence, status), match.known.fix
        if match.marker and match.marker.string != evidence.traceback:
            quote = logs.lines_from(match.marker.string, match.marker.start())

    main_log = next((path for path, text in written.items() if text), None)
    return Cause(
        code=known.code,
        process=evidence.process,
        phase=evidence.phase,
        summary=logs.printable(summary),
        fix=logs.printable(fix),
        restartable=known.restart is Restart.HELPS
        or (known.restart is Restart.IF_IT_RAN_BEFORE and evidence.ran_before),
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
    code: str
    fatal: bool
    message: str


def live_markers(text: str, phase: Phase, facts: dict[str, str]) -> Iterator[LiveMarker]:
    """What new lines in a running player's log give away."""
    evidence = Evidence(process="simulator", phase=phase, symptom="marker", facts=facts)
    status = read_exit_status(None)
    for match in _matches(evidence, status, [text]):
        if match.sign.live and match.marker:
            quote = logs.lines_from(text, match.marker.start()).splitlines()[:2]
            lines = [_summary(match, evidence, status), *(f"    | {line}" for line in quote)]
            yield LiveMarker(match.known.code, match.sign.live == "fail", "\n".join(lines))


def _matches(evidence: Evidence, status: ExitStatus, texts: list[str]) -> Iterator[_Match]:
    for known in CATALOGUE:
        for sign in known.signs:
            if not _conditions_hold(sign, evidence, status):
                continue
            if sign.marker is None:
                yield _Match(known, sign, None)
            elif marker := next(filter(None, (re.search(sign.marker, t) for t in texts)), None):
                yield _Match(known, sign, marker)


def _conditions_hold(sign: Sign, evidence: Evidence, status: ExitStatus) -> bool:
    if evidence.symptom == "marker" and not sign.live:
        return False
    return (
        (not sign.statuses or status.name in sign.statuses or status.exit_code in sign.statuses)
        and (not sign.symptoms or evidence.symptom in sign.symptoms)
        and (not sign.processes or evidence.process in sign.processes)
        and (not sign.phases or evidence.phase in sign.phases)
        and sign.ran_before in (None, evidence.ran_before)
        and (sign.fact is None or sign.fact in evidence.facts)
    )


def _summary(match: _Match, evidence: Evidence, status: ExitStatus) -> str:
    values: defaultdict[str, str] = defaultdict(lambda: "unknown", memory="", doing="")
    values.update(evidence.facts, process=evidence.process, ended=status.words)
    if match.marker:
        values.update(match.marker.groupdict(default=""))
    if "{glibc}" in match.sign.says:
        values["glibc"] = platform.libc_ver()[1] or "an older one"
    return logs.printable(match.sign.says.format_map(values).strip())


def _split_off_python_stack(texts: list[str]) -> tuple[list[str], str | None]:
    """Separates what faulthandler dumped from what the process printed before."""
    for index, text in enumerate(texts):
        if found := _PYTHON_STACK.search(text):
            dump = text[found.start() :].split("\nExtension modules:")[0]
            threads = dump.strip().split("\n\n")
            current = [part for part in threads if part.startswith("Current thread")]
            stack = _with_source((current or threads)[-1].splitlines()[:_STACK_LINES])
            return [*texts[:index], text[: found.start()], *texts[index + 1 :]], "\n".join(stack)
    return texts, None


def _with_source(stack: list[str]) -> list[str]:
    """Adds the text of the innermost line, and leaves out the frames that run a worker."""
    lines: list[str] = []
    for line in stack:
        frame = _FRAME.match(line)
        if frame and len(lines) > 1 and _HOST_CODE.search(frame["file"]):
            break
        lines.append(line)
        if frame and len(lines) == 2:
            source = linecache.getline(frame["file"], int(frame["line"])).strip()
            lines += [f"    {source[:200]}"] if source else []
    return lines
