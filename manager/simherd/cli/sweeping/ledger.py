"""sweep.json: what a sweep tries, and what has come of each run. A resume needs nothing else."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from simherd.errors import SettingsError
from simherd.files import SWEEP_FILE, write_atomically
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.version import __version__

FORMAT_VERSION = 1


class SeedRun(BaseModel):
    """One trial's training with one seed."""

    state: Literal["waiting", "trained", "done", "failed", "stopped"] = "waiting"
    """A run that was interrupted is `waiting`, or `trained` if only its judging is left."""
    score: FiniteFloat | None = None
    training_reward: FiniteFloat | None = None
    """The mean over the whole training, which is higher if it learned sooner."""
    cause: str | None = None


class Trial(BaseModel):
    """One choice of settings, and its runs by seed."""

    number: int = Field(ge=1)
    values: dict[str, str]
    runs: dict[int, SeedRun] = Field(default_factory=dict)
    is_hopeless: bool = False

    @property
    def name(self) -> str:
        return f"trial-{self.number:03}"

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs.values() if run.score is not None]

    @property
    def is_complete(self) -> bool:
        """Whether every seed has a score."""
        return len(self.scores) == len(self.runs) > 0

    @property
    def is_open(self) -> bool:
        return any(run.state in ("waiting", "trained") for run in self.runs.values())


class Ledger(BaseModel):
    """The content of sweep.json."""

    format_version: int = FORMAT_VERSION
    simherd_version: str = __version__
    command: str
    plan: dict[str, str]
    """All that must stay the same on a resume, by the name that an error gives it."""
    trials: list[Trial] = Field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Ledger:
        path = folder / SWEEP_FILE
        try:
            content = read_json_object(path)
            if (
                isinstance(version := content.get("format_version"), int)
                and version > FORMAT_VERSION
            ):
                raise SettingsError(f"{path} is from a newer release. Upgrade simherd.")
            return cls.model_validate(content)
        except (UnreadableFile, ValidationError) as error:
            reason = str(error).partition("\n")[0]
            raise SettingsError(
                f"{path} is damaged ({reason}), so this sweep cannot be resumed. Its runs are "
                "still whole. Start again with --force, which moves them aside."
            ) from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / SWEEP_FILE, self.model_dump_json(indent=2).encode())
