"""The worker's side of `requests`."""

from __future__ import annotations

import builtins
import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from simherd.diagnosis.evidence import Finding
from simherd.hosts.python import gym_api, requests
from simherd.hosts.python.group import ENV_ERRORS, EnvGroup, users_traceback
from simherd.hosts.python.pickling import Unpicklable, pickle_anything
from simherd.hosts.python.requests import Description, ObservationPacker


class RequestServer:
    """A reply has one result for each environment: None if it was skipped, or has failed."""

    def __init__(self, group: EnvGroup) -> None:
        self._group = group
        self._packers = [ObservationPacker(env.observation_space) for env in group.envs]

    def describe(self) -> bytes:
        return self._encode([*map(_description, self._group.envs)], "the environment's spaces")

    def serve(self, request: memoryview) -> bytes:
        kind, *arguments = pickle.loads(request)
        if kind == requests.STEP:
            return self._encode(self._step(*arguments), "the result of step()")
        if kind == requests.RESET:
            return self._encode(self._reset(*arguments), "the result of reset()")
        return self._encode(self._apply(*arguments), "the result")

    def _step(self, actions: Any, instead: Mapping[int, bool], same_step: bool) -> list[Any]:
        """`instead` has those that take no action: True to reset them, False to skip them."""
        results: list[Any] = []
        for index, action in enumerate(requests.unpack_actions(actions)):
            env, pack, final = self._group.envs[index], self._packers[index].pack, None
            is_resetting = index in instead
            try:
                if not is_resetting:
                    observation, reward, terminated, truncated, info = gym_api.step(env, action)
                    if same_step and (terminated or truncated):
                        # Pickled now: the reset may reuse the same array.
                        final = self._encode((observation, info), "the result of step()")
                        is_resetting = True
                elif instead[index]:
                    reward, terminated, truncated = 0.0, False, False
                else:
                    results.append(None)
                    continue
                if is_resetting:
                    observation, info = gym_api.reset(env, {})
                results.append((pack(observation), reward, terminated, truncated, info, final))
            except ENV_ERRORS as error:
                self._group.replace(index, error, "reset" if is_resetting else "step")
                results.append(None)
        return results

    def _reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> list[Any]:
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
    def _encode(value: object, name: str) -> bytes:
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
