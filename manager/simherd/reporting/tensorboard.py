"""One behavior's summaries as a TensorBoard event file."""

from __future__ import annotations

import contextlib
import textwrap
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from simherd.reporting.stats import Summary

_WIDEST_BIN = 1e19
"""The writer's bins end below 1e20, and it raises if no value falls into one."""


class TensorBoardWriter:
    """Creates nothing until the first summary, so that a failed start leaves nothing behind."""

    def __init__(self, folder: Path, first_step: int, hyperparameters: str) -> None:
        self._folder = folder
        self._first_step = first_step
        self._hyperparameters = hyperparameters
        self._writer: SummaryWriter | None = None

    def write(self, summary: Summary) -> None:
        writer = self._writer or self._open()
        for tag, stat in summary.stats.items():
            writer.add_scalar(tag, stat.value, summary.step)
            if stat.aggregation == "histogram":
                finite = stat.values[np.isfinite(stat.values)].clip(-_WIDEST_BIN, _WIDEST_BIN)
                if finite.size:
                    writer.add_histogram(f"{tag}_hist", finite, summary.step)
        writer.flush()

    def close(self) -> None:
        if self._writer:
            with contextlib.suppress(OSError):  # Every summary was flushed, or has raised.
                self._writer.close()

    def _open(self) -> SummaryWriter:
        # Hides what an interrupted run wrote after the checkpoint that this one continues.
        purge_step = self._first_step + 1 if any(self._folder.glob("events.out.*")) else None
        self._writer = SummaryWriter(str(self._folder), purge_step=purge_step)
        as_code = textwrap.indent(self._hyperparameters, "    ")
        self._writer.add_text("Hyperparameters", as_code, self._first_step)
        return self._writer
