"""Write a run's .onnx from a checkpoint, with no simulator."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from simherd.cli import exit_codes
from simherd.cli.stored import add_checkpoint_choice, names_a_file, write_output
from simherd.errors import SettingsError
from simherd.unity_models.engines import check_package

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its id")
    add_checkpoint_choice(parser)
    parser.add_argument(
        "--package",
        metavar="VERSION",
        help="the version of com.unity.ml-agents that is to run the model (default: the run's)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="a file or a folder (default: the run's folder)"
    )


def run(args: argparse.Namespace) -> int:
    from simherd.checkpoints.results import find_run

    folder, is_file = find_run(args.run, args.runs_folder), names_a_file(args.out, ".onnx")
    if args.package is not None:
        check_package(args.package)
    from simherd.checkpoints.export import export_run  # After those, as torch takes seconds.

    exports = export_run(folder, args.step, args.best, args.behavior, args.package)
    if is_file and len(exports) > 1:
        names = ", ".join(each.saved.checkpoint.behavior for each in exports)
        raise SettingsError(
            f"--out names one file, but the run has {names}. Add --behavior, or name a folder."
        )
    for export in exports:
        checkpoint, usual = export.saved.checkpoint, export.usual_path
        path = args.out if is_file else (args.out or usual.parent) / usual.name
        write_output(path, export.model)
        _log.info(
            "Exported %s at step %d to %s%s",
            checkpoint.behavior,
            checkpoint.step,
            path,
            f", for Unity package {checkpoint.package}" if checkpoint.package else "",
        )
    return exit_codes.DONE
