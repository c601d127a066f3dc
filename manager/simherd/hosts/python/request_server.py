"""The worker's side of `requests`."""

from __future__ import annotations

import builtins
import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from simherd.diagnosis.evidence import Finding
from simherd.hosts.python import gym_api, requests
from simherd.hosts.python.group import ENV_ERRORS, EnvGroup, users_traceback
from simherd.hosts.python.pickling import Unpicklable, pickle_anything
from simherd.hosts.python.requests import Description, ObservationPacker
from simherd.hosts.python.shared_frames import Invitation

_ACT, _RESET, _SKIP = range(3)
_MOST_KNOWN_STEPS = 256
_Step: TypeAlias = tuple[list[tuple[int, int, Any, ObservationPacker]], bool]


class RequestServer:
    """A reply has one result for each environment: None if it was skipped, or has failed."""

    def __init__(self, group: EnvGroup) -> None:
        self._group = group
        self._packers = [ObservationPacker(env.observation_space) for env in group.envs]
        self._known_steps: dict[bytes, _Step] = {}

    def describe(self) -> bytes:
        return self._encode([*map(_description, self._group.envs)], "the environment's spaces")

    def serve(self, request: bytes) -> bytes:
        """A step is written out here, with as few calls as can be; `Channel` says why."""
        step = self._known_steps.get(request)
        if step is None:
            kind, *arguments = pickle.loads(request)
            if kind != requests.STEP:
                serve = self._reset if kind == requests.RESET else self._apply
                return self._encode(serve(*arguments))
            step = self._read_step(request, *arguments)

        orders, same_step = step
        envs, results = self._group.envs, []
        for index, order, action, packer in orders:
            env, final, result, done = envs[index], None, None, None
            try:
                if order == _ACT:
                    result = env.step(action)
                    observation, reward, terminated, truncated, info = result
                    reward, terminated, truncated = float(reward), bool(terminated), bool(truncated)
                    if same_step and (terminated or truncated):
                        final = self._encode((observation, info))  # The reset may reuse them.
                        order = _RESET
                else:
                    reward, terminated, truncated = 0.0, False, False
                if order == _RESET:
                    observation, info = gym_api.reset(env, {})
                if order != _SKIP:
                    done = (packer.pack(observation), reward, terminated, truncated, info, final)
            except ENV_ERRORS as error:
                if order == _ACT:
                    self._group.replace(index, gym_api.blame_for_step(env, result, error), "step")
                else:
                    self._group.replace(index, error, "reset")
            results.append(done)
        try:
            return pickle.dumps(results)
        except Exception:  # Such as a class from the user's script, which has no name here.
            return self._encode(results)

    def _read_step(
        self, request: bytes, packed: Any, instead: Mapping[int, bool], same_step: bool
    ) -> _Step:
        """`instead` has those that take no action: True to reset them, False to skip them."""
        actions = requests.unpack_actions(packed)
        orders = [
            (index, (_RESET if instead[index] else _SKIP) if index in instead else _ACT, *rest)
            for index, rest in enumerate(zip(actions, self._packers, strict=True))
        ]
        # With discrete actions the same few requests recur, and nothing can change a scalar.
        is_discrete = all(isinstance(action, np.integer) for _, _, action, _ in orders)
        if is_discrete and len(self._known_steps) < _MOST_KNOWN_STEPS:
            self._known_steps[request] = (orders, same_step)
        return orders, same_step

    def _reset(
        self, arguments: Mapping[int, Mapping[str, Any]], shared: Invitation | None
    ) -> list[Any]:
        for index, packer in enumerate(self._packers):
            if shared:
                packer.share(shared, index)
        results: list[Any] = [None] * len(self._packers)
        for index, given in arguments.items():
            try:
                observation, info = gym_api.reset(self._group.envs[index], given)
                results[index] = (self._packers[index].pack(observation), info)
            except ENV_ERRORS as error:
                self._group.replace(index, error, "reset")
        return results

    def _apply(self, calls: Mapping[int, bytes]) -> list[Any]:
        """An exception here is the caller's to handle, as with an attribute that is missing."""
        results: list[Any] = [None] * len(self._packers)
        for index, call in calls.items():
            try:
                function: Callable[..., Any]
                function, arguments = pickle.loads(call)
                value = function(self._group.envs[index], *arguments)
                results[index] = (True, pickle_anything(value, "the result"))
            except Exception as error:
                results[index] = (False, _portable(error))
        return results

    @staticmethod
    def _encode(value: object, name: str = "its result") -> bytes:
        try:
            return requests.dumps(value, name)
        except Unpicklable as error:
            raise Finding(
                "factory-unpicklable",
                f"The environment returned what cannot be sent from its worker: {error}.",
                "Return only data in observations and infos.",
            ) from None


def _description(env: Any) -> Description:
    metadata = dict(getattr(env, "metadata", None) or {})
    mode = getattr(env, "render_mode", None)
    return Description(env.observation_space, env.action_space, metadata, mode)


def _portable(error: Exception) -> bytes:
    """The exception if it survives pickling unchanged, else its nearest built-in relative."""
    note = f"In the worker:\n{users_traceback(error)}"
    candidates = [error]
    for kind in type(error).__mro__:
        if getattr(builtins, kind.__name__, None) is kind and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # UnicodeError and its like want more.
                candidates.append(kind(f"{type(error).__name__}: {error}"))
    for candidate in candidates:
        with contextlib.suppress(Exception):
            candidate.add_note(note)
            pickled = pickle_anything(candidate, "the exception")
            if str(pickle.loads(pickled)) == str(candidate):
                return pickled
    return pickle.dumps(RuntimeError(note))
