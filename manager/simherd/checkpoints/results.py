"""A run's folder: finding it, locking it, and whether the run is new or continued.

The guardian uses this module, so it loads neither a numeric library nor pydantic.
"""

from __future__ import annotations

import contextlib
import errno
import filecmp
import itertools
import logging
import os
import re
import shutil
import stat
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from simherd.checkpoints.archive import LARGEST_INDEX
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.files import (
    CONFIGURATION_FILE,
    LATEST,
    LOG_FOLDER,
    SWEEP_FILE,
    first_free_path,
    set_aside,
    write_atomically,
)
from simherd.guarded_read import MIB, UnreadableFile, read_bytes, reading
from simherd.herd.system.limits import memory_limit

if TYPE_CHECKING:
    from simherd.settings import RunSettings

_LOCK_FILE = ".lock"
_LOCK_WAIT_S = 0.2
"""`is_locked` holds the lock for an instant."""
_DEEPEST_RUN = 3
"""As in results/SWEEP/TRIAL/SEED."""
_BAD_PLACE = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.EBUSY,
)
ORIGINALS_FOLDER = "from-mlagents"
"""Where a run of mlagents-learn is copied before simherd trains on in its folder."""
_NEVER_TOUCHED = ("events.out.*", "*.hdf5", ".*", f"{ORIGINALS_FOLDER}*")
_log = logging.getLogger("simherd.training.results")


def behaviors_with_checkpoints(run: Path) -> list[str]:
    """Returns the names of the run's folders that hold a checkpoint."""
    return sorted({checkpoint.parent.name for checkpoint in run.glob("*/*.pt")})


def other_runs(results: Path, holding: str) -> str:
    """Returns a sentence for an error, naming the runs that have a file which matches `holding`."""
    runs = sorted({file.relative_to(results).parts[0] for file in results.glob(f"*/{holding}")})
    return f" Runs in {results}: {', '.join(runs[:20])}." if runs else ""


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run that has been opened, and how the run uses what is in it."""

    path: Path
    resumes: bool
    """Whether behaviors continue from the checkpoints that they have here."""
    initialize_from: Path | None
    read_only: bool = False
    earlier_configuration: Path | None = None
    """Where the configuration.yaml that the checkpoints were trained with now is."""
    descriptor: int | None = None
    """The folder, held open. Windows needs none, as it moves no folder whose lock is held."""

    @property
    def is_in_place(self) -> bool:
        """Whether `path` still leads to the folder that was locked, and not to another run's."""
        if self.descriptor is None:
            return True
        try:
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        except OSError:
            return False

    def require_in_place(self) -> None:
        if not self.is_in_place:
            raise OSError(errno.ENOENT, "It was moved or deleted during the run", str(self.path))

    @property
    def log_dir(self) -> Path:
        return self.path / LOG_FOLDER

    def rewrite_configuration(self, settings: RunSettings) -> None:
        from simherd.settings import dump_yaml

        self.require_in_place()
        write_atomically(self.path / CONFIGURATION_FILE, dump_yaml(settings).encode())

    def restore_configuration(self) -> None:
        """Puts the earlier configuration.yaml back. Refused settings could not resume the run."""
        if self.earlier_configuration:
            with contextlib.suppress(OSError):
                self.earlier_configuration.replace(self.path / CONFIGURATION_FILE)


@contextlib.contextmanager
def open_run_folder(settings: RunSettings, seed: int) -> Iterator[RunFolder]:
    """Locks and prepares the run's folder. If it refuses, it has changed nothing."""
    with contextlib.ExitStack() as held:
        try:
            folder = _claim_run_folder(settings, seed, held)
        except OSError as error:
            if error.errno not in _BAD_PLACE:
                raise
            run = settings.checkpoint_settings
            raise SettingsError(
                f"Cannot use {Path(run.results_dir, run.run_id)} for the run: {error.strerror} "
                f"({error.filename}). Choose another --results-dir or --run-id."
            ) from error
        yield folder


def with_stored_recipe(settings: RunSettings) -> RunSettings:
    """Gives a run that is resumed the recipe that it had, unless the settings name one."""
    from simherd.settings.document import entries_of, parse, read_text
    from simherd.settings.report import ConfigReport

    run = settings.checkpoint_settings
    path = Path(run.results_dir).expanduser() / run.run_id / CONFIGURATION_FILE
    is_named = "recipe" in settings.simherd.model_fields_set
    if is_named or run.inference or not settings.may_resume or not os.path.isfile(path):
        return settings
    report = ConfigReport(str(path))
    try:
        own = entries_of(entries_of(parse(read_text(path, report), report)).get("simherd"))
    except SettingsError:
        _log.warning("%s is damaged. If the run had a recipe, give --recipe again.", path)
        return settings
    if "recipe" not in own or own["recipe"].value != "fast":
        return settings
    _log.info("The run keeps its fast recipe. --recipe none would turn that off.")
    return settings.with_own_options(recipe="fast")


def _claim_run_folder(settings: RunSettings, seed: int, held: contextlib.ExitStack) -> RunFolder:
    from simherd.settings import dump_yaml  # The guardian uses this module, without pydantic.

    run = settings.checkpoint_settings
    results = Path(run.results_dir).expanduser()
    path = results / run.run_id
    source = _run_to_initialize_from(results, run.initialize_from, settings, path)
    if run.inference:
        if source is None:
            require_checkpoints(path, "--inference plays a trained run", results)
        return RunFolder(path, resumes=source is None, initialize_from=source, read_only=True)

    must_resume = run.resume or settings.simherd.resume_step is not None
    if must_resume and _ended_before_first_checkpoint(path):
        _log.warning("%s ended before its first checkpoint, so it starts again at step 0.", path)
    elif must_resume:
        require_checkpoints(path, "--resume continues a run", results)
    resumes = must_resume or settings.simherd.resume_if_exists
    held.enter_context(locked(path))
    if is_used(path) and not resumes:
        if not run.force:
            raise SettingsError(
                f"The run id {run.run_id!r} is in use: {path} holds a run. Continue it "
                "with --resume, move it aside with --force, or choose another --run-id."
            )
        is_source = source and source.resolve() == path.resolve()
        moved = move_run_aside(path, held)
        source = moved if is_source else source
    if resumes:
        keep_originals(path)
    replaced = _write_configuration(path, dump_yaml(settings.for_record(seed)).encode())
    was_trained = bool(behaviors_with_checkpoints(path))
    descriptor = None
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        held.callback(os.close, descriptor)
    return RunFolder(
        path,
        resumes,
        source,
        earlier_configuration=replaced if was_trained else None,
        descriptor=descriptor,
    )


def _run_to_initialize_from(
    results: Path, run_id: str | None, settings: RunSettings, own_path: Path
) -> Path | None:
    if run_id is None:
        return None
    source = results / run_id
    if settings.simherd.resume_if_exists and behaviors_with_checkpoints(own_path):
        return source if behaviors_with_checkpoints(source) else None  # It has served already.
    require_checkpoints(source, "--initialize-from takes weights from a run", results)
    return source


def require_checkpoints(path: Path, purpose: str, results: Path) -> None:
    if any(path.glob("*/*.ckpt*")) and not behaviors_with_checkpoints(path):
        raise SettingsError(
            f"{purpose}, but {path} has TensorFlow checkpoints, from a release of ML-Agents that "
            "is too old. Train anew under another --run-id."
        )
    if not behaviors_with_checkpoints(path):
        raise SettingsError(
            f"{purpose}, but there is no checkpoint in {path}. Check the run id and "
            f"--results-dir.{other_runs(results, '*/checkpoint.pt')}"
        )


def _ended_before_first_checkpoint(path: Path) -> bool:
    has_saved = behaviors_with_checkpoints(path) or any(path.rglob("*.onnx"))
    return (path / CONFIGURATION_FILE).is_file() and not has_saved


def is_used(path: Path) -> bool:
    """Whether the folder holds a run. A failed start has left only logs and settings."""
    leftovers = (LOG_FOLDER, CONFIGURATION_FILE)
    return bool(behaviors_with_checkpoints(path)) or any(
        entry.name not in leftovers and not entry.name.startswith(".") for entry in path.iterdir()
    )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the run's lock. The system drops it when its holder dies, so it is never stale."""
    (path / LOG_FOLDER).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOG_FOLDER / _LOCK_FILE, timeout=_LOCK_WAIT_S)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise KnownFailure(
            "run-in-use", f"Another simherd is writing to {path} right now."
        ) from None
    except NotImplementedError:
        _log.warning("%s cannot be locked, so make sure that only one run uses it.", path)
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool | None:
    """Whether a trainer holds the run. None if the lock cannot be tried, as in another user's."""
    file = path / LOG_FOLDER / _LOCK_FILE
    if file.is_symlink() or not file.is_file():
        return False
    try:
        with filelock.FileLock(file, timeout=_LOCK_WAIT_S):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NotImplementedError):
        return None


def move_run_aside(path: Path, held: contextlib.ExitStack) -> Path:
    """`held` has only the folder's lock, and afterwards has that of the new, empty folder."""
    for inner in path.glob(f"*/**/{LOG_FOLDER}/{_LOCK_FILE}"):  # Such as sweep/run1.
        with locked(inner.parent.parent):
            pass
    if sys.platform == "win32":  # It cannot rename a folder with an open file.
        held.close()
    target = first_free_path(path.parent, f"{path.name}.old-")
    path.rename(target)
    _log.info("The earlier run is kept as %s.", target)
    held.close()
    held.enter_context(locked(path))
    return target


def _write_configuration(path: Path, text: bytes) -> Path | None:
    """Writes configuration.yaml, and returns where the one that it replaced is kept."""
    target, kept = path / CONFIGURATION_FILE, None
    try:
        if (earlier := read_bytes(target, 4 * MIB)) != text:
            kept = path / LOG_FOLDER / CONFIGURATION_FILE
            write_atomically(kept, earlier)
            kept = set_aside(kept)
    except FileNotFoundError:
        pass
    except UnreadableFile as error:
        _log.warning(
            "%s is damaged (%s), and is kept as %s.", target, error, set_aside(target).name
        )
    write_atomically(target, text)
    return kept


def _is_run(folder: Path) -> bool:
    """A sweep's folder may hold the settings of a run that failed to start there earlier."""
    has_files = (folder / CONFIGURATION_FILE).is_file() or bool(behaviors_with_checkpoints(folder))
    return has_files and not (folder / SWEEP_FILE).exists()


def find_run(name: str, results_dir: str) -> Path:
    """Finds a stored run by its folder or by its id."""
    results = Path(results_dir).expanduser()
    for path in (Path(name).expanduser(), results / name):
        if _is_run(path):
            return path
        if (path / SWEEP_FILE).is_file():
            raise SettingsError(
                f"{path} is a sweep. Name one of its runs, such as {name}/trial-001/seed-1, or the "
                "winner's .onnx in that folder."
            )
    elsewhere = "" if Path(name).is_absolute() else f", nor at {results / name}"
    raise SettingsError(
        f"There is no run at {name}{elsewhere}. Give a run's folder or its id."
        f"{other_runs(results, CONFIGURATION_FILE)}"
    )


def find_runs(name: str, results_dir: str) -> tuple[Path, list[Path]]:
    """Finds one run, or all those inside a folder. Returns what `name` names, and the runs."""
    for folder in (Path(name).expanduser(), Path(results_dir).expanduser() / name):
        if runs := list(_runs_within(folder, _DEEPEST_RUN)):
            return folder, runs
    run = find_run(name, results_dir)
    return run, [run]


def _runs_within(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth:
        for inner in sorted(folder.glob("*/")):
            is_moved_aside = inner.name == LOG_FOLDER or re.search(r"\.old-\d+$", inner.name)
            if inner.is_dir() and not (is_moved_aside or inner.is_symlink()):
                yield from _runs_within(inner, depth - 1)


def keep_originals(run: Path) -> None:
    """Copies the files of mlagents-learn that a resume could replace, unless that has been done."""
    folders = sorted({file.parent for file in run.glob("*/*.pt")})
    theirs = [str(path.relative_to(run)) for path in map(_mlagents_checkpoint, folders) if path]
    if not theirs:
        return
    for number in itertools.count(1):
        target = run / (ORIGINALS_FOLDER if number == 1 else f"{ORIGINALS_FOLDER}-{number}")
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
    """Also leaves out pipes and devices, which a stranger's folder may hold and which never end."""
    kinds = {name: stat.S_IFMT(Path(folder, name).lstat().st_mode) for name in names}
    plain = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    special = {name for name, kind in kinds.items() if kind not in plain}
    return special | shutil.ignore_patterns(*_NEVER_TOUCHED)(folder, names)


def _mlagents_checkpoint(folder: Path) -> Path | None:
    """Returns a checkpoint that shows that mlagents-learn wrote this folder, if it did.

    If checkpoint.pt is gone, or was torn by a kill, the numbered ones still tell.
    """
    for path in (folder / LATEST, *sorted(folder.glob("*-*.pt"))):
        try:
            with reading(path, memory_limit()) as file, zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                is_theirs = b"_GlobalSteps__global_step" in archive.open(name).read(LARGEST_INDEX)
        except (FileNotFoundError, UnreadableFile):
            continue
        if is_theirs or path.name == LATEST:
            return path if is_theirs else None
    return None
