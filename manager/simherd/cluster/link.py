"""The trainer's end of one collector: its calls, and the ways in which it can end.

Ray restarts the actor. This only finds out what happened, and briefs the new process.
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

from simherd.cause import Cause
from simherd.cluster.actor import Collector
from simherd.cluster.briefing import Briefing
from simherd.cluster.messages import Assignment, Delivery, Greeting, Orders
from simherd.cluster.nodes import NodeWatch
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence, Finding
from simherd.training.collector import Seat
from simherd.version import __version__

_SEED_STRIDE = 1_000_003
_FETCH_TRIES = 5
"""Of a second each. One long wait would run out while the trainer is suspended."""
_SUCCESSOR_S = 3.0
"""After a failed call. A process that has only lost its connection answers by then."""
_SHORTEST_SILENCE_S = 10.0
_ADDRESS_IN_ERROR = re.compile(r"\bip[=:] ?([\w.:]+)")


@dataclass
class Call:
    answer: ray.ObjectRef[Delivery | None]
    wanted: Mapping[Seat, int] | None
    versions: Mapping[Seat, int]
    is_late: bool = False
    """Then nobody waits for it any more."""
    is_void: bool = False
    """It was made before the episodes restarted, and came too late for that."""


class Link:
    def __init__(self, assignment: Assignment, collectors: int) -> None:
        self.assignment = assignment
        self.share = assignment.share
        self.calls: deque[Call] = deque()
        self.process: Greeting | None = None
        """The one that takes orders, or whose fate is not yet known."""
        self.restarts = 0
        self.has_stepped = False
        """Of the present process."""
        self.is_retired = False
        self.idle_s = 0.0
        """Since it was last heard from."""
        env = assignment.settings.env_settings
        self._collectors = collectors
        self._most_restarts = env.max_lifetime_restarts
        self._longest_silence = max(_SHORTEST_SILENCE_S, env.timeout_wait)
        self._actor: Any = (
            ray.remote(Collector)
            .options(
                num_cpus=self.share.cpus,
                scheduling_strategy="SPREAD",
                max_restarts=self._most_restarts,
            )
            .remote()
        )
        self._edition = 0
        self._is_briefed = False
        self._trouble: str | None = None
        self._hello: ray.ObjectRef[Greeting] | None = None
        self._reply: Greeting | RayError | None = None
        self._replied_at = 0.0
        self._greet()

    @property
    def takes_orders(self) -> bool:
        return self.process is not None and self._trouble is None

    @property
    def awaited(self) -> ray.ObjectRef[Any] | None:
        return self.calls[0].answer if self.calls else self._hello

    @property
    def may_restart(self) -> bool:
        return not self.is_retired and not 0 <= self._most_restarts < self.restarts

    def order(self, briefing: Briefing, wanted: Mapping[Seat, int] | None) -> None:
        assignment = None
        if not self._is_briefed:
            turn = self.share.number + self._collectors * self.restarts
            assignment = self.assignment._replace(seed_offset=_SEED_STRIDE * turn)
        news = briefing.since(self._edition)
        answer = self._actor.collect.remote(Orders(assignment, wanted), *news)
        self._edition, self._is_briefed = briefing.edition, True
        self.calls.append(Call(answer, wanted, briefing.learning_versions))

    def receive(self) -> tuple[Call, Delivery] | None:
        """Once `awaited` is ready."""
        if self._hello:
            try:
                self._reply = ray.get(self._hello)
            except RayError as error:
                self._reply = error
            self._hello, self._replied_at = None, time.monotonic()
            return None
        call = self.calls.popleft()
        try:
            delivery = _fetch(call.answer)
        except RayError as error:
            self._break_off(f"{type(error).__name__}: {error}")
            return None
        if delivery is None:
            self._break_off("")
            return None
        self.idle_s = 0.0
        self.has_stepped |= delivery.harvest.simulator_steps > 0
        return call, delivery

    def check(self, nodes: NodeWatch, waited_s: float) -> Cause | None:
        """Why its process has ended or cannot start, once that is known."""
        self.idle_s += waited_s
        if self.process is None:
            return self._adopt()
        if not (finding := self._fate(self.process, nodes)):
            return None
        if self._trouble is None:
            self._break_off("")
        is_known_dead = finding.code == "collector-died" or self.process.node_id in nodes.lost
        if self._reply is None and not is_known_dead:
            ray.kill(self._actor, no_restart=False)
        cause = self._cause(finding, self.process.host, self._trouble)
        self.process, self._trouble, self.idle_s = None, None, 0.0
        self.restarts += 1
        return cause

    def ask_to_close(self) -> ray.ObjectRef[None] | None:
        """Its simulators then quit in good order, where a kill would end them."""
        return self._actor.close.remote() if self.takes_orders else None

    def retire(self) -> None:
        self.calls.clear()
        self.is_retired = True
        self.process = self._hello = self._reply = None
        ray.kill(self._actor)

    def _greet(self) -> None:
        """Answered by whichever process comes next."""
        self._hello = self._actor.greet.options(max_task_retries=-1).remote()

    def _break_off(self, trouble: str) -> None:
        self.calls.clear()
        self._trouble, self.idle_s = trouble, 0.0
        self._greet()

    def _fate(self, process: Greeting, nodes: NodeWatch) -> Finding | None:
        herd = self.share.workers_in_words
        collector = f"Collector {self.share.number} (pid {process.pid}, with {herd})"
        lost = f"Node {process.host} is lost, and with it {herd}."
        if process.node_id in nodes.lost:
            reason = nodes.lost[process.node_id].strip().rstrip(".")
            return Finding("node-lost", f"{lost} Ray says: {reason}." if reason else lost)
        if self._reply is not None and nodes.as_of > self._replied_at:
            if self._reply == process:
                return Finding("collector-silent", f"{collector} lost its connection.")
            return Finding("collector-died", f"{collector} has died.")
        is_broken = self._trouble is not None
        if self._reply is None and self.idle_s > (
            _SUCCESSOR_S if is_broken else self._longest_silence
        ):
            if not nodes.can_reach(process.node_id):  # Ray may take a minute to say so.
                return Finding("node-lost", f"{lost} It is out of reach.")
            if is_broken:
                return Finding("collector-died", f"{collector} has died.")
            waited = f"{self._longest_silence:g} s"
            return Finding("collector-silent", f"{collector} sent nothing for {waited}.")
        return None

    def _adopt(self) -> Cause | None:
        reply, self._reply = self._reply, None
        if reply is None:
            return None
        self.has_stepped, number = False, self.share.number
        if isinstance(reply, RayError):
            text = str(reply).strip()
            address = _ADDRESS_IN_ERROR.search(text)
            summary = f"Ray cannot start collector {number}: {text.splitlines()[-1].strip()}"
            return self._cause(Finding("node-unfit", summary), address and address[1], text)
        if reply.version != __version__:
            summary = f"This node has simherd {reply.version}, but the trainer has {__version__}."
            return self._cause(Finding("node-unfit", summary), reply.host)
        self.process, self.idle_s = reply, 0.0
        self._edition, self._is_briefed = 0, False
        return None

    def _cause(self, finding: Finding, host: str | None, error: str | None = None) -> Cause:
        evidence = Evidence(
            process="collector",
            phase="step" if self.has_stepped else "launch",
            symptom="finding",
            finding=finding,
        )
        if self.process:
            evidence.transport_error = error or None
        else:
            evidence.traceback = error
        return replace(diagnose(evidence), host=host)


def _fetch(answer: ray.ObjectRef[Delivery | None]) -> Delivery | None:
    for _ in range(_FETCH_TRIES - 1):
        with contextlib.suppress(GetTimeoutError):
            return ray.get(answer, timeout=1.0)
    return ray.get(answer, timeout=1.0)
