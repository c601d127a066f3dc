"""When a run's folder cannot be written, the weights in memory go to a new run somewhere else."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from simherd.diagnosis.evidence import Finding
from simherd.files import CONFIGURATION_FILE, LOG_FOLDER, first_free_path, write_atomically
from simherd.settings import RunSettings, dump_yaml
from simherd.training.checkpoint_format import Checkpoint
from simherd.training.checkpoints import CheckpointFolder, CheckpointWriter
from simherd.training.file_names import choose_name
from simherd.training.results import RunFolder
from simherd.training.saver import Saver
from simherd.training.status import TrainingStatus

_KEPT_LETTERS = 40

_log = logging.getLogger(__name__)


def save_elsewhere(
    lost: Path, settings: RunSettings, behaviors: Sequence[tuple[Checkpoint, Saver | None]]
) -> Path | None:
    """Returns the new run's folder, which can be resumed like any other.

    A behavior with no saver is one that a resumed run has read, and not yet met in a simulator.
    """
    for place in _places(lost):
        try:
            run = _write_run(place, lost.name[:_KEPT_LETTERS], settings, behaviors)
        except OSError as error:
            _log.warning("The weights cannot be saved in %s either: %s.", place, error.strerror)
        else:
            _log.warning("%s cannot be written, so the weights are saved in %s.", lost, run)
            return run
    return None


def _places(lost: Path) -> Iterator[Path]:
    """The temporary folder comes last, since the system may empty it."""
    places = [lost.parent, Path(), Path(os.path.expanduser("~"))]
    with contextlib.suppress(OSError):
        places.append(Path(tempfile.gettempdir()))
    return filter(os.path.isdir, dict.fromkeys(places))


def _write_run(
    place: Path,
    run_id: str,
    settings: RunSettings,
    behaviors: Sequence[tuple[Checkpoint, Saver | None]],
) -> Path:
    run = first_free_path(place, f"{run_id}.rescued-")
    run.mkdir()
    status, names = TrainingStatus(run / LOG_FOLDER), list[str]()
    try:
        (run / LOG_FOLDER).mkdir()
        for checkpoint, _ in behaviors:
            names.append(choose_name(run, checkpoint.behavior, names))
            CheckpointWriter(CheckpointFolder(run, names[-1]), status, 0).write_latest(checkpoint)
    except OSError:
        shutil.rmtree(run, ignore_errors=True)
        raise

    # The weights are safe. The rest can be made from them, so a failure only warns.
    moved = {"results_dir": str(place), "run_id": run.name, "initialize_from": None}
    own = settings.checkpoint_settings.model_copy(update=moved)
    text = dump_yaml(settings.model_copy(update={"checkpoint_settings": own}))
    folder = RunFolder(run, resumes=False, initialize_from=None)
    try:
        write_atomically(run / CONFIGURATION_FILE, text.encode())
        for name, (checkpoint, saver) in zip(names, behaviors, strict=True):
            if saver:
                saver.for_folder(folder, name, status).write_numbered(checkpoint, None, final=True)
    except (OSError, Finding) as error:
        _log.warning("%s has the weights, but not all else: %s", run, error)
    return run
