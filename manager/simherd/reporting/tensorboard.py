"""One behavior's summaries as a TensorBoard event file."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as encode

from simherd.reporting.stats import Summary

_POSITIVE_EDGES = np.geomspace(1e-12, 1e20, 775)
_BIN_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
"""TensorBoard's usual bins, each a tenth wider than the one before."""
_LARGEST_BINNED = 1e19

_log = logging.getLogger(__name__)


class TensorBoardWriter:
    """Writes summaries to an event file, which it creates only for the first of them.

    It writes in the caller's thread. torch's `SummaryWriter` uses one of its own, where a folder
    that has gone raises an error that nobody can handle.
    """

    def __init__(self, folder: Path, first_step: int, hyperparameters: str) -> None:
        self._folder = folder
        self._first_step = first_step
        self._hyperparameters = hyperparameters
        self._records: RecordWriter | None = None
        self._has_warned = False

    def write(self, summary: Summary) -> None:
        try:
            self._write(summary)
        except OSError as error:  # The next summary tries a new file.
            self.close()
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot write TensorBoard's file in %s: %s.", self._folder, error)

    def close(self) -> None:
        records, self._records = self._records, None
        if records:
            with contextlib.suppress(OSError):  # Every summary was flushed, or has been warned of.
                records.close()

    def _write(self, summary: Summary) -> None:
        records = self._records or self._open(summary.step)
        for tag, stat in summary.stats.items():
            _add(records, summary.step, summary=encode.scalar(tag, stat.value))
            if stat.aggregation == "histogram":
                values = stat.values[np.isfinite(stat.values)]
                if values.size:
                    binned = values.clip(-_LARGEST_BINNED, _LARGEST_BINNED)
                    histogram = encode.histogram(f"{tag}_hist", binned, _BIN_EDGES)
                    _add(records, summary.step, summary=histogram)
        records.flush()

    def _open(self, step: int) -> RecordWriter:
        self._folder.mkdir(exist_ok=True)
        is_continued = any(self._folder.glob("events.out.*"))
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        records = self._records = RecordWriter((self._folder / name).open("xb"))
        _add(records, 0, file_version="brain.Event:2")
        if is_continued:  # Hides what an interrupted run wrote after the checkpoint.
            first_new = step if self._has_warned else self._first_step + 1
            _add(records, first_new, session_log=SessionLog(status=SessionLog.START))
        as_code = textwrap.indent(self._hyperparameters, "    ")
        _add(records, self._first_step, summary=encode.text("Hyperparameters", as_code))
        return records


def _add(records: RecordWriter, step: int, **content: Any) -> None:
    records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
