"""A batch of Gymnasium environments, in which a failure shows as a truncated episode."""

from __future__ import annotations

import pickle
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simherd.adapters.batch import StepResult
from simherd.adapters.supervision import CAUSE_KEY, Supervisor
from simherd.cause import Cause, Phase
from simherd.errors import EnvExitedError, UsageError
from simherd.herd.events import Event
from simherd.herd.source import SEED_RANGE
from simherd.python_envs import requests
from simherd.python_envs.observation_packer import SharedFrames, SharedFramesAddress, packer_for
from simherd.python_envs.pickling import Unpicklable
from simherd.python_envs.requests import EnvDescription
from simherd.specs import WRAPPERS_NOTE


class GymBatch:
    """An `EnvBatch` over Gymnasium environments, which it drives by requests to their workers."""

    resets_singly = True

    def __init__(self, supervisor: Supervisor, first_events: Sequence[Event]) -> None:
        self.descriptions: list[EnvDescription] = []
        self._ranges: list[range] = []
        for event in first_events:
            assert event.reply is not None
            start = len(self.descriptions)
            self.descriptions += pickle.loads(event.reply)
            self._ranges.append(range(start, len(self.descriptions)))
        if wrappers := self.descriptions[0].changing_wrappers:
            setattr(self.descriptions[0].action_space, WRAPPERS_NOTE, wrappers)
        self._supervisor = supervisor
        self._worker_of = [worker for worker, envs in enumerate(self._ranges) for _ in envs]
        self._packer = packer_for(self.descriptions[0].observation_space)
        self._frames = SharedFrames.create(len(self.descriptions), self._packer.size)
        self._exchange = RequestExchange(supervisor, first_events, self._on_loss)
        self._latest: list[Any] = [None] * len(self.descriptions)
        """Packed observations. None until the first reset."""
        self._unreported: dict[int, Cause] = {}
        """The causes of lost episodes that the caller has not been told about."""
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
        for index in self._unreported.keys() & infos.keys() - self._replaced:
            infos[index][CAUSE_KEY] = self._unreported.pop(index)
        return self._packer.batch(self._latest), infos

    def start_step(self, actions: Any, resetting: Collection[int], same_step: bool) -> None:
        if self._latest[0] is None:
            raise UsageError("Call reset() before step().")
        self._step = (resetting, same_step)
        overrides: dict[int, dict[int, bool]] = {}
        unfit = self._replaced | self._unreported.keys()
        for index in (*resetting, *unfit):
            worker_id = self._worker_of[index]
            local = index - self._ranges[worker_id].start
            overrides.setdefault(worker_id, {})[local] = index not in unfit
        is_plain = type(actions) is np.ndarray and not actions.dtype.hasobject
        dumps: Callable[[Any], bytes] = pickle.dumps if is_plain else _pickled
        each = {
            worker_id: dumps((requests.STEP, own, overrides.get(worker_id, ()), same_step))
            for worker_id, own in enumerate(requests.split_actions(actions, self._ranges))
            if not (unfit and unfit.issuperset(self._ranges[worker_id]))
        }
        self._exchange.send(each, "step")

    def finish_step(self) -> StepResult:
        if self._step is None:
            raise UsageError(
                "No step is under way. Call nothing else between step_async() and step_wait()."
            )
        (resetting, same_step), self._step = self._step, None
        results = self._results(has_observations=True)
        if None in results:
            self._fill_in_lost_results(results, resetting, same_step)
        packed, rewards, terminated, truncated, infos, finals = zip(*results, strict=True)
        self._latest = list(packed)
        return StepResult(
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
        # Twice at most: a first death may predate the call, but a second is caused by it.
        for _ in range(2):
            waiting = {index: call for index, call in calls.items() if index not in results}
            self._prepare_replacements(waiting)
            results |= self._ask(requests.APPLY, waiting, "step", doing)
        if lost := calls.keys() - results.keys():
            raise EnvExitedError(self._unreported[min(lost)])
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
            is_repeatable = cause.code == "env-raises" or index in self._unreported
            if self._latest[index] is None and is_repeatable:
                self._supervisor.close()  # It has never worked, so a new one would not either.
                raise EnvExitedError(cause)
            self._replaced.add(index)
            self._unreported.setdefault(index, cause)

    def _fill_in_lost_results(
        self, results: list[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        lost = [index for index, result in enumerate(results) if result is None]
        last = self._last_observations(lost)
        causes = {index: self._unreported.pop(index, None) for index in lost}
        to_reset = [index for index in lost if same_step or index in resetting]
        infos = self._reset({index: self._seed_for_replacement(index) for index in to_reset})
        for index in lost:
            # A loss after that reset has cost the new episode too, which the next step tells.
            meanwhile = None if index in self._replaced else self._unreported.pop(index, None)
            cause_info = {CAUSE_KEY: cause} if (cause := causes[index] or meanwhile) else {}
            if index in resetting:  # Its episode had ended anyway.
                results[index] = (
                    self._latest[index],
                    0.0,
                    False,
                    False,
                    infos[index] | cause_info,
                    None,
                )
            elif same_step:
                final = requests.dumps(
                    [(self._packer.unpack(last[index]), cause_info)], "observation"
                )
                results[index] = (
                    self._latest[index],
                    0.0,
                    False,
                    True,
                    infos[index] | cause_info,
                    final,
                )
            else:
                results[index] = (last[index], 0.0, False, True, cause_info, None)

    def _last_observations(self, indices: Iterable[int]) -> dict[int, Any]:
        """Copies the latest observations out of shared memory, where replacements will write."""
        return {
            index: bytes(packed) if isinstance(packed, memoryview) else packed
            for index in indices
            if (packed := self._latest[index]) is not None
        }

    def _seed_for_replacement(self, index: int) -> dict[str, Any]:
        seeds = self._later_seeds.get(index)
        return {"seed": seeds.randrange(SEED_RANGE)} if seeds else {}

    def _reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        """Resets until each has succeeded. A used-up restart quota ends this by raising."""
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
        """Resets new environments, so that a call such as render() finds an episode.

        The lost episode is still reported by the next step.
        """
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
                request += (self._frames and SharedFramesAddress(self._frames.path, first),)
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


class RequestExchange:
    """Sends requests to many workers at once, and waits for their replies."""

    def __init__(
        self,
        supervisor: Supervisor,
        first_events: Sequence[Event],
        on_loss: Callable[[int, int | None, Cause], None],
    ) -> None:
        """`on_loss` gets the worker's id, the environment's index or None, and the cause."""
        self._supervisor = supervisor
        self._herd = supervisor.herd
        # Weak, so that the workers of a dropped adapter end without waiting for the gc.
        self._on_loss = weakref.WeakMethod(on_loss)
        self._open_steps: list[Event | None] = list(first_events)
        self._sent: dict[int, Event] = {}
        self._unsent: dict[int, bytes] = {}
        self._phase: Phase = "step"
        self._doing = ""

    def send(self, requests: Mapping[int, bytes], phase: Phase, doing: str = "") -> None:
        """A worker that is still starting, or busy, gets its request when it is ready.

        Earlier requests whose wait was interrupted, as by Ctrl-C in a notebook, are forgotten.
        """
        self._sent, self._unsent = {}, {}
        self._phase, self._doing = phase, doing
        ready = []
        for worker_id, request in requests.items():
            # An interrupted wait may have taken a reply without noting its event.
            open_step = self._open_steps[worker_id] or self._herd.unanswered_event(worker_id)
            self._open_steps[worker_id] = None
            if open_step is None:
                self._unsent[worker_id] = request
            else:
                self._sent[worker_id] = open_step
                ready.append((open_step, request))
        self._herd.request(ready, phase, doing)

    def replies(self) -> dict[int, list[Any]]:
        """Waits for the replies, and returns them by worker id. A failed worker has none."""
        replies: dict[int, Any] = self._herd.early_replies(self._sent.values())
        for worker_id in replies:
            self._open_steps[worker_id] = self._sent.pop(worker_id)
        while self._sent or self._unsent or self._herd.has_events:
            for event in self._herd.poll():
                worker_id = event.worker_id
                if event.reply is None:
                    self._note_exit(event)
                elif worker_id in self._unsent:
                    self._sent[worker_id] = event
                    request = self._unsent.pop(worker_id)
                    self._herd.request([(event, request)], self._phase, self._doing)
                else:
                    self._open_steps[worker_id] = event
                    if self._sent.pop(worker_id, None):
                        replies[worker_id] = event.reply
        return {worker_id: pickle.loads(reply) for worker_id, reply in replies.items()}

    def _note_exit(self, event: Event) -> None:
        cause = self._supervisor.handle_exit(event)
        if event.env_index is None:
            self._open_steps[event.worker_id] = None
            self._sent.pop(event.worker_id, None)
            self._unsent.pop(event.worker_id, None)
        if on_loss := self._on_loss():
            on_loss(event.worker_id, event.env_index, cause)
