"""What the behaviors of a run share."""

from __future__ import annotations

import json
from dataclasses import dataclass

import torch

from simherd.reporting.plugins import CallbackWriter, installed_writers
from simherd.reporting.stats import StatsWriter
from simherd.reporting.summary_line import SummaryLines
from simherd.reporting.tensorboard import TensorBoardWriter
from simherd.reporting.timers import Timers
from simherd.settings import BehaviorSettings, RunSettings
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.compute import Threads
from simherd.training.curriculum import Curriculum
from simherd.training.results import RunFolder
from simherd.training.self_play import SelfPlay
from simherd.training.status import TrainingStatus
from simherd.training.stop import Stop
from simherd.training.watchers import Watchers


@dataclass(frozen=True)
class RunContext:
    settings: RunSettings
    seed: int
    folder: RunFolder
    status: TrainingStatus | None
    """None in inference, which writes nothing."""
    device: torch.device
    threads: Threads
    timers: Timers
    stop: Stop
    curriculum: Curriculum
    self_play: SelfPlay
    watchers: Watchers

    def stats_writers(
        self, files: CheckpointFolder, name: str, settings: BehaviorSettings, step: int
    ) -> list[StatsWriter]:
        writers: list[StatsWriter] = [SummaryLines(), self.timers]
        if self.watchers.on_stats:
            writers.append(CallbackWriter(self.watchers.on_stats))
        if not self.folder.read_only:
            text = json.dumps(settings.model_dump(mode="json"), indent=2)
            writers.append(TensorBoardWriter(files.path, step, text))
            writers += installed_writers(name, self.folder.path)
        return writers
