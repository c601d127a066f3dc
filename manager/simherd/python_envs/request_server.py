"""Serves the vector adapters' requests in a worker."""

from __future__ import annotations

import builtins
import contextlib
import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from simherd.diagnosis.evidence import KnownFailure
from simherd.python_envs import gym_api, requests
from simherd.python_envs.global_rngs import WorkerRngs
from simherd.python_envs.group import ENV_ERRORS, EnvGroup, users_traceback
from simherd.python_envs.observation_packer import (
    ObservationPacker,
    SharedFramesAddress,
    packer_for,
)
from simherd.python_envs.pickling import Unpicklable, pickle_anything
from simherd.python_envs.requests import EnvDescription

_ACT, _RESET, _SKIP = range(3)
_MOST_KNOWN_STEPS = 256
_Step: TypeAlias = tuple[list[tuple[int, int, Any, ObservationPacker]], bool]


class RequestServer:
    """Steps, resets and calls a worker's Gymnasium environments for a vector adapter.

    A reply has one result for each environment, which is None if it was skipped or has failed.
    """

    def __init__(self, group: EnvGroup, rngs: WorkerRngs | None, seed: int) -> None:
        """`rngs` is None in the caller's process, whose generators are not ours to seed."""
        self._group = group
        self._rngs = rngs
        self._spare_seeds = random.Random(seed)
        self._packers = [packer_for(env.observation_space) for env in group.envs]
        self._known_steps: dict[bytes, _Step] = {}

    def describe(self) -> bytes:
        return self._encode([*map(_description, self._group.envs)], "the environment's spaces")

    def serve(self, request: bytes) -> bytes:
        """Returns the reply to one request.

        Stepping is written out here, because with many workers each Python call costs about as much
        as a cheap environment's step.
        """
        step = self._known_steps.get(request)
        if step is None:
            kind, *arguments = pickle.loads(request)
            if kind != requests.STEP:
                if kind == requests.RESET:
                    return self._encode_with_infos(self._reset(*arguments), 1)
                return self._encode(self._apply(*arguments))
            step = self._read_step(request, *arguments)

        commands, same_step = step
        envs, warn, results = self._group.envs, self._group.warn, []
        for index, command, action, packer in commands:
            env, final, done = envs[index], None, None
            try:
                if command == _ACT:
                    observation, reward, terminated, truncated, info = gym_api.step(env, action)
                    if same_step and (terminated or truncated):
                        # Now, since the reset may reuse their arrays.
                        final = self._encode_with_infos([(observation, info)], 1)
                        command = _RESET
                else:
                    reward, terminated, truncated = 0.0, False, False
                if command == _RESET:
                    observation, info = gym_api.reset(env, {})
                if command != _SKIP:
                    packed = packer.pack(observation, warn)
                    done = (packed, reward, terminated, truncated, info, final)
            except ENV_ERRORS as error:
                self._group.replace(index, error, "step" if command == _ACT else "reset")
            results.append(done)
        try:
            return pickle.dumps(results)
        except Exception:  # Such as a class from within a function, which has no name here.
            return self._encode_with_infos(results, 4)

    def _read_step(
        self, request: bytes, packed: Any, overrides: Mapping[int, bool], same_step: bool
    ) -> _Step:
        """`overrides` has those that take no action: True to reset them, False to skip them."""
        actions = requests.unpack_actions(packed)
        commands = [
            (index, (_RESET if overrides[index] else _SKIP) if index in overrides else _ACT, *rest)
            for index, rest in enumerate(zip(actions, self._packers, strict=True))
        ]
        # With discrete actions the same few requests recur, and nothing can change a scalar.
        is_discrete = all(isinstance(action, np.integer) for _, _, action, _ in commands)
        if is_discrete and len(self._known_steps) < _MOST_KNOWN_STEPS:
            self._known_steps[request] = (commands, same_step)
        return commands, same_step

    def _reset(
        self, arguments: Mapping[int, Mapping[str, Any]], shared: SharedFramesAddress | None
    ) -> list[Any]:
        for index, packer in enumerate(self._packers):
            if shared:
                packer.share(shared, index)
        seeds = [given["seed"] for given in arguments.values() if given.get("seed") is not None]
        if self._rngs and seeds:
            self._rngs.reseed(int(seeds[0]))
        results: list[Any] = [None] * len(self._packers)
        for index, given in arguments.items():
            try:
                env = self._group.envs[index]
                if given.get("seed") is None:
                    gym_api.seed_unless_seeded(env, self._spare_seeds.getrandbits(63))
                observation, info = gym_api.reset(env, given)
                results[index] = (self._packers[index].pack(observation, self._group.warn), info)
            except ENV_ERRORS as error:
                self._group.replace(index, error, "reset")
        return results

    def _apply(self, calls: Mapping[int, bytes]) -> list[Any]:
        """Runs a function on each environment. An exception is sent back to the caller."""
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

    def _encode_with_infos(self, results: list[Any], place: int) -> bytes:
        """Each result has an info at `place`, whose entries are left out if they cannot travel."""
        with contextlib.suppress(Unpicklable):
            return requests.dumps(results, "its result")
        return self._encode(
            [
                result and (*result[:place], self._sendable(result[place]), *result[place + 1 :])
                for result in results
            ]
        )

    def _sendable(self, info: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in info.items():
            try:
                requests.dumps(value, "it")
            except Unpicklable:
                self._group.warn(
                    f"The environment's info[{key!r}], a {type(value).__name__}, is left out, "
                    "since it cannot be pickled. Return only data in infos."
                )
            else:
                kept[key] = value
        return kept

    @staticmethod
    def _encode(value: object, name: str = "its result") -> bytes:
        try:
            return requests.dumps(value, name)
        except Unpicklable as error:
            raise KnownFailure(
                "factory-unpicklable",
                f"The environment returned what cannot be sent from its worker: {error}.",
                "Return only data in observations, spaces and metadata.",
            ) from None


def _description(env: Any) -> EnvDescription:
    metadata = dict(getattr(env, "metadata", None) or {})
    mode = getattr(env, "render_mode", None)
    return EnvDescription(
        env.observation_space, env.action_space, metadata, mode, gym_api.changing_wrappers(env)
    )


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
