"""Pickles what users hand over: lambdas, closures, and objects of any depth.

A worker never runs the user's script. It gets copies of the script's functions and classes, which
the standard pickler cannot find by name. So the copies are kept in a stand-in for `__main__`, and
an environment can still hand them to a `multiprocessing` pool.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from simherd.python_envs import shared_objects
from simherd.python_envs.object_path import path_to

_HIDDEN_FILE = "<dynamic-code>"
_FRAMES_PER_LEVEL = 8
_STACK_SAFE_LEVELS = 100
_WITH_STATE_SETTER = 6

_PythonPickler: Any = getattr(pickle, "_Pickler", pickle.Pickler)
"""It has no public name. Without it, depth is limited and an error gives no path to its culprit."""

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()

_SCRIPT_MODULES = ("__main__", "__mp_main__")


class Unpicklable(Exception):
    """An object cannot be pickled. The text gives the path to it, and the reason."""

    def __init__(self, text: str, fix: str | None = None) -> None:
        super().__init__(text)
        self.fix = fix


def pickle_anything(
    value: object, name: str, exported: shared_objects.Exported | None = None
) -> bytes:
    """Pickles `value`, or raises `Unpicklable` with a path to the culprit that starts at `name`.

    Pipes, queues and locks can be pickled only if `exported` is given, and are added to it.
    """
    buffer = io.BytesIO()
    with contextlib.ExitStack() as by_value:
        with contextlib.suppress(Exception):  # The slow pickler gets deeper, or tells why not.
            _Pickler(buffer, by_value, exported).dump(value)
            return buffer.getvalue()
        buffer = io.BytesIO()
        tracing = _TracingPickler(buffer, _Pickler(io.BytesIO(), by_value, exported))
        try:
            _on_new_thread(lambda: tracing.dump(value))
        except Exception as error:
            culprit = tracing.trail[-1] if tracing.trail else value
            kind = f"{type(culprit).__module__}.{type(culprit).__qualname__}"
            where = path_to(culprit, value, name) or f"something inside {name}"
            is_shared = any(map(shared_objects.is_shared_object, tracing.trail))
            raise Unpicklable(
                f"{where} is a {kind.removeprefix('builtins.')} ({error})",
                shared_objects.SHARING_FIX if is_shared else None,
            ) from None
        return buffer.getvalue()


def let_environments_pickle_script_code() -> None:
    """Lets `multiprocessing` pickle the copies of the script's functions and classes.

    Call it only in a worker, as it changes `__main__` and how `multiprocessing` pickles.
    """

    def reduce(pickler: object, value: Any) -> Any:
        if not is_named_in_script(value):
            return NotImplemented
        name = value.__qualname__
        return named_or_copied, (name, pickle_anything(value, name))

    stand_in_for_script()
    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles shared objects and unimportable modules.

    Code travels by value if its module is loaded here, but cannot be found by its name.
    """

    def __init__(
        self,
        file: io.BytesIO,
        by_value: contextlib.ExitStack,
        exported: shared_objects.Exported | None,
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._by_value = by_value
        self._exported = exported
        self._looked_up = {"__main__", "builtins"}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType) and types.CodeType in self.dispatch_table:
            # Newer cloudpickle hides the file, which tracebacks from a worker must name.
            rebuild, parts = self.dispatch_table[types.CodeType](value)
            return rebuild, tuple(value.co_filename if _is_hidden(p) else p for p in parts)
        if isinstance(value, type | types.FunctionType):
            name = getattr(value, "__module__", None)
            if isinstance(name, str) and name not in self._looked_up:
                self._looked_up.add(name)
                module = sys.modules.get(name)
                registered = name in cloudpickle.list_registry_pickle_by_value()
                if module and not registered and _is_unimportable(module):
                    cloudpickle.register_pickle_by_value(module)
                    self._by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        elif (shared := shared_objects.reduce_shared(value, self._exported)) is not NotImplemented:
            return shared
        reduced = super().reducer_override(value)
        if not (isinstance(reduced, tuple) and len(reduced) == _WITH_STATE_SETTER):
            return reduced
        fill = reduced[-1]  # It travels by value.
        if isinstance(value, type):
            if value not in _received_classes:
                _own_classes.add(value)
            fill = functools.partial(_fill_class, fill)
        if is_named_in_script(value):
            fill = functools.partial(fill_and_name, fill)
        return *reduced[:-1], fill


def _fill_class(fill: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """Sets the attributes of an unpickled class, unless it was defined in this process.

    When a script's class comes back from a worker, cloudpickle would overwrite the original's
    attributes, and its methods with copies that no longer see the script's globals.
    """
    if kind not in _own_classes:
        _received_classes.add(kind)
        fill(kind, state)


def _is_hidden(part: object) -> bool:
    return isinstance(part, str) and part == _HIDDEN_FILE


def _is_unimportable(module: types.ModuleType) -> bool:
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    package = module.__name__.partition(".")[0]
    with contextlib.suppress(Exception):  # Third-party finders raise what they like.
        return not any(finder.find_spec(package, None) for finder in sys.meta_path)
    return False


class _TracingPickler(_PythonPickler):  # type: ignore[misc]
    """The pure-Python pickler, which records the path to a failure and has no limit on depth.

    Every so many levels it goes on in a new thread, which has a stack and a recursion count of
    its own. Raising the recursion limit would be a change to the user's process, and from Python
    3.12 it no longer helps the C pickler.
    """

    def __init__(self, file: io.BytesIO, rules: _Pickler) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.trail: list[object] = []
        self.dispatch_table = rules.dispatch_table
        self._rules = rules
        levels = sys.getrecursionlimit() // _FRAMES_PER_LEVEL
        self._levels_per_thread = max(1, min(levels, _STACK_SAFE_LEVELS))

    def reducer_override(self, value: object) -> Any:
        return self._rules.reducer_override(value)

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        save = _PythonPickler.save
        self.trail.append(value)
        if len(self.trail) % self._levels_per_thread:
            save(self, value, save_persistent_id)
        else:
            _on_new_thread(lambda: save(self, value, save_persistent_id))
        self.trail.pop()


def _on_new_thread(work: Callable[[], None]) -> None:
    errors: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error.with_traceback(None))  # It would grow with every thread.

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


class _ScriptModule(types.ModuleType):
    """Takes the place of the script as `__main__`, and holds the copies that have arrived."""


def stand_in_for_script() -> None:
    """Replaces `__main__`, in a worker or in a process that its environment has spawned."""
    if not isinstance(main := sys.modules["__main__"], _ScriptModule):
        sys.modules["__simherd_main__"] = main  # It is still running.
        sys.modules["__main__"] = _ScriptModule("__main__")


def is_named_in_script(value: Any) -> bool:
    return (
        isinstance(value, type | types.FunctionType)
        and value.__module__ == "__main__"
        and hasattr(sys.modules["__main__"], value.__qualname__)
    )


def fill_and_name(fill: Callable[[Any, Any], object], value: Any, state: Any) -> None:
    """Completes a copy that is being unpickled."""
    fill(value, state)
    if isinstance(main := sys.modules["__main__"], _ScriptModule):
        setattr(main, value.__qualname__, value)


def named_or_copied(name: str, pickled: bytes) -> Any:
    """Returns the script's own object if this process has it, as a fork does, or else a copy."""
    found = getattr(sys.modules["__main__"], name, None)
    if getattr(found, "__module__", None) in _SCRIPT_MODULES:
        return found
    if not hasattr(sys.modules["__main__"], "__file__"):
        stand_in_for_script()
    return pickle.loads(pickled)
