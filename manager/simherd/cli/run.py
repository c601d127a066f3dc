"""Run a script that was written for mlagents-envs 1.1.0, with no change to it."""

from __future__ import annotations

import argparse
import builtins
import importlib.util
import logging
import multiprocessing
import os
import pkgutil
import sys
import traceback
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType

from simherd.cli import exit_codes
from simherd.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Or the script's own flags could be taken for ours.
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=0,
        metavar="N",
        help="replace a failed simulator up to N times, and interrupt its episodes; -1 for no "
        "limit (default: 0, which raises the failure in the script)",
    )
    parser.add_argument(
        "-m", nargs=argparse.REMAINDER, dest="module", help="a module, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a .py file, and its arguments")


def run(args: argparse.Namespace) -> int:
    from simherd.compat import NoCounterpart, finder

    if args.max_restarts < -1:
        raise SettingsError(f"--max-restarts must be -1 or more, not {args.max_restarts}.")
    finder.max_restarts = args.max_restarts
    if "forkserver" in multiprocessing.get_all_start_methods():
        # Otherwise its server may import the script, and would do so without the hook.
        multiprocessing.set_forkserver_preload(["simherd.compat"])
    logging.getLogger("simherd").setLevel(logging.WARNING)  # Stdout is the script's.
    if not (words := args.script if args.module is None else [*args.module, *args.script]):
        raise SettingsError("Name what to run: simherd run script.py, or simherd run -m module.")
    if args.module is None and not os.path.exists(words[0]):
        raise SettingsError(
            f"There is no script {words[0]}. For a module, write: simherd run -m {words[0]}"
        )
    sys.argv = words
    try:
        if args.module is None:
            _run_script(words[0])
        else:
            _run_module(words[0])
    except NoCounterpart as error:
        frames = traceback.extract_tb(_from_the_script(error))
        places = [f"{each.filename}:{each.lineno}: " for each in frames if _is_users(each.filename)]
        print(*places[-1:], error, sep="", file=sys.stderr)
    except Exception as error:
        if not (in_script := _from_the_script(error)) and isinstance(error, SettingsError):
            raise
        sys.excepthook(type(error), error.with_traceback(in_script), in_script)
    else:
        return exit_codes.DONE
    return exit_codes.FAILED


def _run_script(path: str) -> None:
    if path.endswith(".ipynb"):
        raise SettingsError("In a notebook, make `import simherd.compat` the first line.")
    path = os.path.abspath(path)
    if archive := pkgutil.get_importer(path):  # A folder or a zip file.
        if not (spec := archive.find_spec("__main__")):
            raise SettingsError(f"{path} has no __main__.py. Name the script itself.")
        sys.path.insert(0, path)
        _run_as_main(importlib.util.module_from_spec(spec), spec.name)
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    script = ModuleType("__main__")
    vars(script).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    if loader is SourcelessFileLoader:
        _run_as_main(script, "__main__")
        return
    with open(path, "rb") as file:  # Not through the loader, which would cache it as bytecode.
        code = compile(file.read(), path, "exec", dont_inherit=True)
    _execute(script, code)


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(name) if top and importlib.util.find_spec(top) else None
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if not spec:
        raise SettingsError(f"There is no module {name}, here or among the installed packages.")
    sys.argv[0] = spec.origin or name
    _run_as_main(importlib.util.module_from_spec(spec), spec.name)


def _run_as_main(module: ModuleType, name: str) -> None:
    if not (code := vars(module)["__loader__"].get_code(name)):
        raise SettingsError(f"{name} has no Python code to run. Name a script, or another module.")
    _execute(module, code)


def _execute(module: ModuleType, code: CodeType) -> None:
    """Unlike `runpy`, leaves the module as `__main__`: threads and exit handlers still need it."""
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _is_users(file: str) -> bool:
    return not file.startswith(("<", os.path.dirname(os.path.dirname(__file__))))


def _from_the_script(error: BaseException) -> TracebackType | None:
    """Leaves out the frames that led to the script, so that its traceback reads as usual."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") == __name__:
        frames = frames.tb_next
    return frames
