"""The herd that a run's settings describe."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simherd.herd.manager import EnvManager
from simherd.herd.source import Source
from simherd.hosts.unity_sources import UnityEditor, UnityListener, UnityPlayer
from simherd.settings import RunSettings
from simherd.side_channels import EngineConfigurationChannel, StatsSideChannel
from simherd.training.parameters import Parameters
from simherd.training.python_envs import factory_for

_log = logging.getLogger(__name__)


def launch_herd(
    settings: RunSettings,
    seed: int,
    log_dir: Path | None,
    stats: Sequence[StatsSideChannel],
    parameters: Parameters,
    first_worker_id: int = 0,
) -> EnvManager:
    """One simulator for each channel in `stats`."""
    env, own = settings.env_settings, settings.simherd
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(
        **settings.engine_settings.model_dump(exclude={"no_graphics", "no_graphics_monitor"})
    )
    factory = factory_for(env.env_path)
    herd = EnvManager(
        [factory or _source(settings, *each) for each in enumerate(stats, first_worker_id)],
        seed=seed,
        side_channels=[] if factory else [engine, parameters.channel],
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
    )
    if env.env_path is None:
        _invite(settings)
    return herd


def _source(settings: RunSettings, worker_id: int, stats: StatsSideChannel) -> Source:
    env, engine, own = settings.env_settings, settings.engine_settings, settings.simherd
    common: dict[str, Any] = {
        "num_areas": env.num_areas,
        "side_channels": [stats],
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
    """A person can be waited for without limit; a batch job must not wait forever."""
    return any(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _invite(settings: RunSettings) -> None:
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
            *(env.base_port, env.base_port + env.num_envs - 1),
        )
