"""Train the behaviors of a Unity build, or of the scene that is playing in the Editor."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from simherd.cli import exit_codes, signals
from simherd.cli.guardian import Guardian
from simherd.cli.guardian_link import GuardianLink
from simherd.cli.output import output_that_never_blocks
from simherd.errors import RunError, SettingsError, SimherdError
from simherd.files import run_holding
from simherd.reporting.console import log_to_console
from simherd.settings.flags import add_flags, settings_from_flags
from simherd.training.ending import explain
from simherd.training.spinning import brief_spinning
from simherd.training.stop import Stop

_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))
_MORE_THAN_ANY_CONFIG = 16 << 20
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        "--no-live-view", action="store_true", help="on a terminal too, print only plain lines"
    )
    group = parser.add_argument_group("the guardian, a parent process that outlives the trainer")
    group.add_argument(
        "--auto-resume",
        type=int,
        default=0,
        metavar="N",
        help="resume up to N times after a failure that may not recur (default: 0)",
    )
    group.add_argument(
        "--no-guardian", action="store_true", help="train in this process, as a debugger needs"
    )


def check_guardian_flags(args: argparse.Namespace) -> None:
    if args.auto_resume < 0:
        raise SettingsError(f"--auto-resume must be 0 or more, not {args.auto_resume}.")
    if args.auto_resume and (args.no_guardian or args.in_process):
        raise SettingsError(
            "--auto-resume needs the guardian. Remove --no-guardian or --in-process."
        )


def run(args: argparse.Namespace) -> int:
    check_guardian_flags(args)
    guardian = GuardianLink.from_environment()
    with output_that_never_blocks():
        if guardian.is_guarded or args.no_guardian or args.in_process:
            return _run_trainer(args, guardian)
        with _with_config_handed_on(args.argv, args.config) as argv:
            return Guardian(argv, args.auto_resume).run()


def _run_trainer(args: argparse.Namespace, guardian: GuardianLink) -> int:
    stop = Stop()
    signals.handle_stop_signals(lambda number: stop.request(signal.Signals(number).name))
    threading.excepthook = lambda failed: stop.request("failed", failed.exc_value)
    cause = None
    log_to_console(bool(args.debug), guardian.own_line_mark)
    try:
        code = _train(args, stop, guardian)
    except SimherdError as error:
        code = exit_codes.report_error(error)
        cause = error.cause if isinstance(error, RunError) else None
    except Exception as error:  # From before the run had a folder, such as a broken install.
        cause = explain(error, "launch", Path())
        code = exit_codes.report_error(RunError(cause))
    guardian.note_end(code, cause)
    signals.ignore_stop_signals()
    return code


@contextlib.contextmanager
def _with_config_handed_on(argv: list[str], config: Path | None) -> Iterator[list[str]]:
    """Copies the config of `learn <(make-config)`, whose descriptor only the guardian has."""
    if not config or config.parent not in _DESCRIPTOR_FOLDERS or not config.exists():
        yield argv
        return
    with tempfile.TemporaryDirectory(prefix="simherd-") as folder:
        copy = Path(folder, "piped-config.yaml")
        try:
            with config.open("rb") as pipe:
                copy.write_bytes(pipe.read(_MORE_THAN_ANY_CONFIG))
        except OSError as error:
            raise SettingsError(f"Cannot read the config {config}: {error.strerror}.") from error
        yield [str(copy) if Path(word) == config else word for word in argv]


def _train(args: argparse.Namespace, stop: Stop, guardian: GuardianLink) -> int:
    # Imports make many objects that all stay, and sweeping those again and again delays the start.
    gc.disable()
    from simherd.api import run_training
    from simherd.training.settings_checks import check_stored_program, names_env
    from simherd.training.watchers import Watchers

    def on_first_step() -> None:
        gc.freeze()
        gc.enable()
        guardian.note_first_step()

    with brief_spinning():  # A plug-in loads torch before the seed is known.
        loaded = settings_from_flags(args)
    log_to_console(loaded.settings.debug, guardian.own_line_mark)
    for warning in loaded.warnings:
        _log.warning("%s", warning)
    env = loaded.settings.env_settings
    check_stored_program(run_holding(args.config), env, names_env(args.env_path, args.assignments))
    with contextlib.ExitStack() as stack:
        view = None
        # A debugger needs the terminal for itself.
        if sys.stdout.isatty() and not (args.no_live_view or loaded.settings.simherd.in_process):
            from simherd.reporting.live import live_view

            view = stack.enter_context(live_view(guardian.stderr_is_terminal))
        watchers = Watchers(
            on_start=lambda folder: guardian.note_run(
                None if folder.read_only else folder.path,
                env.env_path,
                is_on_ray=bool(loaded.settings.simherd.ray),
            ),
            on_first_step=on_first_step,
            view=view,
        )
        result = run_training(loaded.settings, stop, watchers)
    if result.ended not in signal.Signals.__members__:
        _log.info("Training is done. The results are in %s.", result.path)
        return exit_codes.DONE
    _log.info("Stopped by %s.", "Ctrl-C" if result.ended == "SIGINT" else result.ended)
    return exit_codes.after_signal(signal.Signals[result.ended])
