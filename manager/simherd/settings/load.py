"""From a config file and overrides to validated settings."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import ValidationError

from simherd.settings.advice import advise
from simherd.settings.assignments import assign
from simherd.settings.findings import Findings, Place, shorten
from simherd.settings.layers import combine
from simherd.settings.reader import read_values
from simherd.settings.run import RunSettings
from simherd.settings.section import Conflict
from simherd.settings.start import settle_start
from simherd.settings.text import read_text
from simherd.settings.tree import Block, Node, parse

_REQUIREMENTS = {
    "greater_than_equal": "must be at least {ge:.10g}",
    "less_than_equal": "must be at most {le:.10g}",
    "greater_than": "must be more than {gt:.10g}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "literal_error": "must be {expected}",
    "finite_number": "must be finite",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}


@dataclass(frozen=True)
class LoadedSettings:
    settings: RunSettings
    warnings: list[str]


def load_settings(
    config: Path | Mapping[str, Any] | None,
    overrides: Mapping[str, Any] = MappingProxyType({}),
    assignments: Sequence[str] = (),
) -> LoadedSettings:
    """Resolves `config`, with `--set`'s `assignments` on top, and flags on top of those.

    `overrides` are the flags, such as {"env_settings.num_envs": 4}. Without a config,
    `default_settings` holds PPO's defaults. Raises `SettingsError`, with a line for each problem.
    """
    findings = Findings("config" if isinstance(config, Mapping) else str(config or ""))
    document = _document(config, findings)
    if isinstance(document, Block):
        document = assign(document, assignments, findings)
    from_file = read_values(document, findings)
    values = combine(from_file, overrides, findings)
    settings = settle_start(_validate(values, findings), overrides, findings)
    for path, message in advise(settings, values):
        findings.warn(findings.place_of(path), message)
    return LoadedSettings(settings, findings.warnings)


def _document(config: Path | Mapping[str, Any] | None, findings: Findings) -> Node:
    if config is None:
        return Block(Place(""), {"default_settings": Block(Place(""))})
    text = (
        as_yaml(config, indent=1)
        if isinstance(config, Mapping)
        else read_text(Path(config), findings)
    )
    document = parse(text, findings)
    if document is None:
        findings.stop(
            Place(findings.source, 1),
            "is empty, or all comments. Add `behaviors:`, or name no file to use the defaults",
        )
    return document


def as_yaml(value: Any, indent: int | None = None) -> str:
    """Python's values, with paths and NumPy's numbers, so that they are checked like a file's."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _validate(values: dict[str, Any], findings: Findings) -> RunSettings:
    try:
        settings = RunSettings.model_validate(values)
    except ValidationError as failure:
        for error in failure.errors(include_url=False):
            _report(error, findings)
        findings.raise_errors()
        raise
    findings.raise_errors()
    return settings


def _report(error: Mapping[str, Any], findings: Findings) -> None:
    path, context = error["loc"], error.get("ctx", {})
    if error["type"] == "too_short" and error["input"]:
        return  # Short only of the items that failed, and those have errors of their own.
    if isinstance(conflict := context.get("error"), Conflict):
        path, message = path + conflict.path, str(conflict)
    elif error["type"] == "missing":
        message = "is required. Add it"
    elif error["type"] == "extra_forbidden":
        message = "there is no such setting"
    elif requirement := _REQUIREMENTS.get(error["type"]):
        message = f"is {shorten(repr(error['input']))}, but {requirement.format(**context)}"
    else:
        message = f"cannot be {shorten(repr(error['input']))}. {error['msg']}"
    if not findings.was_refused(path):
        findings.error(findings.place_of(path), message)
