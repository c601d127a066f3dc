"""Pickling what users hand over: lambdas, closures, and objects of any depth."""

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

from simherd.hosts.python import script_names, sharing
from simherd.hosts.python.object_path import path_to

_HIDDEN_FILE = "<dynamic-code>"
_FRAMES_PER_LEVEL = 8
_STACK_SAFE_LEVELS = 100
_WITH_STATE_SETTER = 6

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Unpicklable(Exception):
    """Its text is the path to the culprit, and why that cannot be pickled."""

    def __init__(self, text: str, fix: str | None = None) -> None:
        super().__init__(text)
        self.fix = fix


def pickle_anything(value: object, name: str, lent: sharing.Lent | None = None) -> bytes:
    """`name` starts the path in an error. Pipes, queues and the like need `lent`, and fill it."""
    buffer = io.BytesIO()
    with contextlib.ExitStack() as by_value:
        with contextlib.suppress(Exception):  # The slow pickler gets deeper, or tells why not.
            _Pickler(buffer, by_value, lent).dump(value)
            return buffer.getvalue()
        buffer = io.BytesIO()
        careful = _CarefulPickler(buffer, _Pickler(io.BytesIO(), by_value, lent))
        try:
            _on_new_thread(lambda: careful.dump(value))
        except Exception as error:
            culprit = careful.trail[-1] if careful.trail else value
            kind = f"{type(culprit).__module__}.{type(culprit).__qualname__}"
            where = path_to(culprit, value, name) or f"something inside {name}"
            is_shared = any(map(sharing.is_shared_object, careful.trail))
            raise Unpicklable(
                f"{where} is a {kind.removeprefix('builtins.')} ({error})",
                sharing.SHARING_FIX if is_shared else None,
            ) from None
        return buffer.getvalue()


def let_environments_pickle_script_code() -> None:
    """Only in a worker, as it changes `__main__` and how `multiprocessing` pickles."""

    def reduce(pickler: object, value: Any) -> Any:
        if not script_names.is_named_in_script(value):
            return NotImplemented
        name = value.__qualname__
        return script_names.named_or_copied, (name, pickle_anything(value, name))

    script_names.stand_in_for_script()
    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends code by value if its module is loaded here, but cannot be found by its name."""

    def __init__(
        self, file: io.BytesIO, by_value: contextlib.ExitStack, lent: sharing.Lent | None
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._by_value = by_value
        self._lent = lent
        self._looked_up = {"__main__", "builtins"}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            # Newer cloudpickle hides the file, which tracebacks from a worker must name.
            rebuild, parts = self.dispatch_table[types.CodeType](value)
            return rebuild, tuple(value.co_filename if _is_hidden(p) else p for p in parts)
        if isinstance(value, type | types.FunctionType):
            name = getattr(value, "__module__", None)
            if isinstance(name, str) and name not in self._looked_up:
                self._looked_up.add(name)
                module = sys.modules.get(name)
                registered = name in cloudpickle.list_registry_pickle_by_value()
                if module and not registered and _is_beyond_reach(module):
                    cloudpickle.register_pickle_by_value(module)
                    self._by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        elif (shared := sharing.reduce_shared(value, self._lent)) is not NotImplemented:
            return shared
        reduced = super().reducer_override(value)
        if not (isinstance(reduced, tuple) and len(reduced) == _WITH_STATE_SETTER):
            return reduced
        fill = reduced[-1]  # It travels by value.
        if isinstance(value, type):
            if value not in _received_classes:
                _own_classes.add(value)
            fill = functools.partial(_fill_class, fill)
        if script_names.is_named_in_script(value):
            fill = functools.partial(script_names.fill_and_name, fill)
        return *reduced[:-1], fill


def _fill_class(fill: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """When a script's class comes back from a worker, cloudpickle would overwrite the original's
    attributes, and its methods with copies that no longer see the script's globals.
    """
    if kind not in _own_classes:
        _received_classes.add(kind)
        fill(kind, state)


def _is_hidden(part: object) -> bool:
    return isinstance(part, str) and part == _HIDDEN_FILE


def _is_beyond_reach(module: types.ModuleType) -> bool:
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    package = module.__name__.partition(".")[0]
    with contextlib.suppress(Exception):  # Third-party finders raise what they like.
        return not any(finder.find_spec(package, None) for finder in sys.meta_path)
    return False


class _CarefulPickler(pickle._Pickler):
    """The pure-Python pickler, which keeps a trail and has no limit on depth.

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
        save: Any = pickle._Pickler.save  # type: ignore[attr-defined]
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
