"""Finds the recording that the user means, and checks what it says of its launch and its end."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from simherd import defaults
from simherd.cause import Cause
from simherd.checkpoints.results import find_run
from simherd.errors import SettingsError
from simherd.files import LOG_FOLDER
from simherd.guarded_read import UnreadableFile
from simherd.recording.folder import FOLDER, SUFFIX, kept_failures
from simherd.recording.reader import Recording, read_recording
from simherd.specs import ImageFormat
from simherd.unity.images import FloatOrder

_MOST_ENVS_IN_A_WORKER = 65536
_log = logging.getLogger(__name__)


class _Unity(BaseModel):
    num_areas: int
    float_image_order: FloatOrder


class StoredPlayer(_Unity):
    """A build that simherd launched."""

    kind: Literal["player"]
    env: str
    args: list[str]
    no_graphics: bool


class StoredListener(_Unity):
    """The Editor, or a player that the user started."""

    kind: Literal["editor", "listener"]
    port: int = Field(ge=1, le=defaults.HIGHEST_PORT)


class StoredPython(BaseModel):
    """The Python environments of one worker."""

    kind: Literal["python"]
    env: str | None
    """As for `--env`, if the function that builds them can be imported."""
    import_folder: str
    count: int = Field(ge=1, le=_MOST_ENVS_IN_A_WORKER)
    serves_requests: bool
    separates_teams: bool
    pickled: list[bytes]
    """The functions themselves. Only a worker unpickles them, and only if the user asks for it."""
    registrations: list[bytes]


class StoredLaunch(BaseModel):
    """How a recorded simulator was started."""

    worker_id: int
    seed: int
    timeout: float = Field(gt=0)
    start_timeout: float = Field(gt=0)
    images: ImageFormat
    threads: int = Field(ge=1)
    folder: str
    channels: list[Annotated[bytes, Field(min_length=16, max_length=16)]]
    source: StoredPlayer | StoredListener | StoredPython = Field(discriminator="kind")


class StoredEnd(BaseModel):
    """The failure with which a recording ends."""

    cause: Cause
    env_index: int | None
    was_rejected: bool
    """Whether the simulator did answer its last step, with values that had exploded."""


@dataclass(frozen=True)
class StoredFailure:
    """A recording that has been checked. `end` is None if its trainer was killed."""

    recording: Recording
    launch: StoredLaunch
    end: StoredEnd | None

    @property
    def home(self) -> Path:
        """The folder that came with the recording, and may come from a stranger as it does."""
        path = self.recording.path.absolute()
        run = next((each.parent for each in path.parents if each.name == LOG_FOLDER), None)
        return run or (path.parents[1] if path.parent.name == FOLDER else path.parent)


def load_failure(name: str, number: int | None, results_dir: str) -> StoredFailure:
    path = _find(name, number, results_dir)
    try:
        recording = read_recording(path)
        launch = StoredLaunch.model_validate(recording.launch)
        end = StoredEnd.model_validate(recording.end) if recording.end else None
    except (FileNotFoundError, UnreadableFile, ValidationError) as error:
        reason = "its launch or its end is damaged" if isinstance(error, ValidationError) else error
        raise SettingsError(f"Cannot read {path}: {reason}.") from None
    if end is None:
        _log.warning(
            "%s stops in step %d with no failure. Its trainer was killed or is still running, or "
            "the file was cut off.",
            path,
            recording.last_step,
        )
    return StoredFailure(recording, launch, end)


def _find(name: str, number: int | None, results_dir: str) -> Path:
    given = Path(name).expanduser()
    if given.suffix == SUFFIX and not given.is_dir() and not given.exists():
        raise SettingsError(
            f"There is no {given}. Only the latest failures of each cause are kept. Give the "
            "run's folder to replay its latest."
        )
    if given.exists() and not given.is_dir():
        if number is not None:
            raise SettingsError(f"--failure chooses within a run, but {given} is a file.")
        return given
    own = [each for each in (given / FOLDER, given / LOG_FOLDER / FOLDER) if each.is_dir()]
    own += [given] * (given.name == FOLDER and given.is_dir())
    # Each UnityEnv has a folder of its own within its log_folder.
    own += sorted(given.glob(f"worker-*/{FOLDER}/"), key=lambda each: -each.stat().st_mtime)
    folder = own[0] if own else find_run(name, results_dir) / LOG_FOLDER / FOLDER
    failures = {each.number: each for each in kept_failures(folder)}
    if number is not None and number not in failures:
        kept = ", ".join(f"{each.number} ({each.code})" for each in failures.values())
        raise SettingsError(f"{folder} has no failure {number}. It has {kept or 'none'}.")
    if failures:
        return failures[max(failures) if number is None else number].path
    if unfinished := list(folder.parent.glob(f"**/{FOLDER}/worker-*{SUFFIX}")):
        return max(unfinished, key=lambda path: path.lstat().st_mtime)
    raise SettingsError(
        f"{name} has no recording. One is kept only if a simulator fails after it has connected, "
        "and --record-limit is not 0."
    )
