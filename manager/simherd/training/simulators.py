"""The one place that sets up a herd from settings, for training, Ray, `eval` and `doctor`.

It loads no torch, so that the simulators can start while that is imported.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from simherd.errors import SettingsError
from simherd.herd.elastic_herd import ElasticHerd
from simherd.herd.events import Event
from simherd.herd.manager import EnvManager
from simherd.herd.source import SideChannelLike, Source
from simherd.settings import RunSettings
from simherd.settings.parameters import Sampler
from simherd.side_channels import (
    EngineConfigurationChannel,
    EnvironmentParametersChannel,
    IncomingMessage,
    StatsSideChannel,
)
from simherd.training.curriculum import ParameterSender
from simherd.training.given_env import UNNAMED, GivenEnv
from simherd.training.scaling.capacity import most_simulators
from simherd.training.settings_checks import is_python_env
from simherd.unity.sources import UnityEditor, UnityListener, UnityPlayer

_MODULE_AND_FUNCTION = re.compile(r"(?P<module>[\w./\\]+?)(\.py)?:(?P<function>[\w.]+)")
_LONGEST_POLL_S = 1.0
_log = logging.getLogger(__name__)


class Simulators(NamedTuple):
    """A launched herd, with the side channels that it was given. The caller closes `herd`."""

    herd: EnvManager
    stats_channels: Sequence[StatsSideChannel]
    """One for each simulator, with the game's own stats."""
    parameters: ParameterSender


class DiscardedStats(StatsSideChannel):
    """Drops the game's own stats, which would pile up where nobody reads them."""

    def on_message_received(self, msg: IncomingMessage) -> None:
        pass


class _SharedStats(StatsSideChannel):
    """Keeps the game's own stats for the run, and hands them to the caller's channels too."""

    def __init__(self, readers: Sequence[SideChannelLike]) -> None:
        super().__init__()
        self._readers = readers

    def _deliver(self, payload: bytes) -> None:
        super()._deliver(payload)
        for reader in self._readers:
            reader._deliver(payload)


def launch_simulators(
    settings: RunSettings,
    *,
    seed: int,
    samplers: Mapping[str, Sampler] | None = None,
    log_dir: Path | None = None,
    count: int | None = None,
    first_worker_id: int = 0,
    seed_offset: int = 0,
    keeps_stats: bool = True,
    given: GivenEnv | None = None,
) -> Simulators:
    """Launches the simulators that the settings describe.

    Args:
        seed: The run's seed.
        samplers: The environment parameters to start with, if not those of the first lessons.
        log_dir: Where the simulators' logs and events.jsonl go. None keeps none.
        count: How many to launch, if not `num_envs`. Without it, `auto` gives an `ElasticHerd`.
        first_worker_id: The id of the first worker, for one part of a cluster's herd.
        seed_offset: Added to the simulators' seed, but not to that of the parameters' samplers.
        keeps_stats: Whether the caller reads the game's own stats.
        given: The sources and side channels that came from Python, if any.
    """
    env, own = settings.env_settings, settings.simherd
    given, is_elastic = given or GivenEnv(), count is None and env.is_auto
    count = count or (most_simulators() * own.envs_per_worker if is_elastic else env.first_count)
    engine, parameters = _own_channels(settings, seed, given.side_channels)
    parameters.send(samplers or {})
    if given.sources:
        sources = given.for_each(count)
    elif factory := factory_for(env.env_path):
        sources = [factory] * count
    else:
        sources = [_unity_source(settings, first_worker_id + index) for index in range(count)]
    stats_channels = []
    for index, source in enumerate(sources):
        stats = StatsSideChannel() if keeps_stats else DiscardedStats()
        if isinstance(source, UnityPlayer | UnityListener):
            channels = [*given.side_channels, *source.side_channels]
            if readers := [each for each in channels if each.channel_id == stats.channel_id]:
                stats = _SharedStats(readers)
            channels = [
                each for each in channels if each not in (*readers, engine, parameters.channel)
            ]
            channels = [engine, parameters.channel, stats, *channels]
            sources[index] = dataclasses.replace(source, side_channels=channels)
        elif given.side_channels and index == 0:
            _log.warning("side_channels have no effect on a Python environment.")
        stats_channels.append(stats)
    herd = (ElasticHerd if is_elastic else EnvManager)(
        sources,
        seed=seed + seed_offset,
        envs_per_worker=own.envs_per_worker,
        in_process=own.in_process,
        timeout=env.timeout_wait,
        start_timeout=own.start_timeout,
        max_lifetime_restarts=env.max_lifetime_restarts,
        restarts_rate_limit_n=env.restarts_rate_limit_n,
        restarts_rate_limit_period_s=env.restarts_rate_limit_period_s,
        threads_per_worker=own.threads_per_worker,
        images="uint8",
        log_dir=log_dir,
        first_worker_id=first_worker_id,
        record_limit=own.record_limit,
    )
    if env.env_path is None:
        _say_how_to_connect(settings)
    return Simulators(herd, stats_channels, parameters)


def _own_channels(
    settings: RunSettings, seed: int, given: Sequence[SideChannelLike]
) -> tuple[EngineConfigurationChannel, ParameterSender]:
    """Where the caller has such a channel, it carries the run's messages too, ahead of its own."""
    engine, parameters = EngineConfigurationChannel(), ParameterSender(settings, seed)
    engine.set_configuration_parameters(
        **settings.engine_settings.model_dump(exclude={"no_graphics", "no_graphics_monitor"})
    )
    for channel in given:
        if isinstance(channel, EngineConfigurationChannel):
            channel.message_queue[:0], engine = engine.message_queue, channel
        elif isinstance(channel, EnvironmentParametersChannel):
            channel.message_queue[:0] = parameters.channel.message_queue
            parameters.channel = channel
    return engine, parameters


def _unity_source(settings: RunSettings, worker_id: int) -> Source:
    env, engine, own = settings.env_settings, settings.engine_settings, settings.simherd
    common: dict[str, Any] = {
        "num_areas": env.num_areas,
        "float_image_order": own.float_image_order,
    }
    if env.env_path is not None:
        return UnityPlayer(
            env.env_path,
            no_graphics=engine.no_graphics or (engine.no_graphics_monitor and worker_id > 0),
            args=env.env_args or (),
            base_port=env.base_port,
            **common,
        )
    common |= {
        "listen": own.listen,
        "connect_timeout": None if _is_attended() else env.timeout_wait,
    }
    if env.num_envs == 1:
        return UnityEditor(own.editor_port, **common)
    return UnityListener(env.base_port + worker_id, **common)


def _is_attended() -> bool:
    """Whether a person is at the terminal, who can be waited for without limit."""
    return any(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _say_how_to_connect(settings: RunSettings) -> None:
    env, own = settings.env_settings, settings.simherd
    if own.listen not in (None, "localhost", "127.0.0.1", "::1"):
        _log.warning(
            "Listening on %s, not just loopback. The connection has no password or encryption: "
            "anyone who can reach it can feed this run data.",
            own.listen,
        )
    if env.num_envs == 1:
        _log.info("Listening on port %d. Press Play in the Unity Editor.", own.editor_port)
    else:
        _log.info(
            "Listening on ports %d to %d. Start one player for each, with --mlagents-port PORT.",
            env.base_port,
            env.base_port + env.first_count - 1,
        )


def factory_for(path: str | None, folder: str | None = None) -> Callable[[], Any] | None:
    """Returns what makes `gym:ID` or `py:MODULE:FUNCTION`, or None for Unity.

    Only the workers import what these name. They look first in `folder`, or the working one.
    """
    if path is None or not is_python_env(path):
        return None
    if path.startswith(UNNAMED):
        raise SettingsError(
            f"This run was trained on the function {path.removeprefix(UNNAMED)[:-1]}, which cannot "
            "be imported by name. Put it into a module, and give --env py:my_module:make_env."
        )
    # Only here, since a run on Unity needs neither.
    from simherd.python_envs.named_envs import call_named, make_registered
    from simherd.python_envs.sources import TrainingFactory

    kind, _, name = path.partition(":")
    folder = folder or os.getcwd()
    if kind == "gym" and name:
        return TrainingFactory(path, functools.partial(make_registered, name, folder), folder)
    if kind == "py" and (named := _MODULE_AND_FUNCTION.fullmatch(name)):
        module = re.sub(r"[/\\]", ".", named["module"]).lstrip(".")
        build = functools.partial(call_named, module, named["function"], folder)
        return TrainingFactory(path, build, folder)
    raise SettingsError(
        f"--env {path} names no environment. Write gym:CartPole-v1 for a registered one, or "
        "py:my_module:make_env for a function that returns one."
    )


def poll_while_importing(herd: EnvManager, module: str) -> list[Event]:
    """Lets the simulators start and reset while `module` is imported on another thread.

    Returns the events so far, unanswered. The herd stays on this thread, which launched it.
    """
    events: list[Event] = []
    herd._hold_launches(True)  # More would only delay this import, and with it the first actions.
    with ThreadPoolExecutor(1, "simherd-import") as thread:
        imported = thread.submit(importlib.import_module, module)
        imported.add_done_callback(lambda _: herd.wake())
        while not (imported.done() or any(event.cause for event in events)):
            events += herd.poll(_LONGEST_POLL_S)
    herd._hold_launches(False)
    imported.result()
    return events
