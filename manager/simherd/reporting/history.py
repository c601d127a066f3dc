"""What a run's folder says happened. It may be damaged, unfinished, or from mlagents-learn."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from simherd.cause import Cause
from simherd.errors import SettingsError
from simherd.files import CONFIGURATION_FILE, EVENTS_FILE, LOG_FOLDER, STATUS_FILE, TIMERS_FILE
from simherd.guarded_read import (
    LARGEST_EVENT_LOG,
    UnreadableFile,
    read_json_lines,
    read_json_object,
    reading,
)
from simherd.reporting.findings import FINDING, Finding
from simherd.settings.document import MAX_BYTES, is_null, parse, read_text
from simherd.settings.report import ConfigReport

_RECORD_FRAME_BYTES = 16
_LONGEST_NAME = 200
_MOST_ACTIVITIES = 16
_DEEPEST_TIMER = 32
_MOST_SECONDS = 1e10
"""As a duration or as a date, no run has more."""
_MOST_TAGS_IN_A_SUMMARY = 10_000
_CAUSE, _FINDING = TypeAdapter(Cause), TypeAdapter(Finding)
_THEIR_ROOT = "TrainerController.start_learning"
_THEIR_TIMERS = {
    "no simulator": ("TrainerController._reset_env", "total"),
    "acting": ("SubprocessEnvManager._take_step", "total"),
    "simulators": ("env_step", "self"),
    "advantages": ("process_trajectory", "total"),
    "learning": ("_update_policy", "total"),
    "saving": ("TrainerController._save_models", "total"),
}
"""Our activities, in the timers of mlagents-learn."""
_log = logging.getLogger(__name__)


class SummaryPoint(NamedTuple):
    """One summary of a behavior, as its TensorBoard file has it."""

    step: int
    time: float
    values: dict[str, float]
    steps_per_s: float | None
    """Since the summary before it. None for the first after a start or a resume."""


class RecordedFailure(NamedTuple):
    """One exit of a simulator or of the trainer, as events.jsonl has it."""

    time: float
    worker_id: int | None
    outcome: str
    cause: Cause


@dataclass(frozen=True)
class RunHistory:
    """All that the report shows of one run."""

    name: str
    curves: dict[str, list[SummaryPoint]]
    """By behavior."""
    failures: list[RecordedFailure]
    seconds: dict[str, float]
    """Since the latest start or resume, by activity."""
    settings: dict[str, str]
    ended: str | None
    findings: list[tuple[int, Finding]]
    """Each with the step at which it was first made."""


def read_history(run: Path, name: str) -> RunHistory:
    logs = run / LOG_FOLDER
    ended = _section(_json(logs / STATUS_FILE), "metadata", "ended").get("reason")
    failures, findings = _events(logs / EVENTS_FILE)
    return RunHistory(
        name,
        read_curves(run),
        failures,
        _seconds(_section(_json(logs / TIMERS_FILE), "children")),
        _settings(run / CONFIGURATION_FILE),
        ended if isinstance(ended, str) else None,
        findings,
    )


def read_curves(run: Path) -> dict[str, list[SummaryPoint]]:
    """Returns the summaries of each behavior, by the name of its folder."""
    folders = sorted({file.parent for file in run.glob("*/events.out.tfevents.*")})
    return {folder.name: points for folder in folders if (points := _points(folder))}


@contextlib.contextmanager
def _left_out_if_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        return
    except UnreadableFile as error:
        _log.warning("%s is left out, as it cannot be read: %s", path, error)


def _json(path: Path) -> dict[str, Any]:
    with _left_out_if_unreadable(path):
        return read_json_object(path)
    return {}


def _section(content: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def _seconds(timers: Mapping[str, Any]) -> dict[str, float]:
    totals = {key: _section(timers, key).get("total") for key in list(timers)[:_MOST_ACTIVITIES]}
    if _THEIR_ROOT in timers:
        totals = {name: _their_seconds(timers, *key) for name, key in _THEIR_TIMERS.items()}
    return {
        key[:_LONGEST_NAME]: total
        for key, total in totals.items()
        if isinstance(total, float) and 0 < total < _MOST_SECONDS
    }


def _their_seconds(timers: Mapping[str, Any], name: str, field: str, depth: int = 0) -> float:
    """Adds up a timer of mlagents-learn, wherever in the tree it is."""
    if isinstance(own := _section(timers, name).get(field), float):
        return own
    inner = [_section(timers, key, "children") for key in timers if depth < _DEEPEST_TIMER]
    return sum((_their_seconds(each, name, field, depth + 1) for each in inner), 0.0)


def _settings(path: Path) -> dict[str, str]:
    """By dotted key. It is parsed as any config is, with the same limits, but not validated."""
    with _left_out_if_unreadable(path), reading(path, MAX_BYTES):
        report = ConfigReport(path.name)
        try:
            document = parse(read_text(path, report), report)
        except SettingsError as error:
            raise UnreadableFile(str(error).partition("\n")[0]) from error
        if not isinstance(document, MappingNode):
            raise UnreadableFile("it holds no settings")
        return dict(_flattened(document))
    return {}


def _flattened(node: Node, path: str = "") -> Iterator[tuple[str, str]]:
    inner: Mapping[Any, Node]
    if isinstance(node, MappingNode):
        inner = node.value
    elif isinstance(node, SequenceNode) and any(
        isinstance(item, MappingNode) for item in node.value
    ):
        inner = dict(enumerate(node.value))
    else:
        yield path, _as_text(node)
        return
    for key, value in inner.items():
        yield from _flattened(value, (f"{path}.{key}" if path else str(key))[:_LONGEST_NAME])


def _as_text(node: Node) -> str:
    if isinstance(node, SequenceNode):
        return f"[{', '.join(map(_as_text, node.value))}]"
    if isinstance(node, MappingNode):
        return "{...}"
    if isinstance(node, ScalarNode) and not node.style:
        with contextlib.suppress(ValueError):  # mlagents-learn writes 1e-05 as 1.0e-05.
            return json.dumps(json.loads("null" if is_null(node) else node.value))
    return str(node.value)


def _points(folder: Path) -> list[SummaryPoint]:
    points: list[SummaryPoint] = []
    sessions = filter(None, map(_read_event_file, folder.glob("events.out.*")))
    for session in sorted(sessions, key=lambda session: session[0].time):
        # What came after the checkpoint that this leg resumed did not last.
        points = [point for point in points if point.step < session[0].step] + session
    return points


def _read_event_file(file: Path) -> list[SummaryPoint]:
    points: list[SummaryPoint] = []
    with _left_out_if_unreadable(file), reading(file, LARGEST_EVENT_LOG):
        unread = file.stat().st_size
        for record in RawEventFileLoader(str(file.absolute())).Load():
            unread -= len(record) + _RECORD_FRAME_BYTES
            _note_event(Event.FromString(record), points)
        if unread > 0:
            _log.warning("%s is damaged or cut off: its last %d bytes are left out.", file, unread)
    return points


def _note_event(event: Event, points: list[SummaryPoint]) -> None:
    for value in event.summary.value if 0 <= event.wall_time < _MOST_SECONDS else ():
        if not value.HasField("simple_value"):
            continue
        if not points or points[-1].step != event.step:
            seconds = event.wall_time - points[-1].time if points else 0
            rate = (event.step - points[-1].step) / seconds if seconds > 1e-9 else None
            points.append(SummaryPoint(event.step, event.wall_time, {}, rate))
        if math.isfinite(value.simple_value) and len(points[-1].values) < _MOST_TAGS_IN_A_SUMMARY:
            points[-1].values[sys.intern(value.tag[:_LONGEST_NAME])] = value.simple_value


def _events(path: Path) -> tuple[list[RecordedFailure], list[tuple[int, Finding]]]:
    failures, damaged = [], 0
    findings: dict[tuple[str, str, str], tuple[int, Finding]] = {}
    with _left_out_if_unreadable(path):
        for event in read_json_lines(path):
            kind = event and event.get("kind")
            if event and kind == "ENV_EXITED" and (failure := _failure(event)):
                failures.append(failure)
            elif event and kind == FINDING and (found := _finding(event)):
                findings.setdefault((found[1].behavior, found[1].code, found[1].subject), found)
            elif not event or kind in ("ENV_EXITED", FINDING):
                damaged += 1
    if damaged:
        _log.warning("%s has damaged lines (%d), which are left out.", path, damaged)
    return failures, [*findings.values()]


def _finding(event: Mapping[str, Any]) -> tuple[int, Finding] | None:
    with contextlib.suppress(ValueError):
        if isinstance(step := event.get("step"), int):
            return step, _FINDING.validate_python(event.get("finding"))
    return None


def _failure(event: Mapping[str, Any]) -> RecordedFailure | None:
    match event:
        case {
            "time": int() | float() as time,
            "worker_id": int() | None as worker_id,
            "outcome": str(outcome),
            "cause": cause,
        } if 0 <= time < _MOST_SECONDS:
            with contextlib.suppress(ValueError):
                return RecordedFailure(time, worker_id, outcome, _CAUSE.validate_python(cause))
    return None
