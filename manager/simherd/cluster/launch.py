"""From a run's settings to its collectors on Ray, and their end."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import ray

from simherd.cluster.collector import RayCollector
from simherd.cluster.fleet import Fleet
from simherd.cluster.messages import Assignment
from simherd.cluster.plan import plan_shares
from simherd.cluster.session import bounded, joined_to_ray
from simherd.settings import RunSettings

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def ray_collector(settings: RunSettings, seed: int, log_dir: Path | None) -> Iterator[RayCollector]:
    own = settings.simherd
    assert own.ray
    with joined_to_ray(own.ray):
        cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        shares = plan_shares(
            settings.env_settings.num_envs, own.envs_per_worker, own.collectors, cpus
        )
        if own.collectors and len(shares) < own.collectors:
            _log.warning(
                "--collectors is cut to %d, one for each worker (--num-envs).", len(shares)
            )
        common = (
            os.getcwd(),
            str(log_dir.absolute()) if log_dir else None,
            _log.getEffectiveLevel(),
        )
        fleet = Fleet([Assignment(settings, share, seed, 0, *common) for share in shares])
        try:
            collector = RayCollector(fleet)
            yield collector
            collector.report_dropped()
        finally:
            bounded(fleet.close)
