"""The trainer's end of one collector: its calls, and the ways in which it can end.

Ray restarts the actor. This only finds out what happened, and gives the new process its work.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from simherd.cause import Cause
from simherd.cluster.actor import Collector
from simherd.cluster.broadcast import WeightBroadcast
from simherd.cluster.messages import Assignment, CollectReply, CollectRequest, Greeting
from simherd.cluster.nodes import NodeWatch
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.training.collector import PolicyId
from simherd.version import __version__

_SEED_STRIDE = 1_000_003
_FETCH_TRIES = 5
"""Each try lasts a second. One long wait would run out while the trainer is suspended."""
_SUCCESSOR_S = 3.0
"""The wait after a failed call. A process that has only lost its connection answers by then."""
_SHORTEST_SILENCE_S = 10.0
_ADDRESS_IN_ERROR = re.compile(r"\bip[=:] ?([\w.:]+)")


@dataclass
class PendingCall:
    """A request that a collector has not yet answered."""

    answer: ray.ObjectRef[CollectReply | None]
    wanted: Mapping[PolicyId, int] | None
    versions: Mapping[PolicyId, int]
    is_late: bool = False
    """Whether it has taken so long that nobody waits for it any more."""
    is_void: bool = False
    """Whether it was made before the episodes restarted, and is too late to be used."""


class CollectorHandle:
    """Sends requests to one collector, and notices when its process is lost or replaced."""

    def __init__(self, assignment: Assignment, collectors: int) -> None:
        self.assignment = assignment
        self.share = assignment.share
        self.calls: deque[PendingCall] = deque()
        self.process: Greeting | None = None
        """The process that takes requests, or that has failed in a way which is not yet known."""
        self.restarts = 0
        self.has_stepped = False
        """Whether the present process has delivered a step."""
        self.is_retired = False
        self.idle_s = 0.0
        """The seconds since it was last heard from."""
        env = assignment.settings.env_settings
        self._collectors = collectors
        self._most_restarts = env.max_lifetime_restarts
        self._longest_silence = max(_SHORTEST_SILENCE_S, env.timeout_wait)
        node_id = self.share.node_id
        strategy: Any = NodeAffinitySchedulingStrategy(node_id, soft=True) if node_id else "SPREAD"
        self._actor: Any = (
            ray.remote(Collector)
            .options(
                num_cpus=self.share.cpus,
                scheduling_strategy=strategy,
                max_restarts=self._most_restarts,
            )
            .remote()
        )
        self._revision = 0
        self._has_assignment = False
        self._call_error: str | None = None
        self._greeting_call: ray.ObjectRef[Greeting] | None = None
        self._greeting: Greeting | RayError | None = None
        self._greeted_at = 0.0
        self._greet()

    @property
    def takes_requests(self) -> bool:
        return self.process is not None and self._call_error is None

    @property
    def awaited(self) -> ray.ObjectRef[Any] | None:
        return self.calls[0].answer if self.calls else self._greeting_call

    @property
    def may_restart(self) -> bool:
        return not self.is_retired and not 0 <= self._most_restarts < self.restarts

    def request(self, broadcast: WeightBroadcast, wanted: Mapping[PolicyId, int] | None) -> None:
        """Asks for `wanted` steps, or with None for a restart of all episodes."""
        assignment = None
        if not self._has_assignment:
            turn = self.share.number + self._collectors * self.restarts
            assignment = self.assignment._replace(seed_offset=_SEED_STRIDE * turn)
        items = broadcast.since(self._revision)
        answer = self._actor.collect.remote(CollectRequest(assignment, wanted), *items)
        self._revision, self._has_assignment = broadcast.revision, True
        self.calls.append(PendingCall(answer, wanted, broadcast.learning_versions))

    def receive(self) -> tuple[PendingCall, CollectReply] | None:
        """Takes the answer to `awaited`, which must be ready. Returns it if it is a reply."""
        if self._greeting_call:
            try:
                self._greeting = ray.get(self._greeting_call)
            except RayError as error:
                self._greeting = error
            self._greeting_call, self._greeted_at = None, time.monotonic()
            return None
        call = self.calls.popleft()
        try:
            reply = _fetch(call.answer)
        except RayError as error:
            self._break_off(f"{type(error).__name__}: {error}")
            return None
        if reply is None:
            self._break_off("")
            return None
        self.idle_s = 0.0
        self.has_stepped |= reply.result.simulator_steps > 0
        return call, reply

    def check(self, nodes: NodeWatch, waited_s: float) -> Cause | None:
        """Returns why its process has ended or cannot start, once that is known."""
        self.idle_s += waited_s
        if self.process is None:
            return self._adopt()
        if not (failure := self._find_failure(self.process, nodes)):
            return None
        if self._call_error is None:
            self._break_off("")
        is_known_dead = failure.code == "collector-died" or self.process.node_id in nodes.lost
        if self._greeting is None and not is_known_dead:
            ray.kill(self._actor, no_restart=False)
        cause = self._cause(failure, self.process.host, self._call_error)
        self.process, self._call_error, self.idle_s = None, None, 0.0
        self.restarts += 1
        return cause

    def ask_to_close(self) -> ray.ObjectRef[None] | None:
        """Asks the collector to let its simulators quit in good order, which a kill would not."""
        return self._actor.close.remote() if self.takes_requests else None

    def retire(self) -> None:
        self.calls.clear()
        self.is_retired = True
        self.process = self._greeting_call = self._greeting = None
        ray.kill(self._actor)

    def _greet(self) -> None:
        """Asks which process the actor is. Whichever process comes next will answer."""
        self._greeting_call = self._actor.greet.options(max_task_retries=-1).remote()

    def _break_off(self, call_error: str) -> None:
        self.calls.clear()
        self._call_error, self.idle_s = call_error, 0.0
        self._greet()

    def _find_failure(self, process: Greeting, nodes: NodeWatch) -> KnownFailure | None:
        herd = self.share.workers_in_words
        collector = f"Collector {self.share.number} (pid {process.pid}, with {herd})"
        lost = f"Node {process.host} is lost, and with it {herd}."
        if process.node_id in nodes.lost:
            reason = nodes.lost[process.node_id].strip().rstrip(".")
            return KnownFailure("node-lost", f"{lost} Ray says: {reason}." if reason else lost)
        if self._greeting is not None and nodes.as_of > self._greeted_at:
            if self._greeting == process:
                return KnownFailure("collector-silent", f"{collector} lost its connection.")
            return KnownFailure("collector-died", f"{collector} has died.")
        is_broken = self._call_error is not None
        if self._greeting is None and self.idle_s > (
            _SUCCESSOR_S if is_broken else self._longest_silence
        ):
            if not nodes.can_reach(process.node_id):  # Ray may take a minute to say so.
                return KnownFailure("node-lost", f"{lost} It is out of reach.")
            if is_broken:
                return KnownFailure("collector-died", f"{collector} has died.")
            waited = f"{self._longest_silence:g} s"
            return KnownFailure("collector-silent", f"{collector} sent nothing for {waited}.")
        return None

    def _adopt(self) -> Cause | None:
        """Takes on the process that has answered the greeting, or returns why it is unfit."""
        greeting, self._greeting = self._greeting, None
        if greeting is None:
            return None
        self.has_stepped, number = False, self.share.number
        if isinstance(greeting, RayError):
            text = str(greeting).strip()
            address = _ADDRESS_IN_ERROR.search(text)
            summary = f"Ray cannot start collector {number}: {text.splitlines()[-1].strip()}"
            return self._cause(KnownFailure("node-unfit", summary), address and address[1], text)
        if greeting.version != __version__:
            summary = (
                f"This node has simherd {greeting.version}, but the trainer has {__version__}."
            )
            return self._cause(KnownFailure("node-unfit", summary), greeting.host)
        self.process, self.idle_s = greeting, 0.0
        self._revision, self._has_assignment = 0, False
        return None

    def _cause(self, failure: KnownFailure, host: str | None, error: str | None = None) -> Cause:
        evidence = Evidence(
            process="collector",
            phase="step" if self.has_stepped else "launch",
            symptom="finding",
            finding=failure,
        )
        if self.process:
            evidence.transport_error = error or None
        else:
            evidence.traceback = error
        return replace(diagnose(evidence), host=host)


def _fetch(answer: ray.ObjectRef[CollectReply | None]) -> CollectReply | None:
    for _ in range(_FETCH_TRIES - 1):
        with contextlib.suppress(GetTimeoutError):
            return ray.get(answer, timeout=1.0)
    return ray.get(answer, timeout=1.0)
