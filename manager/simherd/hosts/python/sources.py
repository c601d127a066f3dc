"""Functions that build environments, as sources for a herd."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from simherd.diagnosis.evidence import Finding
from simherd.errors import UsageError
from simherd.herd.source import HostPlan, Mailbox, Source
from simherd.hosts.agent_codec import AgentCodec
from simherd.hosts.python.env_kinds import is_built_env, refuse_other_interfaces
from simherd.hosts.python.pickling import Unpicklable, pickle_anything
from simherd.hosts.python.sharing import Lent, authentication_key

_HOST = "simherd.hosts.python.host:PythonHost"


class TrainingFactory:
    """A function that builds an environment for training, under the name that the user gave.

    The trainer knows an agent by its id within a behavior, while a `BaseEnv` may number each team
    from 0. So the teams of these environments get distinct ids.
    """

    def __init__(self, name: str, build: Callable[[], Any]) -> None:
        self.__name__ = name
        self._build = build

    def __call__(self) -> Any:
        return self._build()


@dataclass(frozen=True)
class PythonSettings:
    """What a worker needs to build its environments."""

    factories: Sequence[bytes | Callable[[], Any]]
    """Pickled, unless the host runs in this process."""
    registrations: Sequence[bytes]
    """Gymnasium's registry, to which the user's script may have added. Workers do not run it."""
    serves_requests: bool
    """For the vector adapters, a Gymnasium environment is passed through, not made an agent."""
    separates_teams: bool
    """Whether the teams of a behavior get distinct agent ids."""
    authentication_key: bytes = field(repr=False)
    """Of `multiprocessing`. It is a secret, so it travels only over the worker's socket."""


@dataclass(frozen=True)
class PythonSource:
    """The environments of one worker, as a source for a herd."""

    settings: PythonSettings
    in_process: bool
    originals: Sequence[object]
    """The user's functions. A shared object that one has captured lives only as long as it does."""
    lent: Lent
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
    lent: Lent = {}
    registrations = functools.cache(lambda: [] if in_process else _registrations(lent))

    def prepared(factory: Any) -> bytes | Callable[[], Any]:
        _require_factory(factory)
        if not in_process and id(factory) not in pickled:
            pickled[id(factory)] = _pickled(factory, lent)
        return pickled.get(id(factory), factory)

    sources: list[Source] = []
    for start in range(0, len(given), envs_per_worker):
        group = given[start : start + envs_per_worker]
        if _is_source(group[0]):
            sources.append(group[0])
        else:
            settings = PythonSettings(
                factories=[*map(prepared, group)],
                registrations=registrations(),
                serves_requests=serves_requests,
                separates_teams=isinstance(group[0], TrainingFactory),
                authentication_key=authentication_key(),
            )
            sources.append(PythonSource(settings, in_process, originals=group, lent=lent))
    return sources


def name_of(factory: object) -> str:
    if isinstance(factory, functools.partial):
        return name_of(factory.func)
    return str(getattr(factory, "__name__", type(factory).__name__))


def require_no_arguments(factory: Callable[..., Any], fix: str) -> None:
    try:
        signature = inspect.signature(factory, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Native callables may have none.
    try:
        signature.bind()
    except TypeError as error:
        summary = f"{name_of(factory)} cannot be called without arguments: {error}."
        raise Finding("factory-not-callable", summary, fix) from None


def _is_source(given: object) -> TypeGuard[Source]:
    return isinstance(given, Source) and not isinstance(given, type)


def _require_factory(factory: Any) -> None:
    if is_built_env(factory):
        refuse_other_interfaces(factory, "The source is")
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
    require_no_arguments(factory, f"Bind them first: functools.partial({name_of(factory)}, ...).")


def _pickled(factory: object, lent: Lent) -> bytes:
    try:
        return pickle_anything(factory, name_of(factory), lent)
    except Unpicklable as error:
        raise Finding(
            "factory-unpicklable", f"The function cannot be sent to a worker: {error}.", error.fix
        ) from None


def _registrations(lent: Lent) -> list[bytes]:
    specs = []
    for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        # If it is needed, `make` says that it is missing.
        with contextlib.suppress(Unpicklable, AttributeError):
            specs.append(pickle_anything(_without_main(spec), spec.id, lent))
    return specs


def _without_main(spec: Any) -> Any:
    """A worker has another `__main__`, so it needs the entry point itself, not its name."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        entry_point = pkgutil.resolve_name(spec.entry_point)
        spec = copy.copy(spec)
        spec.entry_point = entry_point
    return spec
