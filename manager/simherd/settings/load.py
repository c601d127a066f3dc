"""Loads validated settings from a config and its overrides, and writes them back as YAML."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from simherd.files import run_holding
from simherd.settings.document import node_of, parse, read_text
from simherd.settings.hints import KeyHints, advise
from simherd.settings.plugins import encoder_argument_problems
from simherd.settings.precedence import (
    apply_assignments,
    keep_from_recipe,
    merge_layers,
    settle_start,
)
from simherd.settings.reader import read_values
from simherd.settings.repairs import is_safe_unquoted
from simherd.settings.report import ConfigReport, Place, shorten
from simherd.settings.run import RunSettings
from simherd.settings.section import Conflict, KeyPath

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
    """Validated settings, with the warnings that reading them gave."""

    settings: RunSettings
    warnings: list[str]


def load_settings(
    config: Path | Mapping[str, Any] | None,
    overrides: Mapping[str, Any] = MappingProxyType({}),
    assignments: Sequence[str] = (),
) -> LoadedSettings:
    """Resolves `config`, with `--set`'s `assignments` on top, and flags on top of those.

    `overrides` are the flags, such as {"env_settings.num_envs": 4}. Without a config,
    `default_settings` holds the defaults. Raises `SettingsError`, with a line for each problem.
    """
    report = ConfigReport("config" if isinstance(config, Mapping) else str(config or ""))
    if config is None:
        text, document = "", node_of({"default_settings": {}}, Place(""))
    else:
        text, document = _parse_config(config, report)
    if isinstance(document, MappingNode):
        document = apply_assignments(document, assignments, report)
    hints = KeyHints("\n".join([text, *assignments]))
    from_file = read_values(document, hints, report, stored_in=run_holding(config))
    values = merge_layers(from_file, overrides, report)
    settings = settle_start(_validate(values, report), overrides, report)
    if settings.simherd.recipe != "none" or settings.may_resume:
        settings = keep_from_recipe(settings, assignments)
    for path, message in advise(settings, values):
        report.warn(report.place_of(path), message)
    return LoadedSettings(settings, report.warnings)


def _parse_config(config: Path | Mapping[str, Any], report: ConfigReport) -> tuple[str, Node]:
    if isinstance(config, Mapping):
        text = as_yaml(config, indent=1)
    else:
        text = read_text(Path(config), report)
    document = parse(text, report)
    if document is None:
        report.stop(
            Place(report.source, 1),
            "is empty, or all comments. Add `behaviors:`, or name no file to use the defaults",
        )
    return text, document


def as_yaml(value: Any, indent: int | None = None) -> str:
    """Writes Python's values as YAML, to be checked like a file. Paths and NumPy's types work."""
    return json.dumps(_with_named_keys(value), indent=indent, ensure_ascii=False, default=_plain)


def _with_named_keys(value: Any) -> Any:
    """A reward signal's class may stand as a key, where JSON takes only text and numbers."""
    if not isinstance(value, Mapping):
        return value
    return {
        _plain(key) if isinstance(key, type) else key: _with_named_keys(each)
        for key, each in value.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, type):  # A plug-in.
        return f"{value.__module__}:{value.__qualname__}"
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _validate(values: dict[str, Any], report: ConfigReport) -> RunSettings:
    try:
        settings = RunSettings.model_validate(values)
    except ValidationError as failure:
        for error in failure.errors(include_url=False):
            _report_error(error, report)
        report.raise_errors()
        raise
    behaviors: dict[KeyPath, Any] = {("default_settings",): settings.default_settings}
    behaviors |= {("behaviors", name): each for name, each in settings.behaviors.items()}
    for path, behavior in behaviors.items():
        for block, network in behavior.networks.items() if behavior else ():
            for keys, message in encoder_argument_problems(network):
                if not report.was_refused((*path, *block, "encoder")):
                    report.error(report.place_of((*path, *block, *keys)), message)
    report.raise_errors()
    return settings


def _report_error(error: Mapping[str, Any], report: ConfigReport) -> None:
    """Reports one of pydantic's errors at the line or flag that set the value."""
    path, context = error["loc"], error.get("ctx", {})
    if error["type"] == "too_short" and error["input"]:
        return  # The list is short only because items failed, and those have their own errors.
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
    if not report.was_refused(path):
        report.error(report.place_of(path), message)


class _Representer(RoundTripRepresenter):
    """Spells out `null`, where the default leaves the value empty."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def dump_yaml(settings: RunSettings) -> str:
    """ASCII text that `load_settings` reads back to equal settings."""
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.allow_unicode = False
    yaml.width = 1_000_000  # A folded path is hard to read and to search for.
    text = io.StringIO()
    yaml.dump(_quote_text(_without_open_choices(settings)), text)
    return text.getvalue()


def _without_open_choices(settings: RunSettings) -> dict[str, Any]:
    """The recipe chooses `threaded` only if the file does not, so its default is not written."""
    data = settings.to_dict()
    if settings.simherd.recipe != "none":
        entries = [(each, data["behaviors"][name]) for name, each in settings.behaviors.items()]
        for entry, written in (*entries, (settings.default_settings, data["default_settings"])):
            if entry and "threaded" not in entry.model_fields_set:
                del written["threaded"]
    return data


def _quote_text(value: Any) -> Any:
    """Quotes what a YAML 1.1 reader, or ours, would take for something else: `no`, `None`."""
    if isinstance(value, dict):
        return {_quote_text(key): _quote_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quote_text(item) for item in value]
    if isinstance(value, str) and not is_safe_unquoted(value):
        return DoubleQuotedScalarString(value)
    return value
