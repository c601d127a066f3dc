"""Turns functions that build environments into sources for a herd, and checks what they build.

Other libraries' classes are recognised by name, so that a worker imports none of those libraries.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from simherd.agent_codec import AgentCodec
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import UsageError
from simherd.herd.source import HostPlan, SideChannelLike, Source
from simherd.python_envs.pickling import Unpicklable, pickle_anything
from simherd.python_envs.shared_objects import Exported, authentication_key

if TYPE_CHECKING:
    from simherd.recording.recorder import RequestTranslator

_HOST = "simherd.python_envs.host:PythonHost"
_MOST_RECORDED_CODE = 1 << 20


class TrainingFactory:
    """A function that builds an environment for training, under the name that the user gave.

    The trainer knows an agent by its id within a behavior, while a `BaseEnv` may number each team
    from 0. So the teams of these environments get distinct ids.
    """

    def __init__(self, name: str, build: Callable[[], Any], folder: str | None) -> None:
        """`folder` is where the name can be imported, or None if it cannot."""
        self.__name__ = name
        self.folder = folder
        self._build = build

    def __call__(self) -> Any:
        return self._build()


@dataclass(frozen=True)
class PythonSettings:
    """Holds what a worker needs in order to build its environments."""

    factories: Sequence[bytes | Callable[[], Any]]
    """Pickled, unless the host runs in this process."""
    registrations: Sequence[bytes]
    """Gymnasium's registry, to which the user's script may have added. Workers do not run it."""
    serves_requests: bool
    """For the vector adapters, a Gymnasium environment is passed through, not made an agent."""
    separates_teams: bool
    """Whether the teams of a behavior get distinct agent ids."""
    authentication_key: bytes = field(repr=False)
    """The key of `multiprocessing`. It is secret, so it travels only over the worker's socket."""


@dataclass(frozen=True)
class PythonSource:
    """The environments of one worker, as a source for a herd."""

    settings: PythonSettings
    in_process: bool
    originals: Sequence[object]
    """The user's functions. A shared object that one has captured lives only as long as it does."""
    exported: Exported
    side_channels: Sequence[SideChannelLike] = ()

    def _plan(self) -> HostPlan:
        return HostPlan(_HOST, self.settings, in_process=self.in_process)

    def _new_codec(self) -> AgentCodec:
        return AgentCodec()

    def _new_translator(self) -> RequestTranslator | None:
        if not self.settings.serves_requests:
            return None
        from simherd.python_envs.recorded_requests import GymTranslator  # It loads Gymnasium.

        return GymTranslator()

    def _for_recording(self) -> Mapping[str, Any]:
        settings, names = self.settings, {importable_name(each) for each in self.originals}
        name, folder = names.pop() if len(names) == 1 else (None, os.path.abspath(sys.path[0]))
        code = [
            each for each in (*settings.factories, *settings.registrations) if type(each) is bytes
        ]
        # What `multiprocessing` shares does not outlast this process, and may hold a secret key.
        is_kept = not (self.in_process or self.exported or (settings.separates_teams and name))
        is_kept &= not any(b"multiprocessing" in each for each in code)
        is_kept &= sum(map(len, code)) <= _MOST_RECORDED_CODE
        return {
            "kind": "python",
            "env": name,
            "import_folder": folder,
            "count": len(settings.factories),
            "serves_requests": settings.serves_requests,
            "separates_teams": settings.separates_teams,
            "pickled": [*settings.factories] if is_kept else [],
            "registrations": [*settings.registrations] if is_kept else [],
        }


def importable_name(factory: Any) -> tuple[str | None, str]:
    """Returns what `--env` would call the function, if anything, and the folder to import from."""
    if isinstance(factory, TrainingFactory):
        name = factory.__name__ if factory.folder else None
        return name, factory.folder or os.path.abspath(sys.path[0])
    module = sys.modules.get(getattr(factory, "__module__", ""))
    name, file = getattr(factory, "__qualname__", ""), getattr(module, "__file__", None)
    if not (
        module and file and module.__name__ != "__main__" and vars(module).get(name) is factory
    ):
        return None, os.path.abspath(sys.path[0])
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    folders = Path(file).absolute().parents
    return f"py:{module.__name__}:{name}", str(folders[min(depth, len(folders) - 1)])


def as_sources(
    given: Sequence[object], envs_per_worker: int, in_process: bool, serves_requests: bool
) -> list[Source]:
    """One source for each worker. Raises a `KnownFailure` for a function that cannot work."""
    if not isinstance(envs_per_worker, int) or envs_per_worker < 1:
        raise UsageError(f"envs_per_worker must be 1 or more, not {envs_per_worker!r}.")
    if (in_process or envs_per_worker > 1) and any(map(_is_source, given)):
        option = "in_process" if in_process else "envs_per_worker"
        raise UsageError(f"{option} is for Python environments; Unity needs a worker each.")

    pickled: dict[int, bytes] = {}
    exported: Exported = {}
    registrations = functools.cache(lambda: [] if in_process else _registrations(exported))

    def prepared(factory: Any) -> bytes | Callable[[], Any]:
        require_factory(factory)
        if not in_process and id(factory) not in pickled:
            pickled[id(factory)] = _pickled(factory, exported)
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
            sources.append(PythonSource(settings, in_process, originals=group, exported=exported))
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
        raise KnownFailure("factory-not-callable", summary, fix) from None


def _is_source(given: object) -> TypeGuard[Source]:
    return isinstance(given, Source) and not isinstance(given, type)


def require_factory(factory: Any) -> None:
    if is_built_env(factory):
        refuse_other_interfaces(factory, "The source is")
        raise KnownFailure(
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


def _pickled(factory: object, exported: Exported) -> bytes:
    try:
        return pickle_anything(factory, name_of(factory), exported)
    except Unpicklable as error:
        raise KnownFailure(
            "factory-unpicklable", f"The function cannot be sent to a worker: {error}.", error.fix
        ) from None


def _registrations(exported: Exported) -> list[bytes]:
    specs = []
    for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        # If it is needed, `make` says that it is missing.
        with contextlib.suppress(Unpicklable, AttributeError):
            specs.append(pickle_anything(_without_main(spec), spec.id, exported))
    return specs


def _without_main(spec: Any) -> Any:
    """Replaces an entry point named in `__main__` by the object, as a worker has another one."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        entry_point = pkgutil.resolve_name(spec.entry_point)
        spec = copy.copy(spec)
        spec.entry_point = entry_point
    return spec


def is_base_env(env: Any) -> bool:
    return hasattr(type(env), "get_steps") and hasattr(type(env), "set_actions")


def is_built_env(given: Any) -> bool:
    return not isinstance(given, type) and hasattr(given, "step") and hasattr(given, "reset")


def require_environment(built: Any, factory_name: str) -> None:
    if is_built_env(built):
        refuse_other_interfaces(built, f"{factory_name} returned")
        return
    what, fix = type(built).__name__, "Return one gymnasium.Env or BaseEnv from it."
    if built is None:
        what, fix = "None", "End the function with `return env`."
    elif isinstance(built, type):
        what, fix = f"the class {built.__name__}", f"Return an instance: {built.__name__}()."
    elif isinstance(built, Source):
        fix = f"Pass the {what} itself as the source, with no function around it."
    elif isinstance(built, str):
        fix = f"If that is an id, return gymnasium.make({built[:80]!r})."
    elif callable(built):
        fix = (
            "If it returns the function that builds an environment, call it yourself: "
            "[make_env(rank) for rank in range(4)]."
        )
    raise KnownFailure(
        "factory-not-callable", f"{factory_name} returned {what}, not an environment.", fix
    )


def refuse_other_interfaces(env: Any, subject: str) -> None:
    """Raises a `KnownFailure` for another library's environment. `subject` begins the message."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(env).__mro__}
    if ("gymnasium", "Env") in classes or is_base_env(env):
        return
    if zoo := classes & {("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv")}:
        what = f"a PettingZoo {min(zoo)[1]}"
        fix = (
            "simherd offers PettingZoo's interface over Unity, but does not run PettingZoo "
            "environments. Use this one directly, or wrap it: in a gymnasium.Env for one agent, "
            "or in an mlagents_envs BaseEnv for several."
        )
    elif ("stable_baselines3", "VecEnv") in classes or (
        ("gymnasium", "VectorEnv") in classes and env.num_envs > 1
    ):
        what = "a vector environment"
        fix = (
            "Give functions that each return a single environment, as gymnasium.make does. simherd "
            "runs the copies: one for each function, or --num-envs of them."
        )
    elif ("dm_env", "Environment") in classes:
        what = "a dm_env Environment"
        fix = "Wrap it in a gymnasium.Env; the shimmy package has wrappers for the common ones."
    else:
        return
    raise KnownFailure(
        "factory-not-callable",
        f"{subject} {what} ({type(env).__name__}), where a gymnasium.Env or a BaseEnv is needed.",
        fix,
    )
