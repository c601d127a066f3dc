"""One place in the herd, which a succession of workers and simulators fills."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlagents_envs.base_env import ActionTuple

from simherd.cause import Cause, Phase
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence, Finding
from simherd.diagnosis.exit_status import read_exit_status
from simherd.errors import UsageError
from simherd.herd.agreement import Agreement
from simherd.herd.channel import Kind, Message
from simherd.herd.events import Event, EventKind, Outcome
from simherd.herd.in_process import InProcessWorker
from simherd.herd.journal import Journal
from simherd.herd.mail import PostOffice
from simherd.herd.old_logs import archive_log
from simherd.herd.restarts import RestartBudget
from simherd.herd.source import SEED_RANGE, Failure, Launch, Source
from simherd.herd.waiter import Waiter
from simherd.herd.worker_process import WorkerProcess

_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
_JOB_SIGNAL_WAIT_S = 0.05
_FAULTS_OF_THE_SETUP = frozenset(
    ("blank-camera", "dep-pins", "disk-full", "fd-limit", "omp-15", "results-lost", "shm-small")
)
"""They lie in the flags or the machine, so carrying on with the other workers would not help."""


@dataclass
class Commons:
    """What the slots of one herd share."""

    size: int
    waiter: Waiter
    post: PostOffice
    journal: Journal
    agreement: Agreement = dataclasses.field(default_factory=Agreement)
    events: list[Event] = dataclasses.field(default_factory=list)
    retired: int = 0
    fatal: Cause | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """A snapshot of one worker. A pid is None while there is no such process."""

    worker_id: int
    generation: int
    phase: Phase | None
    """None while it has no process: before a launch, and once retired."""
    retired: bool
    restarts: int
    pid: int | None
    simulator_pid: int | None
    port: int | None


class Slot:
    """Runs the worker of one id, and decides what follows when it or its simulator fails."""

    def __init__(
        self, source: Source, launch: Launch, threads: int, budget: RestartBudget, herd: Commons
    ) -> None:
        self.id = launch.worker_id
        self.started_by_user = launch.plan.started_by_user
        self.worker: WorkerProcess | InProcessWorker | None = None
        self.unanswered: Event | None = None
        self.requested: Event | None = None
        """The event whose request is on its way."""
        self.retired = False
        self.holds_first_reset = False
        self.is_held = False
        self._source = source
        self._first_launch = launch
        self._threads = threads
        self._budget = budget
        self._herd = herd
        self._generation = 0
        self._phase: Phase = "launch"
        self._codec = source._new_codec()
        self._answered: Event | None = None
        self._doing = ""
        self._reset_wanted = False
        self._has_stepped = False
        self._steps = 0
        """Of the present simulator."""
        self._failure: Failure | None = None

    @property
    def info(self) -> WorkerInfo:
        worker = self.worker
        return WorkerInfo(
            worker_id=self.id,
            generation=self._generation,
            phase=self._phase if worker else None,
            retired=self.retired,
            restarts=self._budget.used,
            pid=worker.pid if worker else None,
            simulator_pid=worker.status.simulator_pid if worker else None,
            port=worker.status.port if worker else None,
        )

    def start(self) -> None:
        self._phase = "launch"
        if self._first_launch.plan.in_process:
            self.worker = InProcessWorker(self._launch(), self._herd.waiter, self._on_message)
            return
        try:
            self.worker = WorkerProcess(
                self._launch(), self._threads, self._herd.waiter, self._on_message, self._on_death
            )
        except Finding as finding:
            self._on_death(
                Evidence(process="worker", phase="launch", symptom="finding", finding=finding)
            )
        except OSError as error:
            what = f"{type(error).__name__}: {error}"
            self._on_death(
                Evidence(
                    process="worker",
                    phase="launch",
                    symptom="exception",
                    traceback=what,
                    facts={"error": what},
                )
            )

    def act(self, event: Event, actions: Mapping[str, ActionTuple]) -> None:
        if event is self._answered:
            raise UsageError(f"This step of worker {self.id} has been answered already.")
        if event is self.unanswered:
            assert self.worker
            header, raw = self._codec.write_actions(actions)
            self.unanswered, self._answered = None, event
            self.worker.send(Kind.ACT, (header, self._herd.post.outgoing(self.id)), raw)

    def reject(self, event: Event, finding: Finding) -> None:
        if event is self.unanswered:
            assert self.worker
            self.unanswered, self._answered = None, event
            self.worker.send(Kind.REJECT, finding)

    def request(self, event: Event, data: bytes, phase: Phase, doing: str) -> None:
        if event is self.unanswered:
            assert self.worker
            self.unanswered, self.requested = None, event
            self._phase, self._doing = phase, doing
            self.worker.send(Kind.REQUEST, None, (data,))

    def relaunch(self, seed: int) -> None:
        self._herd.waiter.clear_alarm(self.start)
        self._herd.waiter.clear_alarm(self._report_failure)
        self._failure = self.unanswered = None
        if self.worker:
            self.worker.close()
        self._begin_generation()
        first_seed = seed - self._generation * self._herd.size
        self._first_launch = dataclasses.replace(self._first_launch, seed=first_seed)
        self.start()

    def reset(self) -> None:
        self.holds_first_reset = False
        if self.is_held:
            self.is_held = False
            self._send_reset(replay=True)
        elif self.unanswered:
            self._send_reset()
        elif self._phase in ("reset", "step"):
            self._reset_wanted = True

    def _launch(self) -> Launch:
        seed = self._first_launch.seed + self._generation * self._herd.size
        return dataclasses.replace(self._first_launch, seed=seed % SEED_RANGE)

    def _send_reset(self, replay: bool = False) -> None:
        assert self.worker
        self.unanswered, self._reset_wanted, self._phase = None, False, "reset"
        self.worker.send(Kind.RESET, self._herd.post.outgoing(self.id, replay))

    def _on_message(self, message: Message) -> None:
        if self._failure:
            return
        kind, body, raw = message
        try:
            if kind == Kind.STEP:
                self._on_step(body[0], body[1], raw)
            elif kind == Kind.REPLY:
                self._has_stepped, self.requested = True, None
                self._steps += 1
                self.unanswered = Event(EventKind.STEP, self.id, self._generation, {}, reply=raw)
                self._herd.events.append(self.unanswered)
            elif kind == Kind.PART_FAILED:
                self._on_part_failed(*body)
            elif kind == Kind.READY:
                self._on_ready(body)
            elif kind == Kind.STATUS and body.phase in ("launch", "handshake"):
                self._phase = body.phase
            elif kind == Kind.NOTICE:
                self._herd.journal.notice(self.id, self._generation, *body)
            elif kind == Kind.FAILED:
                self._fail(body)
        except Finding as finding:
            evidence = Evidence(
                process="simulator", phase=self._phase, symptom="finding", finding=finding
            )
            evidence.logs = list(self.worker.status.logs) if self.worker else []
            self._fail(Failure(evidence, "listen anew" if self.started_by_user else "replace"))

    def _on_ready(self, identity: Mapping[str, str]) -> None:
        self._herd.agreement.check_identity(self.id, identity)
        info = self.info
        self._herd.journal.record(
            "CONNECTED",
            self.id,
            self._generation,
            pid=info.pid,
            simulator_pid=info.simulator_pid,
            port=info.port,
            seed=self._launch().seed,
            versions=identity,
        )
        self.is_held = self.holds_first_reset
        if not self.is_held:
            self._send_reset(replay=True)

    def _on_step(self, header: Any, mail: list[tuple[int, bytes]], raw: memoryview) -> None:
        codec, known_specs = self._codec, self._codec.specs
        steps, superseded = codec.read_step(header, raw)
        if mail:
            self._herd.post.accept(self.id, mail)
        if codec.specs is not known_specs:
            self._herd.agreement.check_specs(codec.specs)
        self._has_stepped = True
        self._steps += 1
        if self._reset_wanted:
            self._send_reset()
            return
        first, self._phase = self._phase != "step", "step"
        self.unanswered = Event(
            EventKind.STEP, self.id, self._generation, codec.specs, steps, superseded, first
        )
        self._herd.events.append(self.unanswered)

    def _on_death(self, evidence: Evidence) -> None:
        evidence.phase = self._phase
        evidence.facts["doing"] = "" if self.unanswered else self._doing
        self._fail(Failure(evidence))

    def _on_part_failed(self, index: int, evidence: Evidence) -> None:
        cause = self._diagnose(evidence)
        if cause.restartable and self._has_stepped and self._budget.claim_for_part(index):
            self._announce_exit(cause, Outcome.RESTARTING, env_index=index)
        else:
            self._fail(Failure(evidence, "retire"))

    def _fail(self, failure: Failure) -> None:
        if self._failure:
            return
        self._failure, self.unanswered, self.requested = failure, None, None
        if read_exit_status(failure.evidence.returncode).name in _JOB_SIGNALS:
            # A scheduler signals all of a job's processes. If ours is on its way too, the
            # caller closes the herd, and this was no failure.
            self._herd.waiter.set_alarm(self._report_failure, _JOB_SIGNAL_WAIT_S)
        else:
            self._report_failure()

    def _report_failure(self) -> None:
        failure, self._failure = self._failure, None
        assert failure
        stays = failure.next == "wait" and self.worker is not None and not self.worker.has_exited
        if not stays:
            self._dismiss_worker(failure.evidence)
        cause = self._diagnose(failure.evidence)
        outcome, delay = self._decide(cause, failure, stays)
        self._announce_exit(cause, outcome, delay)
        self._begin_generation()
        if outcome is Outcome.RESTARTING:
            self._herd.waiter.set_alarm(self.start, delay)
        elif outcome is Outcome.WAITING and self.worker:
            self.worker.send(Kind.START, self._launch())
        elif outcome is Outcome.WAITING:
            self._herd.waiter.set_alarm(self.start, 0.0)
        else:
            if stays and outcome is Outcome.RETIRED:
                self._dismiss_worker(failure.evidence)
            self.retired = True
            self._herd.retired += 1
            self._herd.post.stop_serving(self.id)
            if outcome is Outcome.FATAL:
                self._herd.fatal = self._herd.fatal or cause

    def _diagnose(self, evidence: Evidence) -> Cause:
        evidence.ran_before, evidence.steps = self._has_stepped, max(evidence.steps, self._steps)
        return diagnose(evidence)

    def _announce_exit(
        self, cause: Cause, outcome: Outcome, delay: float = 0.0, env_index: int | None = None
    ) -> None:
        event = Event(
            EventKind.ENV_EXITED,
            self.id,
            self._generation,
            self._codec.specs,
            cause=cause,
            outcome=outcome,
            restart_in=delay,
            env_index=env_index,
        )
        self._herd.events.append(event)
        self._herd.journal.record_exit(event)

    def _begin_generation(self) -> None:
        self._generation += 1
        self._steps = 0
        self._codec = self._source._new_codec()
        self._phase, self._doing = "launch", ""
        self._reset_wanted = self.is_held = False

    def _dismiss_worker(self, evidence: Evidence) -> None:
        """Ends the worker, and moves its logs out of its successor's way."""
        worker, self.worker = self.worker, None
        if worker:
            worker.close()
            if evidence.process == "worker" and not evidence.logs:
                evidence.logs = [worker.log]
            ours = [path for path in (worker.log, *worker.status.logs) if path.exists()]
            moved = {path: archive_log(path) for path in ours}
            evidence.logs = [moved.get(path, path) for path in evidence.logs]

    def _decide(self, cause: Cause, failure: Failure, stays: bool) -> tuple[Outcome, float]:
        if self._herd.fatal or (not cause.restartable and cause.code in _FAULTS_OF_THE_SETUP):
            return Outcome.FATAL, 0.0
        if cause.restartable and (stays or failure.next == "listen anew"):
            return Outcome.WAITING, 0.0
        if not (self._has_stepped or self._deserves_another_start(cause)):
            return Outcome.FATAL, 0.0
        may_restart = cause.restartable and failure.next != "retire"
        delay = self._budget.claim(time.monotonic()) if may_restart else None
        if delay is not None:
            return Outcome.RESTARTING, delay
        is_last = self._herd.retired == self._herd.size - 1
        return (Outcome.FATAL if is_last else Outcome.RETIRED), 0.0

    def _deserves_another_start(self, cause: Cause) -> bool:
        """A damaged first step shows that the launch works, so it need not end the other workers.

        It does if it happens again while no simulator has stepped: then the build is at fault.
        """
        is_first_step = cause.code == "bad-message" and cause.phase == "reset"
        may_be_chance = self._generation == 0 or bool(self._herd.agreement.specs)
        return is_first_step and self._herd.size > 1 and may_be_chance
