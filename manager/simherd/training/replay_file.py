"""`save_replay_buffer`: SAC's buffer beside its checkpoints."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path

import numpy as np

from simherd.files import writing_atomically
from simherd.learning.sac import SAC

_FILE = "last_replay_buffer.npz"
_THEIR_FILE = "last_replay_buffer.hdf5"
_FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def save_replay(learner: SAC, folder: Path) -> None:
    with writing_atomically(folder / _FILE) as file:
        np.savez(file, format_version=_FORMAT_VERSION, **learner.replay.state())  # type: ignore[arg-type]


def load_replay(learner: SAC, folder: Path) -> None:
    """A buffer refills, so its loss is no reason to refuse a resume."""
    path = folder / _FILE
    try:
        with np.load(path, allow_pickle=False) as file:
            state = dict(file)
        if (version := state.pop("format_version")) != _FORMAT_VERSION:
            raise ValueError(f"it has format version {version}")
        learner.load_replay(state)
    except FileNotFoundError:
        reason = f"there is no {path}"
        if (folder / _THEIR_FILE).exists():
            reason = f"mlagents-learn's {_THEIR_FILE} is not read"
    except (OSError, ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        reason = f"{path} cannot be used: {error}"
    else:
        _log.info("The replay buffer continues with %d steps from %s.", len(learner.replay), path)
        return
    _log.warning("The replay buffer starts empty, as %s.", reason)
