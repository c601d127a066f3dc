"""What a stats-writer plug-in of ML-Agents derives from and is given, and how it is called."""

from __future__ import annotations

import abc
import enum
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from simherd.files import LOG_FOLDER
from simherd.reporting.stats import Stat, Summary
from simherd.side_channels import StatsAggregationMethod

__all__ = ["StatsAggregationMethod", "StatsPropertyType", "StatsSummary", "StatsWriter"]

_METHODS = {
    "mean": StatsAggregationMethod.AVERAGE,
    "latest": StatsAggregationMethod.MOST_RECENT,
    "sum": StatsAggregationMethod.SUM,
    "histogram": StatsAggregationMethod.HISTOGRAM,
}


class StatsSummary(NamedTuple):
    """All values of one statistic since the last summary."""

    full_dist: list[float]
    aggregation_method: StatsAggregationMethod

    @staticmethod
    def empty() -> StatsSummary:
        return StatsSummary([], StatsAggregationMethod.AVERAGE)

    @property
    def aggregated_value(self) -> float:
        return self.sum if self.aggregation_method is StatsAggregationMethod.SUM else self.mean

    @property
    def mean(self) -> float:
        return float(np.mean(self.full_dist))

    @property
    def std(self) -> float:
        return float(np.std(self.full_dist))

    @property
    def sum(self) -> float:
        return float(np.sum(self.full_dist))

    @property
    def num(self) -> int:
        return len(self.full_dist)


class StatsPropertyType(enum.Enum):
    """What `add_property` is told."""

    HYPERPARAMETERS = "hyperparameters"
    SELF_PLAY = "selfplay"


class StatsWriter(abc.ABC):
    """The base class of a plug-in's writers. The category is the behavior's name."""

    @abc.abstractmethod
    def write_stats(self, category: str, values: dict[str, StatsSummary], step: int) -> None:
        """Called for each summary."""

    def on_add_stat(  # noqa: B027
        self,
        category: str,
        key: str,
        value: float,
        aggregation: StatsAggregationMethod = StatsAggregationMethod.AVERAGE,
    ) -> None:
        """Called for each single value, just before its summary is written."""

    def add_property(self, category: str, property_type: StatsPropertyType, value: Any) -> None:  # noqa: B027
        """Called when a behavior starts to train."""


class RunOptions:
    """A run's settings for a plug-in to read, under the names of `configuration.yaml`."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        stored = settings.checkpoint_settings
        run = os.path.join(stored.results_dir, stored.run_id)
        source = stored.initialize_from and os.path.join(stored.results_dir, stored.initialize_from)
        self.checkpoint_settings = SimpleNamespace(
            **stored.model_dump(),
            write_path=run,
            run_logs_dir=os.path.join(run, LOG_FOLDER),
            maybe_init_path=source,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_settings"), name)

    def as_dict(self) -> dict[str, Any]:
        return dict(self._settings.to_dict())


class PluginWriter:
    """Passes one behavior's summaries to one writer of an ML-Agents plug-in."""

    def __init__(self, writer: StatsWriter, behavior: str, settings: Mapping[str, Any]) -> None:
        self._writer = writer
        writer.add_property(behavior, StatsPropertyType.HYPERPARAMETERS, dict(settings))
        if settings.get("self_play"):
            writer.add_property(behavior, StatsPropertyType.SELF_PLAY, True)

    def write(self, summary: Summary) -> None:
        values = {tag: _summary_of(stat) for tag, stat in summary.stats.items()}
        for tag, value in (("Is Training", summary.is_training), ("Step", summary.step)):
            values[tag] = StatsSummary([float(value)], StatsAggregationMethod.MOST_RECENT)
        if type(self._writer).on_add_stat is not StatsWriter.on_add_stat:
            for tag, (samples, method) in values.items():
                for sample in samples:
                    self._writer.on_add_stat(summary.behavior, tag, sample, method)
        self._writer.write_stats(summary.behavior, values, summary.step)

    def close(self) -> None:
        """ML-Agents never closes a writer."""


def _summary_of(stat: Stat) -> StatsSummary:
    samples = [stat.latest] if stat.aggregation == "latest" else stat.values.tolist()
    return StatsSummary(samples, _METHODS[stat.aggregation])
