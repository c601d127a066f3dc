"""The models to be judged: one file, or those of a stored run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from simherd.errors import SettingsError


class Contender(NamedTuple):
    content: bytes
    label: str


class Contenders(NamedTuple):
    by_behavior: dict[str, Contender]
    any_name: bool
    """The only model plays whatever it fits."""
    lessons: Mapping[str, int] | None


def model_file(path: Path, behavior: str | None) -> Contenders:
    try:
        contender = Contender(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    return Contenders({behavior or path.stem: contender}, behavior is None, None)


def models_of_run(run: Path, step: int | None, best: bool, behavior: str | None) -> Contenders:
    # Only these need torch.
    from simherd.training.exports import export_run
    from simherd.training.saved_run import newest, with_their_status

    exports = {each.saved[0].behavior: each for each in export_run(run, step, best, behavior)}
    by_behavior = {
        name: Contender(each.model, f"{run}, step {each.saved[0].step}")
        for name, each in exports.items()
    }
    latest = newest(with_their_status(run, {name: each.saved for name, each in exports.items()}))
    return Contenders(by_behavior, False, latest.lessons if latest else None)
