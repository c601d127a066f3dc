"""What a run's folder says happened. It may be damaged, unfinished, or from mlagents-learn."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from simherd.cause import Cause
from simherd.files import CONFIGURATION_FILE, EVENTS_FILE, LOG_FOLDER, STATUS_FILE, TIMERS_FILE
from simherd.reporting.stats import ELO, GROUP_REWARD, REWARD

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


class Point(NamedTuple):
    """One summary."""

    step: int
    time: float
    values: dict[str, float]
    steps_per_s: float | None
    """Since the summary before it. None for the first after a start or a resume."""


class Failure(NamedTuple):
    time: float
    worker_id: int | None
    outcome: str
    cause: Cause


@dataclass(frozen=True)
class History:
    name: str
    curves: dict[str, list[Point]]
    """By behavior."""
    failures: list[Failure]
    seconds: dict[str, float]
    """Since the latest start or resume, by activity."""
    settings: dict[str, str]
    ended: str | None


def read_history(run: Path, name: str) -> History:
    logs = run / LOG_FOLDER
    folders = sorted({file.parent for file in run.glob("*/events.out.tfevents.*")})
    ended = _section(_read(logs / STATUS_FILE, json.loads), "metadata", "ended")
    return History(
        name,
        {folder.name: points for folder in folders if (points := _points(folder))},
        list(_failures(logs / EVENTS_FILE)),
        _seconds(_section(_read(logs / TIMERS_FILE, json.loads), "children")),
        dict(_flattened(_section(_read(run / CONFIGURATION_FILE, YAML(typ="safe").load)))),
        ended.get("reason"),
    )


def _read(path: Path, parse: Any) -> Any:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, YAMLError) as error:
        _log.warning(
            "%s is left out, as it cannot be read: %s", path, str(error).partition("\n")[0]
        )
        return None


def _section(content: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def _seconds(timers: Mapping[str, Any]) -> dict[str, float]:
    totals = {key: _section(timers, key).get("total") for key in timers}
    if _THEIR_ROOT in timers:
        totals = {name: _their_seconds(timers, *key) for name, key in _THEIR_TIMERS.items()}
    return {key: total for key, total in totals.items() if isinstance(total, float) and total > 0}


def _their_seconds(timers: Mapping[str, Any], name: str, field: str) -> float:
    """Wherever in the tree that timer is."""
    own = _section(timers, name).get(field)
    inner = (_their_seconds(_section(timers, key, "children"), name, field) for key in timers)
    return own if isinstance(own, float) else sum(inner, 0.0)


def _flattened(content: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(content, list) and any(isinstance(item, dict) for item in content):
        content = dict(enumerate(content))
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _flattened(value, f"{path}.{key}" if path else str(key))
    else:
        is_text = isinstance(content, str)
        yield path, content if is_text else json.dumps(content, default=str, ensure_ascii=False)


def _points(folder: Path) -> list[Point]:
    points: list[Point] = []
    for leg in sorted(
        filter(None, map(_leg, folder.glob("events.out.*"))), key=lambda p: p[0].time
    ):
        # What came after the checkpoint that this leg resumed did not last.
        points = [point for point in points if point.step < leg[0].step] + leg
    return points


def _leg(file: Path) -> list[Point]:
    points: list[Point] = []
    for event in LegacyEventFileLoader(str(file)).Load():
        for value in event.summary.value:
            if not value.HasField("simple_value"):
                continue
            if not points or points[-1].step != event.step:
                seconds = event.wall_time - points[-1].time if points else 0
                rate = (event.step - points[-1].step) / seconds if seconds > 0 else None
                points.append(Point(event.step, event.wall_time, {}, rate))
            if value.tag in (REWARD, GROUP_REWARD, ELO):
                points[-1].values[value.tag] = value.simple_value
    return points


def _failures(path: Path) -> Iterator[Failure]:
    for line in _read(path, bytes.splitlines) or ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill may tear the last.
            if (event := json.loads(line))["kind"] == "ENV_EXITED":
                cause = Cause.from_dict(event["cause"])
                yield Failure(float(event["time"]), event["worker_id"], event["outcome"], cause)
