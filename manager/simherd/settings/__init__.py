"""The YAML and the flags as one validated, frozen model.

Names load on first use, so that `simherd.settings.flags` costs only argparse.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simherd.settings.behavior import BehaviorSettings, NetworkSettings
    from simherd.settings.hyperparameters import PPOHyperparameters, SACHyperparameters
    from simherd.settings.load import LoadedSettings, dump_yaml, load_settings
    from simherd.settings.run import RunSettings

__all__ = [
    "BehaviorSettings",
    "LoadedSettings",
    "NetworkSettings",
    "PPOHyperparameters",
    "RunSettings",
    "SACHyperparameters",
    "dump_yaml",
    "load_settings",
]

_MODULE_OF = {
    "BehaviorSettings": "behavior",
    "LoadedSettings": "load",
    "NetworkSettings": "behavior",
    "PPOHyperparameters": "hyperparameters",
    "RunSettings": "run",
    "SACHyperparameters": "hyperparameters",
    "dump_yaml": "load",
    "load_settings": "load",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
