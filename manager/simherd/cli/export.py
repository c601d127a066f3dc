"""Write a run's .onnx from a checkpoint, with no simulator."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from simherd.cli import exit_codes
from simherd.cli.stored import add_checkpoint_choice, names_a_file, write_output
from simherd.errors import SettingsError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its id")
    add_checkpoint_choice(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="a file or a folder (default: the run's folder)"
    )


def run(args: argparse.Namespace) -> int:
    from simherd.training.stored_runs import find_run

    folder, is_file = find_run(args.run, args.runs_folder), names_a_file(args.out, ".onnx")
    from simherd.training.exports import export_run  # After those, as torch takes seconds.

    exports = export_run(folder, args.step, args.best, args.behavior)
    if is_file and len(exports) > 1:
        names = ", ".join(each.saved[0].behavior for each in exports)
        raise SettingsError(
            f"--out names one file, but the run has {names}. Add --behavior, or name a folder."
        )
    for (checkpoint, _), model, usual in exports:
        path = args.out if is_file else (args.out or usual.parent) / usual.name
        write_output(path, model)
        _log.info("Exported %s at step %d to %s", checkpoint.behavior, checkpoint.step, path)
    return exit_codes.DONE
