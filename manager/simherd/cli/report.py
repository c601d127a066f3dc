"""Write one HTML page about runs: failures on their curves, time, and differing settings."""

from __future__ import annotations

import argparse
import importlib.util
import logging
from pathlib import Path

from simherd.cli import exit_codes
from simherd.cli.stored import add_results_dir, names_a_file, write_output
from simherd.errors import SettingsError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run's folder or id, or a folder of runs such as a sweep",
    )
    add_results_dir(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a file or a folder (default: report.html in RUN, or for several, here)",
    )


def run(args: argparse.Namespace) -> int:
    from simherd.checkpoints.results import find_runs

    found = dict(find_runs(name, args.runs_folder) for name in args.runs)
    folders = list(dict.fromkeys(run for runs in found.values() for run in runs))
    home = args.out or (next(iter(found)) if len(found) == 1 else Path())
    path = args.out if names_a_file(args.out, ".html") else home / "report.html"
    if not importlib.util.find_spec("matplotlib"):
        raise SettingsError("A report needs simherd's extra `report`: pip install matplotlib")
    from simherd.reporting.history import read_history
    from simherd.reporting.page import render_page

    names = [folder.absolute().name for folder in folders]
    if len(found) == 1 and folders != [given := next(iter(found))]:
        names = [folder.relative_to(given).as_posix() for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    runs = dict(zip(folders, names, strict=True))
    page = render_page(
        [read_history(folder, name) for folder, name in runs.items()],
        may_join={name for folder, name in runs.items() if folder not in found},
    )
    write_output(path, page.encode(errors="replace"))
    _log.info("Wrote %s", path)
    return exit_codes.DONE
