"""A supervised herd of simulators, and a trainer for Unity ML-Agents projects.

Names load on first use, so that importing the package costs nothing and changes nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from simherd.version import __version__

if TYPE_CHECKING:
    from mlagents_envs.base_env import ActionTuple

    from simherd.adapters.unity_env import UnityEnv
    from simherd.api import RunResult, train
    from simherd.cause import Cause
    from simherd.errors import (
        ActionError,
        EnvExitedError,
        ExportError,
        RunError,
        SettingsError,
        SideChannelError,
        SimherdError,
        UsageError,
    )
    from simherd.exporting.api import export_onnx
    from simherd.herd.events import Event, EventKind, Outcome
    from simherd.herd.manager import EnvManager
    from simherd.loaded_policy import LoadedPolicy, load_policy
    from simherd.reporting.stats import Summary
    from simherd.training.stop import StopRequest
    from simherd.unity.sources import UnityEditor, UnityListener, UnityPlayer

__all__ = [
    "ActionError",
    "ActionTuple",
    "Cause",
    "EnvExitedError",
    "EnvManager",
    "Event",
    "EventKind",
    "ExportError",
    "LoadedPolicy",
    "Outcome",
    "RunError",
    "RunResult",
    "SettingsError",
    "SideChannelError",
    "SimherdError",
    "StopRequest",
    "Summary",
    "UnityEditor",
    "UnityEnv",
    "UnityListener",
    "UnityPlayer",
    "UsageError",
    "__version__",
    "export_onnx",
    "load_policy",
    "train",
]

_HOMES = {
    "ActionError": "simherd.errors",
    "ActionTuple": "mlagents_envs.base_env",
    "Cause": "simherd.cause",
    "EnvExitedError": "simherd.errors",
    "EnvManager": "simherd.herd.manager",
    "Event": "simherd.herd.events",
    "EventKind": "simherd.herd.events",
    "ExportError": "simherd.errors",
    "LoadedPolicy": "simherd.loaded_policy",
    "Outcome": "simherd.herd.events",
    "RunError": "simherd.errors",
    "RunResult": "simherd.api",
    "SettingsError": "simherd.errors",
    "SideChannelError": "simherd.errors",
    "SimherdError": "simherd.errors",
    "StopRequest": "simherd.training.stop",
    "Summary": "simherd.reporting.stats",
    "UnityEditor": "simherd.unity.sources",
    "UnityEnv": "simherd.adapters.unity_env",
    "UnityListener": "simherd.unity.sources",
    "UnityPlayer": "simherd.unity.sources",
    "UsageError": "simherd.errors",
    "export_onnx": "simherd.exporting.api",
    "load_policy": "simherd.loaded_policy",
    "train": "simherd.api",
}


def __getattr__(name: str) -> object:
    if name in ("plugins", "side_channels"):
        return importlib.import_module(f"simherd.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'simherd' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
