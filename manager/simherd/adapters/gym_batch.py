"""A batch of Gymnasium environments, in which a failure shows as a truncated episode."""

from __future__ import annotations

import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simherd.adapters.batch import Stepped
from simherd.adapters.exchange import Exchange
from simherd.adapters.supervision import CAUSE_KEY, Supervision
from simherd.cause import Cause, Phase
from simherd.errors import EnvExitedError, UsageError
from simherd.herd.events import Event
from simherd.herd.source import SEED_RANGE
from simherd.hosts.python import requests
from simherd.hosts.python.observation_packer import packer_for
from simherd.hosts.python.pickling import Unpicklable
from simherd.hosts.python.requests import Description
from simherd.hosts.python.shared_frames import FrameStore, Invitation


class GymBatch:
    resets_singly = True

    def __init__(self, supervision: Supervision, firsts: Sequence[Event]) -> None:
        self.descriptions: list[Description] = []
        self._ranges: list[range] = []
        for event in firsts:
            assert event.reply is not None
            start = len(self.descriptions)
            self.descriptions += pickle.loads(event.reply)
            self._ranges.append(range(start, len(self.descriptions)))
        self._supervision = supervision
        self._worker_of = [worker for worker, envs in enumerate(self._ranges) for _ in envs]
        self._packer = packer_for(self.descriptions[0].observation_space)
        self._frames = FrameStore.create(len(self.descriptions), self._packer.size)
        self._exchange = Exchange(supervision, firsts, self._on_loss)
        self._latest: list[Any] = [None] * len(self.descriptions)
        """Packed observations. None until the first reset."""
        self._untold: dict[int, Cause] = {}
        """Lost episodes that the caller has not heard of."""
        self._replaced: set[int] = set()
        """New environments, which lack the setters and a reset."""
        self._setters: defaultdict[int, dict[Any, bytes]] = defaultdict(dict)
        self._later_seeds: dict[int, random.Random] = {}
        self._step: tuple[Collection[int], bool] | None = None

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        if any(packed is None and i not in arguments for i, packed in enumerate(self._latest)):
            raise UsageError("The first reset() must include every environment.")
        for index, given in arguments.items():
            if given.get("seed") is not None:
                self._later_seeds[index] = random.Random(int(given["seed"]))
        infos = self._reset(arguments)
        for index in self._untold.keys() & infos.keys() - self._replaced:
            infos[index][CAUSE_KEY] = self._untold.pop(index)
        return self._packer.batch(self._latest), infos

    def start_step(self, actions: Any, resetting: Collection[int], same_step: bool) -> None:
        if self._latest[0] is None:
            raise UsageError("Call reset() before step().")
        self._step = (resetting, same_step)
        instead: dict[int, dict[int, bool]] = {}
        unfit = self._replaced | self._untold.keys()
        for index in (*resetting, *unfit):
            worker_id = self._worker_of[index]
            local = index - self._ranges[worker_id].start
            instead.setdefault(worker_id, {})[local] = index not in unfit
        is_plain = type(actions) is np.ndarray and not actions.dtype.hasobject
        dumps: Callable[[Any], bytes] = pickle.dumps if is_plain else _pickled
        each = {
            worker_id: dumps((requests.STEP, own, instead.get(worker_id, ()), same_step))
            for worker_id, own in enumerate(requests.split_actions(actions, self._ranges))
            if not (unfit and unfit.issuperset(self._ranges[worker_id]))
        }
        self._exchange.send(each, "step")

    def finish_step(self) -> Stepped:
        if self._step is None:
            raise UsageError(
                "No step is under way. Call nothing else between step_async() and step_wait()."
            )
        (resetting, same_step), self._step = self._step, None
        results = self._results(has_observations=True)
        if None in results:
            self._make_up_for_losses(results, resetting, same_step)
        packed, rewards, terminated, truncated, infos, finals = zip(*results, strict=True)
        self._latest = list(packed)
        return Stepped(
            self._packer.batch(packed),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            list(infos),
            {index: pickle.loads(final)[0] for index, final in enumerate(finals) if final},
        )

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        calls = {index: _pickled((function, given)) for index, given in arguments.items()}
        doing = f" in a call of {next(iter(arguments.values()), [''])[0]}"
        results: dict[int, Any] = {}
        # Twice at most: the first death may have come before the call, the second is its doing.
        for _ in range(2):
            waiting = {index: call for index, call in calls.items() if index not in results}
            self._prepare_replacements(waiting)
            results |= self._ask(requests.APPLY, waiting, "step", doing)
        if lost := calls.keys() - results.keys():
            raise EnvExitedError(self._untold[min(lost)])
        values = []
        for index, call in calls.items():
            succeeded, pickled = results[index]
            if not succeeded:
                raise pickle.loads(pickled)
            if is_setter:
                self._setters[index][arguments[index][0]] = call
            values.append(pickle.loads(pickled))
        return values

    def _on_loss(self, worker_id: int, env_index: int | None, cause: Cause) -> None:
        envs = self._ranges[worker_id]
        for index in envs if env_index is None else [envs[env_index]]:
            is_repeatable = cause.code == "env-raises" or index in self._untold
            if self._latest[index] is None and is_repeatable:
                self._supervision.close()  # It has never worked, so a new one would not either.
                raise EnvExitedError(cause)
            self._replaced.add(index)
            self._untold.setdefault(index, cause)

    def _make_up_for_losses(
        self, results: list[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        lost = [index for index, result in enumerate(results) if result is None]
        last = self._last_observations(lost)
        causes = {index: self._untold.pop(index, None) for index in lost}
        to_reset = [index for index in lost if same_step or index in resetting]
        infos = self._reset({index: self._seed_for_replacement(index) for index in to_reset})
        for index in lost:
            # A loss after that reset has cost the new episode too, which the next step tells.
            meanwhile = None if index in self._replaced else self._untold.pop(index, None)
            told = {CAUSE_KEY: cause} if (cause := causes[index] or meanwhile) else {}
            if index in resetting:  # Its episode had ended anyway.
                results[index] = (self._latest[index], 0.0, False, False, infos[index] | told, None)
            elif same_step:
                final = requests.dumps([(self._packer.unpack(last[index]), told)], "observation")
                results[index] = (self._latest[index], 0.0, False, True, infos[index] | told, final)
            else:
                results[index] = (last[index], 0.0, False, True, told, None)

    def _last_observations(self, indices: Iterable[int]) -> dict[int, Any]:
        """Copied out of shared memory, where the replacements will write."""
        return {
            index: bytes(packed) if isinstance(packed, memoryview) else packed
            for index in indices
            if (packed := self._latest[index]) is not None
        }

    def _seed_for_replacement(self, index: int) -> dict[str, Any]:
        seeds = self._later_seeds.get(index)
        return {"seed": seeds.randrange(SEED_RANGE)} if seeds else {}

    def _reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        """Until each has succeeded. The restart quota ends this, by raising."""
        infos: dict[int, Any] = {}
        while waiting := {index: given for index, given in arguments.items() if index not in infos}:
            replaced = self._replaced & waiting.keys()
            self._replaced -= replaced
            self._repeat_setters(replaced)
            ready = {
                index: given for index, given in waiting.items() if index not in self._replaced
            }
            for index, (packed, info) in self._ask(requests.RESET, ready, "reset").items():
                self._latest[index], infos[index] = packed, info
        return infos

    def _prepare_replacements(self, indices: Iterable[int]) -> None:
        """So that a call such as render() finds an episode. The lost one is still to be told."""
        last = self._last_observations(self._replaced.intersection(indices))
        self._reset({index: self._seed_for_replacement(index) for index in last})
        for index, packed in last.items():
            self._latest[index] = packed

    def _repeat_setters(self, indices: Iterable[int]) -> None:
        for index in indices:
            for call in self._setters[index].values():
                self._ask(requests.APPLY, {index: call}, "reset")

    def _ask(
        self, kind: int, arguments: Mapping[int, Any], phase: Phase, doing: str = ""
    ) -> dict[int, Any]:
        by_worker: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        for index, given in arguments.items():
            worker_id = self._worker_of[index]
            by_worker[worker_id][index - self._ranges[worker_id].start] = given
        each = {}
        for worker_id, own in by_worker.items():
            request: tuple[Any, ...] = (kind, own)
            if kind == requests.RESET:
                first = self._ranges[worker_id].start
                request += (self._frames and Invitation(self._frames.path, first),)
            each[worker_id] = _pickled(request)
        self._step = None  # Its replies would be forgotten.
        self._exchange.send(each, phase, doing)
        results = self._results(has_observations=kind == requests.RESET)
        return {index: results[index] for index in arguments if results[index] is not None}

    def _results(self, has_observations: bool) -> list[Any]:
        replies = self._exchange.replies()
        results: list[Any] = []
        for worker_id, envs in enumerate(self._ranges):
            results += replies.get(worker_id) or [None] * len(envs)
        if self._frames and has_observations:
            for index, result in enumerate(results):
                if result and type(result[0]) is int:
                    results[index] = (self._frames.places[index][result[0]], *result[1:])
        return results


def _pickled(value: object) -> bytes:
    try:
        return requests.dumps(value, "the argument")
    except Unpicklable as error:
        text = f"That cannot be sent to a worker: {error}. {error.fix or ''}"
        raise UsageError(text.rstrip()) from None
