"""Turns the vector adapters' pickled requests and replies into plain data, and requests back.

A recording must hold no pickle, since reading one could run any code.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.python_envs import requests
from simherd.python_envs.observation_packer import open_frames, packer_for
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
_MOST_KNOWN_STEPS, _LARGEST_KNOWN_STEP = 256, 256
_LARGEST_INT = (1 << 63) - 1


class _Unrecorded(Exception):
    """A request held an object that is no plain data. The text is the name of its class."""


class GymTranslator:
    """A `RequestTranslator` for one worker. It learns the spaces from the first reply."""

    def __init__(self) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.needs_replies_at_once = True
        self._space: Any = None
        self._parts: list[tuple[str, tuple[int, ...]]] = []
        """The dtype of each array in an observation, and the indices that lead to it."""
        self._dtype = ""
        self._frames: Array | None = None
        self._kind: int | None = None
        self._known_steps: dict[bytes, Any] = {}

    def plain_request(self, request: bytes) -> Any:
        if known := self._known_steps.get(request):
            self._kind = requests.STEP
            return known
        self._kind, *arguments = pickle.loads(request)
        if self._kind == requests.STEP:
            packed, overrides, same_step = arguments
            if type(packed) is tuple:  # A dtype's letter may mean another size on another system.
                actions: Any = (_dtype_name(packed[0]), *packed[1:])
            else:
                actions = {"each": _plain(packed)}
            plain = (self._kind, actions, overrides and (*overrides.items(),), bool(same_step))
            # With discrete actions the same few requests recur.
            if len(self._known_steps) < _MOST_KNOWN_STEPS and len(request) < _LARGEST_KNOWN_STEP:
                self._known_steps[request] = plain
            return plain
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
        if self._space is None:
            self._describe(results[0].observation_space)
            return [], 0
        plain: list[Any] = []
        size, dtype, is_step = 0, self._dtype, self._kind == requests.STEP
        for result in results:
            if result is None:
                plain.append(None)
                continue
            if type(packed := result[0]) is int and self._frames is not None:
                packed = self._frames[len(plain), packed].tobytes()
            if type(packed) is bytes and dtype:
                arrays: Any = ((dtype, packed),)
                size += len(packed)
            else:
                arrays = self._arrays(packed)
                size += sum(len(data) for _, data in arrays)
            if is_step:
                plain.append((arrays, float(result[1]), bool(result[2] or result[3])))
            else:
                plain.append((arrays, 0.0, False))
        return plain, size

    def _describe(self, space: Any) -> None:
        self._space, parts = space, list(_array_parts(space))
        self._dtype = space.dtype.str if packer_for(space).size else ""
        self._parts = [(part.dtype.str, places) for _, part, places in parts]
        sensors = [sensor_spec(name, part.shape) for name, part, _ in parts]
        self.specs = {BEHAVIOR: BehaviorSpec(sensors, ActionSpec(0, ()))}

    def _arrays(self, packed: Any) -> list[tuple[str, bytes]]:
        """Reads what an `ObservationPacker` has made."""
        arrays = []
        for dtype, places in self._parts:
            part = packed
            for place in places:
                part = part[place]
            is_bytes = type(part) is bytes
            arrays.append((dtype, part) if is_bytes else (part[0].dtype.str, part[0].tobytes()))
        return arrays


@functools.cache
def _dtype_name(letter: str) -> str:
    return np.dtype(letter).str


def _array_parts(
    space: Any, name: str = "", places: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
    """Yields the name, space and indices of each part that is an array of a fixed size."""
    if keys := packer_for(space).keys:
        for place, key in enumerate(keys):
            yield from _array_parts(space[key], f"{name}.{key}".lstrip("."), (*places, place))
    elif packer_for(space).size:
        yield name, space, places


def request_from(plain: Any) -> tuple[bytes | None, str | None]:
    """The reverse of `GymTranslator.plain_request`, and the class of an object that is missing.

    A reset then goes without its options, and any other request cannot be made.
    """
    try:
        return pickle.dumps(_request(plain)), None
    except _Unrecorded as unrecorded:
        if plain[0] != requests.RESET:
            return None, str(unrecorded)
        seeds = {
            index: {key: _value(each) for key, each in given["dict"] if key == "seed"}
            for index, given in plain[1]["dict"]
        }
        return pickle.dumps((requests.RESET, seeds, None)), str(unrecorded)


def _request(plain: Any) -> tuple[Any, ...]:
    kind, first, *rest = plain
    if kind == requests.STEP:
        if isinstance(first, dict):
            return kind, _value(first["each"]), dict(rest[0]), bool(rest[1])
        letter = array_from(first[0], (0,), b"").dtype.char
        return kind, (letter, *first[1:]), dict(rest[0]), bool(rest[1])
    if kind == requests.RESET:
        return kind, _value(first), None
    calls = {
        int(index): pickle.dumps((_CALLS[name], _value(given))) for index, name, given in first
    }
    return requests.APPLY, calls


def describe_request(plain: Any) -> dict[int, str]:
    """Says what each environment was asked to do."""
    kind, first, *rest = plain
    try:
        if kind == requests.RESET:
            return {index: f"reset({given or ''})" for index, given in _value(first).items()}
        if kind == requests.APPLY:
            return {int(index): f"{name}{tuple(_value(given))}" for index, name, given in first}
        actions = requests.unpack_actions(_request(plain)[1])
    except _Unrecorded as unrecorded:
        return {0: f"a request with an object of class {unrecorded}"}
    instead = {index: "reset()" if resets else "nothing" for index, resets in rest[0]}
    return {index: instead.get(index, f"action {each}") for index, each in enumerate(actions)}


def _plain(value: Any, depth: int = 0) -> Any:
    """Whatever MessagePack would not give back with its type becomes a map with one key."""
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes):
        return value
    if isinstance(value, int) and abs(value) <= _LARGEST_INT:
        return int(value)  # An IntEnum compares equal to that.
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
        raise _Unrecorded(content)
    return {"dict": dict, "tuple": tuple}[kind](_value(content))
