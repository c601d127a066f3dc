"""What is checked in the settings before anything starts. Loads neither torch nor NumPy.

A setting with no effect is warned about by name. Settings that are stored in a run may have come
from a stranger, so the program that they would start is checked too.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.files import is_inside
from simherd.settings import BehaviorSettings, RunSettings
from simherd.settings.run import EnvSettings
from simherd.unity.players import find_player

_log = logging.getLogger("simherd.training.support")


def check_supported(settings: RunSettings) -> None:
    """Raises a `SettingsError` if the settings cannot work, and warns of those with no effect."""
    check_chosen_lessons(settings)
    trained = {} if settings.checkpoint_settings.inference else settings.behaviors
    for name, behavior in trained.items():
        for key, demo_path in demo_paths(behavior):
            demo_files(f"behaviors.{name}.{key}", demo_path)
    own = settings.simherd
    if (own.in_process or own.envs_per_worker > 1) and not is_python_env(
        settings.env_settings.env_path
    ):
        flag = "--in-process" if own.in_process else "--envs-per-worker"
        raise SettingsError(f"{flag} is for --env gym:ID and py:MODULE:FUNCTION, not for Unity.")
    if settings.env_settings.is_auto and (settings.env_settings.env_path is None or own.in_process):
        raise SettingsError(
            "--num-envs auto launches simulators in processes of their own, so it needs --env, and "
            "no --in-process. Or give a number."
        )
    if own.ray:
        _check_ray(settings)
    if own.wandb and not importlib.util.find_spec("wandb"):
        raise SettingsError("--wandb needs simherd's extra `wandb`: pip install wandb")
    for note in _without_effect(settings):
        _log.warning("%s", note)


def check_chosen_lessons(settings: RunSettings) -> None:
    parameters = settings.environment_parameters or {}
    for name, number in settings.simherd.lessons.items():
        if name not in parameters:
            raise SettingsError(
                f"--lesson {name}={number}: the config's environment_parameters are "
                f"{', '.join(parameters) or 'empty'}."
            )
        if number >= (count := len(parameters[name].curriculum)):
            raise SettingsError(f"--lesson {name}={number}: its lessons are 0 to {count - 1}.")


def _check_ray(settings: RunSettings) -> None:
    if settings.env_settings.env_path is None:
        raise SettingsError(
            "--ray needs --env: each node launches its own simulators, so none is the Editor."
        )
    if settings.simherd.in_process:
        raise SettingsError("--ray and --in-process exclude each other. Remove one.")
    if importlib.util.find_spec("ray") is None:
        raise SettingsError('--ray needs Ray. In simherd\'s folder, run: pip install ".[ray]"')


def _without_effect(settings: RunSettings) -> Iterator[str]:
    env, engine, own = settings.env_settings, settings.engine_settings, settings.simherd
    run = settings.checkpoint_settings
    is_editor = env.env_path is None and env.num_envs == 1
    if env.env_path is None:
        unused = {
            "--env-args": env.env_args,
            "--no-graphics": engine.no_graphics,
            "--no-graphics-monitor": engine.no_graphics_monitor,
        }
        for flag in (flag for flag, value in unused.items() if value):
            yield f"{flag} has no effect without --env, as simherd launches nothing."
    if is_python_env(env.env_path):
        changed = [
            *engine.model_dump(exclude_defaults=True, exclude={"no_graphics"}),
            *env.model_dump(exclude_defaults=True, include={"env_args", "num_areas", "base_port"}),
            *own.model_dump(exclude_defaults=True, include={"float_image_order"}),
            *(["environment_parameters"] if settings.environment_parameters else []),
        ]
        yield from (f"{key} has no effect on a Python environment." for key in changed)
    if is_editor and env.base_port != type(env)().base_port:
        yield "--base-port has no effect on the Editor. Use --editor-port."
    if not is_editor and own.editor_port != type(own)().editor_port:
        yield "--editor-port has no effect with --env or --num-envs. Use --base-port."
    if env.env_path is not None and own.listen:
        yield "--listen has no effect with --env: players that simherd launches use loopback."
    if own.collectors and own.ray and env.is_auto:
        yield "--collectors has no effect with --num-envs auto, which gives each node one."
    if own.collectors and not own.ray:
        yield "--collectors has no effect without --ray."
    if run.inference and own.wandb:
        yield "--wandb has no effect with --inference, which writes nothing."
    if run.inference and run.force:
        yield "--force has no effect with --inference, which writes nothing."
    if run.inference and (own.stop_at_reward is not None or own.stop_on_plateau):
        yield "--stop-at-reward and --stop-on-plateau have no effect, as nothing is trained."
    if own.recipe_keeps and own.recipe == "none" and not settings.may_resume:
        yield "simherd.recipe_keeps has no effect without --recipe fast."
    if run.inference and own.recipe != "none":
        yield "--recipe has no effect with --inference, as nothing is trained."
    if own.resume_step is not None and run.force:
        yield "--force has no effect with --resume-step."


def demo_paths(settings: BehaviorSettings) -> Iterator[tuple[str, str]]:
    """Yields each key that names demonstrations, with its value."""
    for name, signal in settings.reward_signals.items():
        if signal.demos:
            yield f"reward_signals.{name}.demo_path", signal.demos
    if settings.behavioral_cloning:
        yield "behavioral_cloning.demo_path", settings.behavioral_cloning.demo_path


def demo_files(key: str, demo_path: str) -> list[Path]:
    """Returns the .demo files that `demo_path` names. `key` is for the error message."""
    path = Path(demo_path).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise SettingsError(
            f"{key}: there is no {path.absolute()}. Give a .demo file or a folder of them; a "
            "relative path starts from the working folder."
        )
    # macOS puts a hidden `._NAME.demo` beside each file that it zips or copies to another disk.
    found = (file for file in path.glob("*.demo") if not file.name.startswith("._"))
    if files := sorted(file for file in found if file.is_file()):
        return files
    raise SettingsError(f"{key}: {path} holds no .demo file. Folders inside it are not searched.")


def is_python_env(path: str | None) -> bool:
    """Whether `--env` is `gym:ID` or `py:MODULE:FUNCTION`, and not a Unity build."""
    return path is not None and path.startswith(("gym:", "py:")) and not os.path.exists(path)


def names_env(flag: object, assignments: Sequence[str] | None) -> bool:
    """Whether --env or --set has chosen the program."""
    keys = (each.partition("=")[0].strip() for each in assignments or ())
    return flag is not None or "env_settings.env_path" in keys


def check_stored_program(run: Path | None, env: EnvSettings, is_named: bool) -> None:
    """Shows the command that the settings stored in `run` would start.

    Refuses one that runs a file from inside that folder, unless the user has named the program.
    """
    if run is None or env.env_path is None or (is_named and not env.env_args):
        return
    command = shlex.join([env.env_path, *(env.env_args or ())])
    if not is_named and any(is_inside(path, run) for path in _files_run_by(env)):
        raise SettingsError(
            f"The settings stored in {run} would start {command}, which runs a file from inside "
            "that folder. Nothing was started. If you trust the run, name the program yourself: "
            f"--env {shlex.quote(env.env_path)}"
        )
    _log.info("The settings stored in %s start this program: %s", run, command)


def _files_run_by(env: EnvSettings) -> Iterator[Path]:
    """Yields the program and the files among its arguments, since it may be an interpreter."""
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
        with contextlib.suppress(KnownFailure):
            yield find_player(program)
        for before, argument in itertools.pairwise(["", *(env.env_args or ())]):
            if before.lower() != "-logfile":  # Unity only writes that one.
                yield from _files_named_in(argument)


def _files_named_in(argument: str) -> Iterator[Path]:
    """Reads an argument as a path, as a module for `python -m`, and as a line of shell."""
    is_script = len(argument.split()) > 1
    for word in {argument, *re.split(r"""[\s=;|&'"`()<>]+""", argument)}:
        if os.path.isfile(word) or (is_script and os.path.isdir(word)):
            yield Path(word)
        module = word.replace(".", os.sep)
        for file in (f"{word}/__main__.py", f"{module}/__main__.py", f"{module}.py"):
            if os.path.isfile(file):
                yield Path(file)


def _holds_python(folder: Path) -> bool:
    """Whether a file in the folder could be imported in place of a library of the same name."""
    patterns = ("*.py", "*.pyc", "*.pyd", "*.so", "*/__init__.*")
    return any(any(folder.glob(pattern)) for pattern in patterns)
