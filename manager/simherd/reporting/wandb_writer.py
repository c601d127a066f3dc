"""A run's summaries in Weights & Biases."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from simherd.files import LOG_FOLDER, write_atomically
from simherd.reporting.stats import Summary

_ID_FILE = "wandb_id.txt"


class WandbWriter:
    """Logs all behaviors to one W&B run, each over its own steps. A resume continues that run."""

    def __init__(self, project: str, run: Path, name: str, settings: dict[str, Any]) -> None:
        """`project` may be `TEAM/PROJECT`."""
        team, _, project = project.rpartition("/")
        id_file, run_id = run / LOG_FOLDER / _ID_FILE, ""
        with contextlib.suppress(OSError), id_file.open(encoding="ascii", errors="ignore") as file:
            run_id = file.read(64).strip()
        if not run_id.isalnum():
            write_atomically(id_file, (run_id := secrets.token_hex(6)).encode())
        self._behaviors: set[str] = set()
        self._run = wandb.init(
            entity=team or None,
            project=project,
            name=name,
            id=run_id,
            resume="allow",
            dir=run / LOG_FOLDER,
            reinit="create_new",  # A script's own W&B run stays as it is.
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(settings, allow_val_change=True)

    def write(self, summary: Summary) -> None:
        behavior = summary.behavior.replace("*", "_")  # W&B reads that as a wildcard.
        step = f"{behavior}/Step"
        if behavior not in self._behaviors:
            self._behaviors.add(behavior)
            self._run.define_metric(f"{behavior}/*", step_metric=step)
        row: dict[str, Any] = {step: summary.step}
        for tag, stat in summary.stats.items():
            row[f"{behavior}/{tag}"] = stat.value
            if stat.aggregation == "histogram" and np.isfinite(stat.values).all():
                with contextlib.suppress(ValueError):  # Huge values may lie too close for bins.
                    row[f"{behavior}/{tag}_hist"] = wandb.Histogram(stat.values.tolist())
        self._run.log(row)

    def close(self) -> None:
        self._run.finish()
