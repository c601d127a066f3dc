"""Finding a run, for the commands that only read one. Loads no torch."""

from __future__ import annotations

from pathlib import Path

from simherd.errors import SettingsError
from simherd.files import CONFIGURATION_FILE
from simherd.training.results import behaviors_with_checkpoints, other_runs


def find_run(name: str, results_dir: str) -> Path:
    """By its folder, or by its id."""
    results = Path(results_dir).expanduser()
    for path in (Path(name).expanduser(), results / name):
        if (path / CONFIGURATION_FILE).is_file() or behaviors_with_checkpoints(path):
            return path
    raise SettingsError(
        f"There is no run at {name}, nor at {results / name}. Give a run's folder or its id."
        f"{other_runs(results, CONFIGURATION_FILE)}"
    )
