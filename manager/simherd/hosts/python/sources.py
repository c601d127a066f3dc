"""Functions that build environments, as sources for a herd."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from simherd.diagnosis.evidence import Finding
from simherd.errors import UsageError
from simherd.herd.source import HostPlan, Mailbox, Source
from simherd.hosts.agent_codec import AgentCodec
from simherd.hosts.python.pickling import Unpicklable, pickle_anything

_HOST = "simherd.hosts.python.host:PythonHost"


@dataclass(frozen=True)
class PythonSettings:
    factories: Sequence[bytes | Callable[[], Any]]
    """Pickled, unless the host runs in this process."""
    registrations: Sequence[bytes]
    """Gymnasium's registry, to which the user's script may have added. Workers do not run it."""
    serves_requests: bool
    """For the vector adapters, a Gymnasium environment is passed through, not made an agent."""


@dataclass(frozen=True)
class PythonSource:
    settings: PythonSettings
    in_process: bool
    side_channels: Sequence[Mailbox] = ()

    def _plan(self) -> HostPlan:
        return HostPlan(_HOST, self.settings, in_process=self.in_process)

    def _new_codec(self) -> AgentCodec:
        return AgentCodec()


def as_sources(
    given: Sequence[object], envs_per_worker: int, in_process: bool, serves_requests: bool
) -> list[Source]:
    """One source for each worker. Raises a `Finding` for a function that cannot work."""
    if not isinstance(envs_per_worker, int) or envs_per_worker < 1:
        raise UsageError(f"envs_per_worker must be 1 or more, not {envs_per_worker!r}.")
    if (in_process or envs_per_worker > 1) and any(map(_is_source, given)):
        option = "in_process" if in_process else "envs_per_worker"
        raise UsageError(f"{option} is for Python environments; Unity needs a worker each.")

    pickled: dict[int, bytes] = {}
    registrations = functools.cache(lambda: [] if in_process else _registrations())

    def prepared(factory: Any) -> bytes | Callable[[], Any]:
        _require_factory(factory)
        if not in_process and id(factory) not in pickled:
            pickled[id(factory)] = _pickled(factory)
        return pickled.get(id(factory), factory)

    sources: list[Source] = []
    for start in range(0, len(given), envs_per_worker):
        group = given[start : start + envs_per_worker]
        if _is_source(group[0]):
            sources.append(group[0])
        else:
            settings = PythonSettings([*map(prepared, group)], registrations(), serves_requests)
            sources.append(PythonSource(settings, in_process))
    return sources


def name_of(factory: object) -> str:
    if isinstance(factory, functools.partial):
        return name_of(factory.func)
    return str(getattr(factory, "__name__", type(factory).__name__))


def _is_source(given: object) -> TypeGuard[Source]:
    return isinstance(given, Source) and not isinstance(given, type)


def _require_factory(factory: Any) -> None:
    if not isinstance(factory, type) and hasattr(factory, "step") and hasattr(factory, "reset"):
        raise Finding(
            "factory-not-callable",
            f"A built environment ({type(factory).__name__}) was passed in place of a function "
            "that builds one.",
        )
    if not callable(factory):
        raise UsageError(
            f"{factory!r} is no source. Give a UnityPlayer, a UnityEditor, or a function that "
            'returns an environment: [UnityPlayer("Build/Game")] * 4, or '
            '[lambda: gymnasium.make("CartPole-v1")] * 4.'
        )
    try:
        signature = inspect.signature(factory, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Native callables may have none.
    try:
        signature.bind()
    except TypeError as error:
        raise Finding(
            "factory-not-callable",
            f"{name_of(factory)} cannot be called without arguments: {error}.",
            f"Bind them first: functools.partial({name_of(factory)}, ...).",
        ) from None


def _pickled(factory: object) -> bytes:
    try:
        return pickle_anything(factory, name_of(factory))
    except Unpicklable as error:
        raise Finding(
            "factory-unpicklable", f"The function cannot be sent to a worker: {error}."
        ) from None


def _registrations() -> list[bytes]:
    specs = []
    for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        # If it is needed, `make` says that it is missing.
        with contextlib.suppress(Unpicklable, AttributeError):
            specs.append(pickle_anything(_without_main(spec), spec.id))
    return specs


def _without_main(spec: Any) -> Any:
    """A worker has another `__main__`, so it needs the entry point itself, not its name."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        entry_point = pkgutil.resolve_name(spec.entry_point)
        spec = copy.copy(spec)
        spec.entry_point = entry_point
    return spec
