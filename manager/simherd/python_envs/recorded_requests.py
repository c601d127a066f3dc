"""Turns the vector adapters' pickled requests and replies into plain data, and requests back.

A recording must hold no pickle, since reading one could run any code.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.python_envs import requests
from simherd.python_envs.observation_packer import ObservationPacker, open_frames, packer_for
from simherd.recording.answers import array_from
from simherd.recording.format import sensor_spec
from simherd.specs import Array

BEHAVIOR = "the environments"
_CALLS = {
    function.__name__: function
    for function in (
        requests.get_attribute,
        requests.has_attribute,
        requests.call_method,
        requests.call_or_get,
        requests.set_innermost,
        requests.set_outermost,
        requests.is_wrapped_by,
    )
}
_DEEPEST = 16
_LARGEST_INT = (1 << 63) - 1


class Unrecorded(Exception):
    """A request held an object that is no plain data. The text is the name of its class."""


class GymTranslator:
    """A `RequestTranslator` for one worker. It learns the spaces from the first reply."""

    def __init__(self) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.needs_replies_at_once = True
        self._space: Any = None
        self._packer: ObservationPacker | None = None
        self._dtype = ""
        self._frames: Array | None = None
        self._kind: int | None = None

    def plain_request(self, request: bytes) -> Any:
        self._kind, *arguments = pickle.loads(request)
        if self._kind == requests.STEP:
            packed, overrides, same_step = arguments
            actions = packed if type(packed) is tuple else {"each": _plain(packed)}
            return self._kind, actions, overrides and [*overrides.items()], bool(same_step)
        if self._kind == requests.RESET:
            given, shared = arguments
            if shared and self._frames is None:
                self._frames = open_frames(shared, self._space.shape, self._dtype)
            self.needs_replies_at_once = self._frames is not None
            return self._kind, _plain(given)
        calls = ((index, *pickle.loads(call)) for index, call in arguments[0].items())
        return self._kind, [(index, call.__name__, _plain(given)) for index, call, given in calls]

    def plain_reply(self, reply: bytes) -> tuple[list[Any], int]:
        if self._kind == requests.APPLY:
            return [], 0
        results = pickle.loads(reply)
        if self._packer is None:
            self._describe(results[0].observation_space)
            return [], 0
        plain: list[Any] = []
        size = 0
        for index, result in enumerate(results):
            if result is None:
                plain.append(None)
                continue
            if type(packed := result[0]) is bytes and self._dtype:
                arrays = [(self._dtype, packed)]
                size += len(packed)
            else:
                arrays = self._arrays(packed, index)
                size += sum(len(data) for _, data in arrays)
            if self._kind == requests.STEP:
                plain.append((arrays, float(result[1]), bool(result[2] or result[3])))
            else:
                plain.append((arrays, 0.0, False))
        return plain, size

    def _describe(self, space: Any) -> None:
        self._space, self._packer = space, packer_for(space)
        self._dtype = space.dtype.str if self._packer.size else ""
        sensors = [sensor_spec(name, part.shape) for name, part, _ in _array_parts(space)]
        self.specs = {BEHAVIOR: BehaviorSpec(sensors, ActionSpec(0, ()))}

    def _arrays(self, packed: Any, index: int) -> list[tuple[str, bytes]]:
        assert self._packer
        if self._frames is not None and type(packed) is int:
            return [(self._dtype, self._frames[index, packed].tobytes())]
        arrays = []
        for _, _, path in _array_parts(self._space):
            values = self._packer.unpack(packed)
            for key in path:
                values = values[key]
            values = np.asarray(values)
            arrays.append((values.dtype.str, values.tobytes()))
        return arrays


def _array_parts(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name, space and keys of each part that is an array of a fixed size."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = list(space) if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from _array_parts(space[key], (*path, key))
    elif packer_for(space).size:
        yield ".".join(map(str, path)), space, path


def request_from(plain: Any) -> bytes:
    """The reverse of `GymTranslator.plain_request`. Raises `Unrecorded`."""
    kind, first, *rest = plain
    if kind == requests.STEP:
        actions = _value(first["each"]) if isinstance(first, dict) else tuple(first)
        return pickle.dumps((kind, actions, dict(rest[0]), bool(rest[1])))
    if kind == requests.RESET:
        return pickle.dumps((kind, _value(first), None))
    calls = {
        int(index): pickle.dumps((_CALLS[name], _value(given))) for index, name, given in first
    }
    return pickle.dumps((requests.APPLY, calls))


def describe_request(plain: Any) -> dict[int, str]:
    """Says what each environment was asked to do."""
    kind, first, *rest = plain
    try:
        if kind == requests.RESET:
            return {index: f"reset({given or ''})" for index, given in _value(first).items()}
        if kind == requests.APPLY:
            return {int(index): f"{name}{tuple(_value(given))}" for index, name, given in first}
        actions = requests.unpack_actions(pickle.loads(request_from(plain))[1])
    except Unrecorded as unrecorded:
        return {0: f"a request with an object of class {unrecorded}"}
    instead = {index: "reset()" if resets else "nothing" for index, resets in rest[0]}
    return {index: instead.get(index, f"action {each}") for index, each in enumerate(actions)}


def _plain(value: Any, depth: int = 0) -> Any:
    """Whatever MessagePack would not give back with its type becomes a map with one key."""
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes):
        return value
    if kind is int and abs(value) <= _LARGEST_INT:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return {name: (value.dtype.str, value.shape, value.tobytes())}
    if depth < _DEEPEST and isinstance(value, dict):
        return {"dict": [_plain([key, each], depth + 1) for key, each in value.items()]}
    if depth < _DEEPEST and kind in (list, tuple):
        items = [_plain(each, depth + 1) for each in value]
        return items if kind is list else {"tuple": items}
    return {"unrecorded": kind.__name__}


def _value(plain: Any) -> Any:
    if isinstance(plain, list):
        return [*map(_value, plain)]
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    if kind in ("array", "scalar"):
        array = array_from(*content).copy()
        return array if kind == "array" else array[()]
    if kind == "unrecorded":
        raise Unrecorded(content)
    return {"dict": dict, "tuple": tuple}[kind](_value(content))
