"""Turns the `env` and `side_channels` of `train` into settings, and keeps what no setting holds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from simherd.errors import SettingsError
from simherd.herd.source import SideChannelLike
from simherd.settings import RunSettings
from simherd.unity.sources import UnityEditor, UnityListener, UnityPlayer

UNNAMED = "py:<"
"""Starts the `env_path` that records a function which cannot be imported."""
_OWN_TO_A_SOURCE = (
    "env_args",
    "no_graphics",
    "no_graphics_monitor",
    "base_port",
    "editor_port",
    "listen",
    "num_areas",
    "float_image_order",
)


class GivenEnv(NamedTuple):
    """The objects that `train` was given for its simulators."""

    sources: Sequence[Any] = ()
    """One for all simulators, or one for each. Empty if the settings describe them."""
    side_channels: Sequence[SideChannelLike] = ()

    def for_each(self, count: int) -> list[Any]:
        first = self.sources[0]
        if len(self.sources) > 1:
            return list(self.sources)
        if isinstance(first, UnityListener):
            return [dataclasses.replace(first, port=first.port + index) for index in range(count)]
        return [first] * count

    def check(self, settings: RunSettings) -> None:
        """Refuses what cannot travel to Ray's nodes."""
        if settings.simherd.ray and self.side_channels:
            raise SettingsError(
                "Side channels stay in this process, and cannot reach simulators on Ray. Remove "
                "`ray`, or use environment_parameters and on_stats."
            )
        first = self.sources[0] if self.sources else None
        is_named = not (settings.env_settings.env_path or UNNAMED).startswith(UNNAMED)
        if settings.simherd.ray and self.sources and (len(self.sources) > 1 or not is_named):
            raise SettingsError(
                "On Ray, `env` must be one UnityPlayer, or one function that the nodes can import. "
                "Move the function into a module, or remove `ray`."
            )
        if isinstance(first, UnityEditor) and settings.env_settings.first_count > len(self.sources):
            raise SettingsError("There is only one Editor. Use UnityListener, or remove num_envs.")


def split_env(
    flags: Mapping[str, Any], side_channels: Iterable[SideChannelLike]
) -> tuple[dict[str, Any], GivenEnv]:
    """Returns flags that describe `flags["env"]` as far as they can, and the objects."""
    env, channels = flags.get("env"), _checked_channels(side_channels)
    if env is None or isinstance(env, str | os.PathLike):
        return dict(flags), GivenEnv(side_channels=channels)
    given = {key: value for key, value in flags.items() if value is not None and key != "env"}
    sources = list(env) if isinstance(env, list | tuple) else [env]
    if not sources:
        raise SettingsError("env is an empty list. Give at least one source.")
    if isinstance(env, list | tuple) and given.setdefault("num_envs", len(env)) != len(env):
        raise SettingsError(
            f"env lists {len(env)} sources, so remove num_envs={given['num_envs']}."
        )
    if all(each is sources[0] for each in sources) and not isinstance(sources[0], UnityListener):
        del sources[1:]
    first = sources[0]
    if len(sources) == 1 and isinstance(first, UnityPlayer):
        own_channels = _checked_channels(first.side_channels)
        return _flags_of(first) | given, GivenEnv(side_channels=[*channels, *own_channels])
    is_unity = [isinstance(each, UnityPlayer | UnityListener) for each in sources]
    for name in (name for name in _OWN_TO_A_SOURCE if name in given and any(is_unity)):
        raise SettingsError(f"{name} belongs in the sources that `env` names. Set it there.")
    sources = [
        each if unity else _as_factory(each) for each, unity in zip(sources, is_unity, strict=True)
    ]
    described = _flags_of(first) if is_unity[0] else {"env": sources[0].__name__}
    if isinstance(first, UnityListener) and given.get("num_envs", 1) != 1:
        described["base_port"] = described.pop("editor_port", None)
    return described | given, GivenEnv(sources, channels)


def _flags_of(source: UnityPlayer | UnityListener) -> dict[str, Any]:
    """Leaves out what has its default, so that the config decides that."""
    names = {"path": "env", "args": "env_args", "port": "editor_port"}
    flags = {
        names.get(field.name, field.name): getattr(source, field.name)
        for field in dataclasses.fields(source)
        if field.name not in ("side_channels", "connect_timeout")
        and getattr(source, field.name) != field.default
    }
    if isinstance(source, UnityListener):
        return flags | {"editor_port": source.port}
    if isinstance(source.args, str):
        raise SettingsError(f"args must be a list, such as {source.args.split()}, not one string.")
    return flags | {"env_args": [*map(str, source.args)] or None}


def _as_factory(build: Any) -> Callable[[], Any]:
    # Only here, since a run on Unity does not need it.
    from simherd.diagnosis.evidence import KnownFailure
    from simherd.errors import UsageError
    from simherd.python_envs import sources

    try:
        sources.require_factory(build)
    except (KnownFailure, UsageError) as error:
        fix = " Give a function that returns it." if sources.is_built_env(build) else ""
        raise SettingsError(f"env: {error}{fix}") from None
    name, folder = sources.importable_name(build)
    label = name or f"{UNNAMED}{sources.name_of(build).strip('<>')}>"
    return sources.TrainingFactory(label, build, folder if name else None)


def _checked_channels(channels: Any) -> list[SideChannelLike]:
    listed = list(channels) if isinstance(channels, Iterable) else [channels]
    for channel in listed:
        if not hasattr(channel, "_deliver"):
            raise SettingsError(
                f"side_channels: {channel!r} is no side channel. Derive it from "
                "simherd.side_channels.SideChannel, or import simherd.compat first."
            )
    return listed
