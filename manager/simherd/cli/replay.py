"""Send a simulator again all that it was sent before a failure, and see whether that comes back."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import json
import logging
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from simherd.cli import exit_codes
from simherd.cli.stored import add_results_dir
from simherd.diagnosis.logs import printable
from simherd.errors import SettingsError, SimherdError
from simherd.guarded_read import UnreadableFile

if TYPE_CHECKING:
    from simherd.cli.replaying.play import Attempt
    from simherd.cli.replaying.stored import StoredFailure

_STEPS_SHOWN = 5
_ONLY_FOR_PLAYING = (
    *("env", "editor", "in_process", "run_stored_code", "editor_port"),
    *("pause_before", "tries", "timeout_wait", "env_args"),
)
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN_OR_FILE", help="a run's folder or id, a herd's log_dir, or a .rec file")
    add("--failure", type=int, metavar="N", help="the run's Nth failure (default: its latest)")
    add("--show", action="store_true", help="print the last steps, and start nothing")
    add("--steps", type=int, metavar="N", help=f"how many to show (default: {_STEPS_SHOWN})")
    add("--json", action="store_true", help="print JSON")
    add_results_dir(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--env", metavar="BUILD", help="play it on this, such as a fixed build")
    which.add_argument("--editor", action="store_true", help="play it in the Unity Editor")
    add("--editor-port", type=int, metavar="PORT", help="the port that the Editor connects to")
    add("--in-process", action="store_true", help="run a Python environment here, for a debugger")
    add(
        "--run-stored-code",
        action="store_true",
        help="build a Python environment with the function that the recording holds",
    )
    add("--pause-before", type=int, metavar="N", help="wait for Enter N steps before the end")
    add("--tries", type=int, metavar="N", help="replay up to N times, until the failure comes")
    add(
        "--timeout-wait",
        type=float,
        metavar="SECONDS",
        help="how long a step may take (default: as recorded, or no limit with --pause-before)",
    )
    add("--env-args", nargs=argparse.REMAINDER, help="the build's arguments, if not those recorded")


def run(args: argparse.Namespace) -> int:
    from simherd.cli.replaying.stored import load_failure

    _check_flags(args)
    output = sys.stdout
    # Only the JSON may reach stdout, whatever is logged or an environment prints.
    with contextlib.redirect_stdout(sys.stderr if args.json else output):
        failure = load_failure(args.run, args.failure, args.runs_folder)
        try:
            lines = list(_show(failure, args) if args.show else _replay(failure, args))
        except UnreadableFile as error:
            raise SettingsError(f"Cannot read {failure.recording.path}: {error}.") from None
    encoding = output.encoding or "utf-8"
    print(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding))
    return exit_codes.DONE


def _check_flags(args: argparse.Namespace) -> None:
    least = {"failure": 1, "steps": 1, "tries": 1, "pause_before": 0, "editor_port": 1}
    for name, lowest in least.items():
        if (value := getattr(args, name)) is not None and value < lowest:
            raise SettingsError(f"{_flag(name)} must be {lowest} or more, not {value}.")
    if args.timeout_wait is not None and not args.timeout_wait > 0:
        raise SettingsError(f"--timeout-wait must be above 0, not {args.timeout_wait}.")
    for name in _ONLY_FOR_PLAYING if args.show else ():
        if (value := getattr(args, name)) is not None and value is not False:
            _log.warning("%s has no effect with --show, which starts nothing.", _flag(name))
    if args.steps and not args.show:
        _log.warning("--steps has no effect without --show.")
    if args.in_process and args.timeout_wait and not args.show:
        _log.warning("--timeout-wait has no effect with --in-process.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _show(failure: StoredFailure, args: argparse.Namespace) -> Iterable[str]:
    from simherd.cli.replaying.show import describe_steps, json_value, last_steps

    steps = last_steps(failure, args.steps or _STEPS_SHOWN)
    if not args.json:
        return describe_steps(failure, steps)
    content = {
        "recording": str(failure.recording.path),
        "seed": failure.launch.seed,
        "step": failure.recording.last_step,
        "recorded_cause": failure.end and failure.end.cause.to_dict(),
        "steps": steps,
    }
    return [json.dumps(content, default=json_value)]


def _replay(failure: StoredFailure, args: argparse.Namespace) -> Iterable[str]:
    from simherd.cli.replaying.verdict import as_json, describe

    if not failure.recording.is_whole:
        raise SimherdError(
            f"{failure.recording.path} has only the last steps, since the recording had reached "
            "its limit. --show prints those. To replay such a late failure, train with a higher "
            "--record-limit."
        )
    attempt, tries = _try_until_reproduced(failure, args)
    if args.json:
        return [json.dumps(as_json(failure, attempt, tries), indent=2)]
    return [describe(failure, attempt, tries)]


def _try_until_reproduced(failure: StoredFailure, args: argparse.Namespace) -> tuple[Attempt, int]:
    from simherd.cli.replaying.launch import Launcher, Replacement
    from simherd.cli.replaying.play import Replay

    is_debugged = args.pause_before is not None
    timeout = args.timeout_wait or (math.inf if is_debugged else failure.launch.timeout)
    launcher = Launcher(
        failure,
        Replacement(
            env=args.env,
            env_args=args.env_args,
            editor=args.editor,
            editor_port=args.editor_port,
            in_process=args.in_process,
            runs_stored_code=args.run_stored_code,
            timeout=timeout,
        ),
    )
    recording, cause = failure.recording, failure.end and failure.end.cause
    ending = f", which ended with: {cause.summary}" if cause else "."
    _log.info("Replaying the %d steps of %s%s", recording.last_step, recording.path, ending)
    if cause and "hang" in cause.code:
        limit = math.inf if args.in_process else timeout
        how = f"after {limit:g} s (--timeout-wait)" if limit < math.inf else "only by your debugger"
        _log.info("If it hangs again, that is noticed %s.", how)
    if args.in_process and sys.__stderr__:
        faulthandler.enable(sys.__stderr__)
    most = args.tries or 1
    for tries in range(1, most + 1):
        with contextlib.chdir(launcher.folder), launcher.start() as herd:
            attempt = Replay(
                failure,
                herd,
                pause_before=max(1, args.pause_before) if is_debugged else None,
                editor_timeout=timeout if launcher.is_editor and timeout < math.inf else None,
            ).run()
        if attempt.reproduced or tries == most:
            break
        _log.info("Try %d of %d: %s.", tries, most, attempt.outcome.replace("-", " "))
    return attempt, tries
