"""Precedence: flags over a behavior's entry, over `default_settings`, over the defaults."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from simherd.settings.findings import Findings, Place
from simherd.settings.flags import DETERMINISTIC, FLAG_FOR_PATH
from simherd.settings.hyperparameters import HYPERPARAMETERS

Values = dict[str, Any]


def combine(from_file: Values, overrides: Mapping[str, Any], findings: Findings) -> Values:
    values = from_file
    for path, value in overrides.items():
        keys = tuple(path.split("."))
        flag = FLAG_FOR_PATH.get(path)
        findings.places[keys] = Place(flag.option if flag else path)
        if path != DETERMINISTIC:
            nested = _as_typed(value)
            for key in reversed(keys):
                nested = {key: nested}
            values = _merge(values, nested)

    on_top = {}
    if DETERMINISTIC in overrides:
        on_top = {"network_settings": {"deterministic": overrides[DETERMINISTIC]}}
    defaults = values.get("default_settings")
    behaviors = {
        name: _merge(_inherit(own, defaults, name, findings), on_top)
        for name, own in values.get("behaviors", {}).items()
    }
    if defaults is not None:
        defaults = _merge(defaults, on_top)
    return values | {"default_settings": defaults, "behaviors": behaviors}


def _as_typed(value: Any) -> Any:
    """From Python, a flag may hold a path, and `env_args` paths and numbers."""
    if isinstance(value, list | tuple):
        return [str(word) if isinstance(word, int | float) else _as_typed(word) for word in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _merge(under: Values, over: Values) -> Values:
    merged = under | over
    for key in under.keys() & over.keys():
        if isinstance(under[key], dict) and isinstance(over[key], dict):
            merged[key] = _merge(under[key], over[key])
    return merged


def _inherit(own: Values, defaults: Values | None, name: str, findings: Findings) -> Values:
    if own.get("hyperparameters") and "trainer_type" not in own and defaults is None:
        findings.warn(findings.place_of(("behaviors", name)), "has no trainer_type, so it is ppo")
    if defaults is None:
        return own

    inherited: Values = {"reward_signals": {"extrinsic": {}}} | defaults
    hyperparameters = defaults.get("hyperparameters", {})
    if model := HYPERPARAMETERS.get(own.get("trainer_type", "")):
        # The defaults may be written for another trainer type.
        inherited["hyperparameters"] = {
            key: value for key, value in hyperparameters.items() if key in model.model_fields
        }
    merged = _merge(inherited, own)

    schedule = own.get("hyperparameters", {}).get("learning_rate_schedule")
    if schedule and merged.get("trainer_type") != "sac":
        default_schedule = hyperparameters.get("learning_rate_schedule", "linear")
        followers = sorted({"beta_schedule", "epsilon_schedule"} - merged["hyperparameters"].keys())
        if followers and schedule != default_schedule:
            findings.warn(
                findings.place_of(("behaviors", name, "hyperparameters", "learning_rate_schedule")),
                f"also makes {' and '.join(followers)} {schedule}, where mlagents-learn keeps "
                f"default_settings' {default_schedule}. Set each one to choose",
            )
    return merged
