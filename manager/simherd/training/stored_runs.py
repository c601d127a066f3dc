"""Finding a run, for the commands that only read one. Loads no torch."""

from __future__ import annotations

from pathlib import Path

from simherd.errors import SettingsError
from simherd.files import CONFIGURATION_FILE
from simherd.training.results import behaviors_with_checkpoints


def find_run(name: str, results_dir: str = "results") -> Path:
    """By its folder, or by its id."""
    results = Path(results_dir).expanduser()
    for path in (Path(name).expanduser(), results / name):
        if (path / CONFIGURATION_FILE).is_file() or behaviors_with_checkpoints(path):
            return path
    runs = sorted(path.parent.name for path in results.glob(f"*/{CONFIGURATION_FILE}"))
    others = f" Runs in {results}: {', '.join(runs[:20])}." if runs else ""
    raise SettingsError(
        f"There is no run at {name}, nor at {results / name}. Give a run's folder or its id."
        f"{others}"
    )
