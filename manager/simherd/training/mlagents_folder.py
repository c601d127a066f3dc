"""Taking over a results folder that mlagents-learn wrote. Loads no torch."""

from __future__ import annotations

import filecmp
import itertools
import logging
import shutil
import zipfile
from pathlib import Path

from simherd.files import LATEST

_ORIGINALS = "from-mlagents"
_NEVER_TOUCHED = ("events.out.*", "*.hdf5", ".*", f"{_ORIGINALS}*")
_log = logging.getLogger(__name__)


def keep_originals(run: Path) -> None:
    """Copies what a resume could replace, unless an earlier attempt has."""
    theirs = [str(p.relative_to(run)) for p in run.glob("*/checkpoint.pt") if _is_theirs(p)]
    if not theirs:
        return
    for number in itertools.count(1):
        target = run / (_ORIGINALS if number == 1 else f"{_ORIGINALS}-{number}")
        if not target.exists():
            break
        if filecmp.cmpfiles(run, target, theirs, shallow=False)[0] == theirs:
            return
    partial = run / f".{target.name}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(run, partial, symlinks=True, ignore=shutil.ignore_patterns(*_NEVER_TOUCHED))
    partial.rename(target)
    _log.info("%s was written by mlagents-learn. Its files are kept in %s.", run, target)


def _is_theirs(checkpoint: Path) -> bool:
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            indexes = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(b"_GlobalSteps__global_step" in archive.read(name) for name in indexes)
    except (OSError, zipfile.BadZipFile):
        # It may have been killed while it saved; its numbered checkpoints still tell.
        others = (path for path in checkpoint.parent.glob("*-*.pt") if path != checkpoint)
        return checkpoint.name == LATEST and any(map(_is_theirs, others))
