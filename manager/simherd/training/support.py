"""What can be checked before anything starts. A setting with no effect is warned about by name."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator

from simherd.errors import SettingsError
from simherd.settings import RunSettings
from simherd.training.demo_paths import demo_files, demo_paths
from simherd.training.python_envs import is_python_env

_log = logging.getLogger(__name__)


def check_supported(settings: RunSettings) -> None:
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
    if own.ray:
        _check_ray(settings)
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
    if own.collectors and not own.ray:
        yield "--collectors has no effect without --ray."
    if run.inference and run.force:
        yield "--force has no effect with --inference, which writes nothing."
    if run.inference and (own.stop_at_reward is not None or own.stop_on_plateau):
        yield "--stop-at-reward and --stop-on-plateau have no effect, as nothing is trained."
    if own.resume_step is not None and run.force:
        yield "--force has no effect with --resume-step."
