"""What the commands that read a stored run share."""

from __future__ import annotations

import argparse
from pathlib import Path

from simherd import defaults
from simherd.errors import SettingsError
from simherd.files import write_atomically


def add_results_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--results-dir",
        default=defaults.RESULTS_DIR,
        dest="runs_folder",
        metavar="FOLDER",
        help="where to look for a run id (default: %(default)s)",
    )


def add_checkpoint_choice(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--step", type=int, metavar="N", help="the latest checkpoint at or before this step"
    )
    choice.add_argument("--best", action="store_true", help="the checkpoint that did best")
    parser.add_argument("--behavior", metavar="NAME", help="only this behavior")
    add_results_dir(parser)


def names_a_file(out: Path | None, suffix: str) -> bool:
    """Whether --out names a file. Otherwise it is absent or a folder, which need not exist yet."""
    if out is None or out.is_dir() or not (out.suffix or out.exists()):
        return False
    if out.suffix.lower() != suffix:
        raise SettingsError(f"--out {out} is no {suffix} file, and no folder. Choose another name.")
    return True


def write_output(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {path}: {error.strerror}. Choose another --out."
        ) from error
