"""The program that a run's stored settings would start. The run may have come from a stranger."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.files import BEST, LATEST, LOG_FOLDER, PREVIOUS
from simherd.settings.run import EnvSettings
from simherd.training.python_envs import is_python_env
from simherd.unity.players import find_player

_log = logging.getLogger(__name__)


def run_holding(config: object) -> Path | None:
    """The run whose folder a config file lies in, if it lies in one."""
    if not isinstance(config, Path):
        return None
    folder = config.parent.parent if config.parent.name == LOG_FOLDER else config.parent
    if not config.name.startswith("configuration."):
        return None
    has_saved = any(map(_is_checkpoint, folder.glob("*/*.pt")))
    return folder if has_saved or os.path.isdir(folder / LOG_FOLDER) else None


def _is_checkpoint(path: Path) -> bool:
    """By its name, since a project may keep other .pt files beside a config of its own."""
    is_numbered = path.name.startswith(f"{path.parent.name}-")
    return is_numbered or path.name in (LATEST, PREVIOUS, BEST)


def names_env(flag: object, assignments: Sequence[str] | None) -> bool:
    """Whether --env or --set has chosen the program."""
    keys = (each.partition("=")[0].strip() for each in assignments or ())
    return flag is not None or "env_settings.env_path" in keys


def check_stored_program(run: Path | None, env: EnvSettings, is_named: bool) -> None:
    """Shows the command, and refuses one from inside `run` unless the user `is_named` it."""
    if run is None or env.env_path is None or (is_named and not env.env_args):
        return
    command = shlex.join([env.env_path, *(env.env_args or ())])
    if not is_named and any(_is_inside(path, run) for path in _files_run_by(env)):
        raise SettingsError(
            f"The settings stored in {run} would start {command}, which runs a file from inside "
            "that folder. Nothing was started. If you trust the run, name the program yourself: "
            f"--env {shlex.quote(env.env_path)}"
        )
    _log.info("The settings stored in %s start this program: %s", run, command)


def _files_run_by(env: EnvSettings) -> Iterator[Path]:
    """With the files among its arguments, since the program may be an interpreter."""
    program = env.env_path or ""
    if is_python_env(program):
        module, has_module, _ = program.partition(":")[2].partition(":")
        parts = [part for part in re.split(r"[./\\]", module.removesuffix(".py")) if part]
        # Importing `a.b` runs `a` too, and the working folder is searched first.
        for length in range(1, len(parts) + 1) if has_module else ():
            yield Path(*parts[:length])
        if has_module or not program.startswith("gym:") or _holds_python(Path()):
            yield Path()
    elif os.path.exists(program) or not program.startswith("stub:"):
        yield Path(os.path.expanduser(program))
        with contextlib.suppress(Finding):
            yield find_player(program)
        for before, argument in itertools.pairwise(["", *(env.env_args or ())]):
            if before.lower() != "-logfile":  # Unity only writes that one.
                yield from _files_named_in(argument)


def _files_named_in(argument: str) -> Iterator[Path]:
    """As a path, as a module for `python -m`, or as a folder that a line of shell may enter."""
    is_script = len(argument.split()) > 1
    for word in {argument, *re.split(r"""[\s=;|&'"`()<>]+""", argument)}:
        if os.path.isfile(word) or (is_script and os.path.isdir(word)):
            yield Path(word)
        module = word.replace(".", os.sep)
        for file in (f"{word}/__main__.py", f"{module}/__main__.py", f"{module}.py"):
            if os.path.isfile(file):
                yield Path(file)


def _holds_python(folder: Path) -> bool:
    """Such a file would be imported in place of a library of the same name."""
    patterns = ("*.py", "*.pyc", "*.pyd", "*.so", "*/__init__.*")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _is_inside(path: Path, folder: Path) -> bool:
    """As written, or once links are followed. By identity, as a disk may ignore letter case."""
    if "\0" in str(path):
        return False
    for spelling in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for place in (spelling, *spelling.parents):
            with contextlib.suppress(OSError):
                if place.samefile(folder):
                    return True
    return False
