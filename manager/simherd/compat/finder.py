"""The import hook that gives ML-Agents' module names their counterparts in simherd."""

from __future__ import annotations

import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Sequence
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import mlagents_envs
from mlagents_envs.base_env import ActionSpec

from simherd.compat import messages
from simherd.compat.modules import KEPT, SOURCES, advice_for

VERSION = "1.1.0"
_REGISTRY = "mlagents_envs.registry.unity_env_registry"
_EXAMPLES = f"https://storage.googleapis.com/mlagents-test-environments/{VERSION}/manifest.yaml"

max_restarts = 0
"""How often each `UnityEnvironment` replaces its simulator, unless the script says otherwise."""


class NoCounterpart(ImportError):
    """A part of ML-Agents that simherd does not have. The message says what to use."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no counterpart in simherd. {advice_for(name)}")


class _TextLoader(InspectLoader):
    """Makes a module from a piece of source, so that `-m` can run it too."""

    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source

    def is_package(self, fullname: str) -> bool:
        return any(name.startswith(f"{fullname}.") for name in SOURCES)


class _Finder(MetaPathFinder):
    """Serves the counterparts, and leaves to Python those modules of mlagents-envs that work."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in ("mlagents", "mlagents_envs"):
            return None
        source = SOURCES.get(fullname)
        if source is None and fullname.startswith(KEPT):
            source = _amended_source(fullname, path)
            if source is None:
                return None
        elif source is None:
            raise NoCounterpart(fullname)
        return importlib.util.spec_from_loader(fullname, _TextLoader(source))


def _amended_source(name: str, path: Sequence[str] | None) -> str | None:
    """Returns the source of an installed module that needs a change, or None."""
    spec = PathFinder.find_spec(name, path)
    if not (spec and (name == _REGISTRY or name.endswith("_pb2"))):
        return None
    source: str = spec.loader.get_source(name)  # type: ignore[union-attr]
    if name == _REGISTRY:
        return source.replace(_EXAMPLES.replace(VERSION, "1.0.0"), _EXAMPLES)
    return messages.regenerated(source)


class _Handover:
    """Unpickling this installs the hook in a child of `multiprocessing`, before its script runs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_over, (max_restarts,)


def _take_over(restarts: int) -> None:
    global max_restarts
    max_restarts = restarts


def install() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    # An import that failed before, as in a notebook's earlier cell, has left some of these behind.
    for name in [*sys.modules]:
        if name in SOURCES or name.startswith(("mlagents_envs.side_channel", "mlagents.")):
            del sys.modules[name]
    for name in ("environment", "side_channel"):
        vars(mlagents_envs).pop(name, None)
    sys.meta_path.insert(0, _Finder())
    vars(mlagents_envs).update(__version__=VERSION, __release_tag__="release_22")
    ActionSpec.create_hybrid = staticmethod(ActionSpec)  # type: ignore[attr-defined]

    describe_parent = multiprocessing.spawn.get_preparation_data

    def with_handover(name: str) -> dict[str, Any]:
        return describe_parent(name) | {"simherd.compat": _Handover()}

    multiprocessing.spawn.get_preparation_data = with_handover
