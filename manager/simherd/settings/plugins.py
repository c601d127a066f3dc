"""Imports the plug-ins that a config names, and checks what can be checked with no simulator."""

from __future__ import annotations

import importlib
import inspect
import operator
import os
import pkgutil
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simherd.files import is_inside
from simherd.registries import ALGORITHMS, ENCODERS, Registry
from simherd.settings.behavior import NetworkSettings
from simherd.settings.hyperparameters import Hyperparameters
from simherd.settings.report import nearest, shorten
from simherd.settings.section import KeyPath

_CLASS_PATH = re.compile(r"(?P<module>[\w./\\]+?)(\.py)?:(?P<name>[^\W\d][\w.]*)")
_ALGORITHM_ARGUMENTS = ("spec", "settings", "seed", "device", "demos")
_SIGNAL_ARGUMENTS = ("spec", "settings", "generator", "demos")


class UnusablePlugin(Exception):
    """A plug-in cannot be imported, or is not what its place needs. The text says why."""


def names_a_plugin(registry: Registry, name: str) -> bool:
    if registry.kind is None or name in registry.paths:
        return False
    return ":" in name or name in registry.installed()


def load_plugin(registry: Registry, name: str, stored_in: Path | None) -> None:
    """Adds the class to its registry. `stored_in` is the run that holds the config, if any."""
    assert registry.kind
    path = _CLASS_PATH.fullmatch(registry.installed().get(name, name))
    if "<locals>" in name:
        raise UnusablePlugin(
            f"{shorten(name.rpartition('.')[2])} is defined inside a function, where a resume "
            "could not find it. Define it at the top level of its file"
        )
    if not path:
        raise UnusablePlugin(
            f"'{shorten(name)}' names no class. Write module:Class, such as my_code:MyClass for "
            "the file my_code.py in the working folder"
        )
    parts = [part for part in re.split(r"[./\\]", path["module"]) if part]
    base = pkgutil.resolve_name(registry.kind.base)
    module = _imported(parts, stored_in)
    try:
        found = operator.attrgetter(path["name"])(module)
    except AttributeError:
        if parts == ["__main__"]:
            raise UnusablePlugin(
                f"the running program defines no {path['name']}. Only the script that defines a "
                "class of __main__ can find it, so call simherd from there. For the command line, "
                "train with the class in a module of its own"
            ) from None
        fitting = [key for key, each in vars(module).items() if _derives_from(each, base)]
        near = nearest(path["name"], fitting, cutoff=0.6)
        where = getattr(module, "__file__", None) or module.__name__
        hint = f". Did you mean {near}?" if near else ""
        raise UnusablePlugin(f"{where} defines no {path['name']}{hint}") from None
    _check_class(registry, found, base, path["name"])
    registry.plugins[name] = found


def _imported(parts: list[str], stored_in: Path | None) -> Any:
    module, folder = ".".join(parts), os.getcwd()
    if not parts or "__main__" in parts[1:]:
        raise UnusablePlugin(f"'{module}' is no module to import. Name the file with the class")
    # Importing `a.b` runs `a` too, and a module may import those beside it.
    is_local = os.path.isdir(parts[0]) or os.path.isfile(f"{parts[0]}.py")
    places = [Path(*parts[:length]) for length in range(len(parts) + 1)]
    if stored_in and is_local and any(is_inside(place, stored_in) for place in places):
        raise UnusablePlugin(
            f"would run code from inside the run {stored_in}, so it is not imported. If you trust "
            "that code, copy it to a folder outside the run, and start simherd there"
        )
    files = (
        Path(f"{parts[0]}.py"),
        Path(*parts[:-1], f"{parts[-1]}.py"),
        Path(*parts, "__init__.py"),
    )
    if parts[0] in sys.stdlib_module_names and any(map(os.path.isfile, files)):
        raise UnusablePlugin(
            f"Python itself has a module named {parts[0]}, which the one in {folder} would clash "
            f"with. Rename yours, such as to my_{parts[0]}"
        )
    if is_local and folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UnusablePlugin(
                f"there is no module {module} in {folder} or among the installed packages. Check "
                "the name, and start simherd in the folder that holds it"
            ) from None
        raise UnusablePlugin(
            f"your module {module} failed while it was imported:\n{_users_traceback(error)}\n"
            "  Mend that file. Code that should not run on import belongs under "
            '`if __name__ == "__main__":`'
        ) from None


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, importlib.__file__)
    report.stack[:] = [
        frame for frame in report.stack if frame.filename not in ours and frame.filename[0] != "<"
    ]
    return textwrap.indent("".join(report.format()).rstrip(), "    | ")


def _derives_from(found: object, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def _check_class(registry: Registry, found: Any, base: type, name: str) -> None:
    if not _derives_from(found, base):
        home = "torch.nn" if registry is ENCODERS else "simherd.plugins"
        raise UnusablePlugin(f"{name} must be a class that derives from {home}.{base.__name__}")
    lacking = sorted(getattr(found, "__abstractmethods__", ()))
    if registry is ALGORITHMS:
        lacking += [key for key in ("settings_model", "is_on_policy") if not hasattr(found, key)]
    if registry is ENCODERS and found.forward is base.forward:  # type: ignore[attr-defined]
        lacking.append("forward")
    if lacking:
        raise UnusablePlugin(f"your class {name} lacks {', '.join(lacking)}. Add that to it")
    if registry is ENCODERS:
        return
    arguments = _ALGORITHM_ARGUMENTS if registry is ALGORITHMS else _SIGNAL_ARGUMENTS
    try:
        inspect.signature(found.__init__).bind("self", *arguments)
    except TypeError:
        raise UnusablePlugin(
            f"the constructor of {name} must take {', '.join(arguments)}. Put its own settings "
            "into its settings_model"
        ) from None
    # A class of ours that it derives from reads its own keys from that model.
    models = (getattr(each, "settings_model", None) for each in found.__mro__ if _is_ours(each))
    settings_base = next(filter(None, models), Hyperparameters)
    if not _derives_from(found.settings_model, settings_base):
        raise UnusablePlugin(
            f"the settings_model of {name} must be a class that derives from "
            f"{settings_base.__name__}"
        )


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("simherd.")


def encoder_argument_problems(network: NetworkSettings) -> Iterator[tuple[KeyPath, str]]:
    """Compares `encoder_args` with the constructor. Paths start in the `network_settings`."""
    if not network.encoder:
        if network.encoder_args:
            yield ("encoder_args",), "needs an `encoder` beside it. Add that, or remove these"
        return
    encoder = ENCODERS[network.encoder]
    signature, name = inspect.signature(encoder), encoder.__name__
    try:
        given = signature.bind_partial("observation_specs", "hidden_units").arguments
    except TypeError:
        yield ("encoder",), f"the constructor of {name} must take observation_specs, hidden_units"
        return
    others = {key: each for key, each in signature.parameters.items() if key not in given}
    named = {
        key: each
        for key, each in others.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in others.values())
    for key in network.encoder_args:
        if key in given or not (takes_any or key in named):
            near = nearest(key, named)
            hint = f"Did you mean `{near}`?" if near else f"It takes {', '.join(named) or 'none'}"
            yield ("encoder_args", key), f"is no further argument of {name}. {hint}"
    for key, each in named.items():
        if each.default is each.empty and key not in network.encoder_args:
            yield ("encoder",), f"{name} needs the argument `{key}`. Add it under encoder_args"
