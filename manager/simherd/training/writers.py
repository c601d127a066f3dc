"""The stats writers from other packages that a run feeds: W&B, and installed plug-ins."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from simherd.reporting.plugins import (
    CallbackWriter,
    GuardedWriter,
    describe_entry,
    installed_writers,
    warn_of_failed_writer,
)
from simherd.reporting.stats import StatsWriter
from simherd.settings import RunSettings

_MLAGENTS_ENTRY_POINTS = "mlagents.stats_writer"
_log = logging.getLogger(__name__)


class OutsideWriters:
    """Opens the writers that serve a whole run, and gives each behavior its share. Call `close`."""

    def __init__(self, settings: RunSettings, run: Path) -> None:
        self._run = run
        self._of_mlagents = list(_mlagents_writers(settings))
        self._wandb: StatsWriter | None = None
        if settings.simherd.wandb:
            self._wandb = GuardedWriter("for --wandb", lambda: _open_wandb(settings, run))

    @property
    def needs_every_value(self) -> bool:
        return bool(self._of_mlagents)

    def for_behavior(self, name: str, settings: Mapping[str, Any]) -> list[StatsWriter]:
        writers = installed_writers(name, self._run)
        if self._wandb:
            writers.append(CallbackWriter(self._wandb.write))
        for label, writer in self._of_mlagents:
            from simherd.compat.stats import PluginWriter

            build = functools.partial(PluginWriter, writer, name, settings)
            writers.append(GuardedWriter(label, build))
        return writers

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()


def _open_wandb(settings: RunSettings, run: Path) -> StatsWriter:
    from simherd.reporting.wandb_writer import WandbWriter

    name = settings.checkpoint_settings.run_id
    return WandbWriter(settings.simherd.wandb or "", run, name, settings.to_dict())


def _mlagents_writers(settings: RunSettings) -> Iterator[tuple[str, Any]]:
    for entry in importlib.metadata.entry_points(group=_MLAGENTS_ENTRY_POINTS):
        if entry.module.startswith("mlagents."):  # ML-Agents' own, which simherd's replace.
            continue
        from simherd.compat.stats import RunOptions  # This also lets the plug-in's imports work.

        label = describe_entry(entry)
        try:
            writers = list(entry.load()(RunOptions(settings)))
        except (Exception, SystemExit) as error:
            warn_of_failed_writer(label, error)
        else:
            _log.info("Statistics also go to the ML-Agents plug-in %s.", label)
            yield from ((label, writer) for writer in writers)
