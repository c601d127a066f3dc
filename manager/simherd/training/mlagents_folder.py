"""Taking over a results folder that mlagents-learn wrote. Loads no torch."""

from __future__ import annotations

import filecmp
import itertools
import logging
import shutil
import stat
import zipfile
from pathlib import Path

from simherd.files import LATEST
from simherd.guarded_read import MIB, UnreadableFile, reading
from simherd.herd.system.limits import memory_limit

_ORIGINALS = "from-mlagents"
_NEVER_TOUCHED = ("events.out.*", "*.hdf5", ".*", f"{_ORIGINALS}*")
_LARGEST_INDEX = 64 * MIB
_log = logging.getLogger(__name__)


def keep_originals(run: Path) -> None:
    """Copies what a resume could replace, unless an earlier attempt has."""
    folders = sorted({file.parent for file in run.glob("*/*.pt")})
    theirs = [str(path.relative_to(run)) for path in map(_their_checkpoint, folders) if path]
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
    shutil.copytree(run, partial, symlinks=True, ignore=_not_copied)
    partial.rename(target)
    _log.info("%s was written by mlagents-learn. Its files are kept in %s.", run, target)


def _not_copied(folder: str, names: list[str]) -> set[str]:
    """Also pipes and devices, which a stranger's folder may hold, and which have no end."""
    kinds = {name: stat.S_IFMT(Path(folder, name).lstat().st_mode) for name in names}
    plain = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    special = {name for name, kind in kinds.items() if kind not in plain}
    return special | shutil.ignore_patterns(*_NEVER_TOUCHED)(folder, names)


def _their_checkpoint(folder: Path) -> Path | None:
    """If checkpoint.pt is gone, or was torn by a kill, the numbered ones still tell."""
    for path in (folder / LATEST, *sorted(folder.glob("*-*.pt"))):
        try:
            with reading(path, memory_limit()) as file, zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                is_theirs = b"_GlobalSteps__global_step" in archive.open(name).read(_LARGEST_INDEX)
        except (FileNotFoundError, UnreadableFile):
            continue
        if is_theirs or path.name == LATEST:
            return path if is_theirs else None
    return None
