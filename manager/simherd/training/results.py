"""A run's folder: whether the run is new or continued, and that nobody else is writing to it."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.files import (
    CONFIGURATION_FILE,
    LOG_FOLDER,
    first_free_path,
    set_aside,
    write_atomically,
)
from simherd.guarded_read import MIB, UnreadableFile, read_bytes
from simherd.training.mlagents_folder import keep_originals

if TYPE_CHECKING:
    from simherd.settings import RunSettings

_LOCK_FILE = ".lock"
_UNSAFE_IN_NAMES = re.compile(
    r'[\x00-\x1f/\\:*?"<>|]|[. ]$' if sys.platform == "win32" else r"[\x00-\x1f/]|^\.(?=\.?$)"
)
_BAD_PLACE = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST),
    *(errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EBUSY),
)
_log = logging.getLogger(__name__)


def file_name(behavior: str) -> str:
    """A behavior's name comes from the simulator, and must not lead out of the run's folder."""
    if behavior in ("", LOG_FOLDER, CONFIGURATION_FILE):
        return f"{behavior}_"
    return _UNSAFE_IN_NAMES.sub(lambda match: f"%{ord(match.group()):02X}", behavior)


def behaviors_with_checkpoints(run: Path) -> list[str]:
    """As their folders are named."""
    return sorted({checkpoint.parent.name for checkpoint in run.glob("*/*.pt")})


def other_runs(results: Path, holding: str) -> str:
    """A sentence to end an error with, on the runs that have a file which matches `holding`."""
    runs = sorted({file.relative_to(results).parts[0] for file in results.glob(f"*/{holding}")})
    return f" Runs in {results}: {', '.join(runs[:20])}." if runs else ""


@dataclass(frozen=True)
class RunFolder:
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

    def restore_configuration(self) -> None:
        """Settings that were refused must not stand as the run's own: they cannot resume it."""
        if self.earlier_configuration:
            with contextlib.suppress(OSError):
                self.earlier_configuration.replace(self.path / CONFIGURATION_FILE)


@contextlib.contextmanager
def open_run_folder(settings: RunSettings, seed: int) -> Iterator[RunFolder]:
    """Refuses before it changes anything."""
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


def _claim_run_folder(settings: RunSettings, seed: int, held: contextlib.ExitStack) -> RunFolder:
    from simherd.settings import dump_yaml  # The guardian uses this module, without pydantic.

    run = settings.checkpoint_settings
    results = Path(run.results_dir).expanduser()
    path = results / run.run_id
    source = _run_to_initialize_from(results, run.initialize_from, settings, path)
    if run.inference:
        if source is None:
            _require_checkpoints(path, "--inference plays a trained run", results)
        return RunFolder(path, resumes=source is None, initialize_from=source, read_only=True)

    must_resume = run.resume or settings.simherd.resume_step is not None
    if must_resume and _ended_before_first_checkpoint(path):
        _log.warning("%s ended before its first checkpoint, so it starts again at step 0.", path)
    elif must_resume:
        _require_checkpoints(path, "--resume continues a run", results)
    resumes = must_resume or settings.simherd.resume_if_exists
    held.enter_context(_locked(path))
    if _is_used(path) and not resumes:
        if not run.force:
            raise SettingsError(
                f"The run id {run.run_id!r} is in use: {path} holds a run. Continue it "
                "with --resume, move it aside with --force, or choose another --run-id."
            )
        for inner in path.glob(f"*/**/{LOG_FOLDER}/{_LOCK_FILE}"):  # Such as sweep/run1.
            with _locked(inner.parent.parent):
                pass
        if sys.platform == "win32":  # It cannot rename a folder with an open file.
            held.close()
        moved = _move_aside(path)
        source = moved if source and source.resolve() == path.resolve() else source
        held.close()
        held.enter_context(_locked(path))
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
    _require_checkpoints(source, "--initialize-from takes weights from a run", results)
    return source


def _require_checkpoints(path: Path, purpose: str, results: Path) -> None:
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


def _is_used(path: Path) -> bool:
    """A start that failed has left only its logs and settings, and does not count."""
    leftovers = (LOG_FOLDER, CONFIGURATION_FILE)
    return bool(behaviors_with_checkpoints(path)) or any(
        entry.name not in leftovers and not entry.name.startswith(".") for entry in path.iterdir()
    )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its holder dies, so none is ever stale."""
    (path / LOG_FOLDER).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOG_FOLDER / _LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Finding("run-in-use", f"Another simherd is writing to {path} right now.") from None
    except NotImplementedError:
        _log.warning("%s cannot be locked, so make sure that only one run uses it.", path)
    try:
        yield
    finally:
        lock.release()


def _move_aside(path: Path) -> Path:
    target = first_free_path(path.parent, f"{path.name}.old-")
    path.rename(target)
    _log.info("The earlier run is kept as %s.", target)
    return target


def _write_configuration(path: Path, text: bytes) -> Path | None:
    """Returns where the one that it replaced is kept."""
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
