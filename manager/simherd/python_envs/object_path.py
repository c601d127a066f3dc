"""How one object is reached from another, in the words of the code that built them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import reprlib
import types
from collections import deque
from collections.abc import Iterator

_MOST_OBJECTS = 2_000_000
_LONGEST_PATH = 14
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType)


def path_to(target: object, root: object, name: str) -> str | None:
    """Returns the shortest path, such as `make_env -> closure 'network' -> .nodes[3].lock`."""
    # Holds each object, so that no id is reused during the search.
    came_from: dict[int, tuple[object, object, str]] = {id(root): (root, None, name)}
    queue = deque([root])
    while queue and id(target) not in came_from and len(came_from) < _MOST_OBJECTS:
        parent = queue.popleft()
        for label, child in _children(parent):
            if id(child) not in came_from and not isinstance(child, _LEAVES):
                came_from[id(child)] = (child, parent, label)
                queue.append(child)
    if id(target) not in came_from:
        return None
    labels: list[str] = []
    while not labels or target is not None:
        _, target, label = came_from[id(target)]
        labels.append(label)
    return _joined(labels[::-1])


def _joined(labels: list[str]) -> str:
    if len(labels) > _LONGEST_PATH:
        half = _LONGEST_PATH // 2
        labels = [*labels[:half], f"({len(labels) - _LONGEST_PATH} more)", *labels[-half:]]
    path = labels[0]
    for before, label in itertools.pairwise(labels):
        path += label if before[0] in ".[" and label[0] in ".[" else f" -> {label}"
    return path


def _children(parent: object) -> Iterator[tuple[str, object]]:
    if isinstance(parent, types.FunctionType):
        yield from _captured_by(parent)
    elif isinstance(parent, functools.partial):
        yield "function", parent.func
        yield from ((f"argument {index}", value) for index, value in enumerate(parent.args))
        yield from ((f"argument {key!r}", value) for key, value in parent.keywords.items())
    elif isinstance(parent, types.MethodType):
        yield from (("self", parent.__self__), ("function", parent.__func__))
    elif isinstance(parent, dict):
        for key, value in list(parent.items()):
            yield from ((f"[{reprlib.repr(key)}]", value), ("a key", key))
    elif isinstance(parent, list | tuple | deque):
        yield from ((f"[{index}]", value) for index, value in enumerate(parent))
    elif isinstance(parent, set | frozenset):
        yield from (("an element", value) for value in parent)
    yield from _attributes(parent)
    if type(parent).__module__ == "__main__":  # Such a class is pickled too.
        yield f"class {type(parent).__name__}", type(parent)


def _attributes(parent: object) -> Iterator[tuple[str, object]]:
    with contextlib.suppress(Exception):  # Objects may compute their attributes.
        yield from ((f".{key}", value) for key, value in list(vars(parent).items()))
    for kind in type(parent).__mro__:
        for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield f".{key}", slot.__get__(parent)


def _captured_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield f"closure {name!r}", cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        yield f"default of {name!r}", value
    for name in sorted(_names_in(code) & function.__globals__.keys()):
        yield f"global {name!r}", function.__globals__[name]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
