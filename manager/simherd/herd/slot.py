"""One worker id of a herd: starts its worker, and restarts it within a quota when it fails."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlagents_envs.base_env import ActionTuple

from simherd.cause import Cause, Phase
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.diagnosis.exit_status import read_exit_status
from simherd.errors import UsageError
from simherd.herd.agreement import Agreement
from simherd.herd.channel import Message, MessageKind
from simherd.herd.event_loop import EventLoop
from simherd.herd.events import Event, EventKind, Outcome, is_stop_button
from simherd.herd.in_process import InProcessWorker
from simherd.herd.journal import Journal
from simherd.herd.old_logs import archive_log
from simherd.herd.restart_budget import RestartBudget
from simherd.herd.side_channel_router import SideChannelRouter
from simherd.herd.slot_recording import SlotRecording
from simherd.herd.source import SEED_RANGE, HostFailure, LaunchSpec, SideChannelMessage, Source
from simherd.herd.system.signal_mask import STOP_SIGNAL_NAMES
from simherd.herd.worker_process import WorkerProcess
from simherd.recording.recorder import HerdRecordings

CLOSE_WAIT_S, _CLOSING_LOOK_S = 8.0, 0.1
_JOB_SIGNAL_WAIT_S = 0.05
_SETUP_FAULTS = frozenset(
    ("blank-camera", "dep-pins", "disk-full", "fd-limit", "omp-15", "results-lost", "shm-small")
)
"""Causes that lie in the flags or the machine, so the other workers would fail too."""


@dataclass
class SharedState:
    """Holds the services and the state that all slots of one herd share."""

    size: int
    loop: EventLoop
    router: SideChannelRouter
    journal: Journal
    recordings: HerdRecordings | None
    lesson: str | None = None
    agreement: Agreement = dataclasses.field(default_factory=Agreement)
    events: list[Event] = dataclasses.field(default_factory=list)
    retired: int = 0
    fatal: Cause | None = None
    holds_launches: bool = False
    """Whether the workers after the first wave wait, as the caller needs the cores to start."""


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
    restart_in: float | None = None
    """The seconds until its restart, while the rate limit holds that back."""


class WorkerSlot:
    """Runs the worker of one id, and decides what follows when it or its simulator fails."""

    def __init__(
        self,
        source: Source,
        launch: LaunchSpec,
        threads: int,
        budget: RestartBudget,
        shared: SharedState,
    ) -> None:
        self.id = launch.worker_id
        self.started_by_user = launch.plan.started_by_user
        self.worker: WorkerProcess | InProcessWorker | None = None
        self.unanswered: Event | None = None
        self.requested: Event | None = None
        """The event whose request has been sent, and has no reply yet."""
        self.retired = False
        self.is_dormant = False
        """Whether it counts as retired only until its herd wants more simulators."""
        self._is_optional = False
        self.holds_first_reset = False
        self.is_held = False
        self.source = source
        self._first_launch = launch
        self._threads = threads
        self._budget = budget
        self._shared = shared
        self._generation = 0
        self._phase: Phase = "launch"
        self._codec = source._new_codec()
        self._answered: Event | None = None
        self._doing = ""
        self._reset_wanted = False
        self._has_stepped = False
        self._steps = 0
        """The steps that the current simulator has made."""
        self._failure: HostFailure | None = None
        self._was_rejected = False
        self._lesson: str | None = None
        """The lesson whose parameters the simulator was last sent."""
        self._restart_at: float | None = None
        self._closes_by = 0.0
        self.recording = SlotRecording(source, shared.recordings, shared.loop, self._notice)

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
            restart_in=self._restart_at and max(0.0, self._restart_at - time.monotonic()),
        )

    def start(self) -> None:
        self._phase, self._restart_at = "launch", None
        if self._first_launch.plan.in_process:
            self.worker = InProcessWorker(self._launch(), self._shared.loop, self._on_message)
            return
        try:
            self.worker = WorkerProcess(
                self._launch(), self._threads, self._shared.loop, self._on_message, self._on_death
            )
        except KnownFailure as failure:
            self._on_death(
                Evidence(process="worker", phase="launch", symptom="finding", finding=failure)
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
            side_messages, self._lesson = self._shared.router.outgoing(self.id), self._shared.lesson
            self.worker.send(MessageKind.ACT, (header, side_messages), raw)
            if recorder := self.recording.recorder:
                recorder.note_actions(header, raw, side_messages)

    def reject(self, event: Event, failure: KnownFailure) -> None:
        if event is self.unanswered:
            assert self.worker
            self.unanswered, self._answered = None, event
            self._was_rejected = True
            self.worker.send(MessageKind.REJECT, failure)

    def request(self, event: Event, data: bytes, phase: Phase, doing: str) -> None:
        if event is self.unanswered:
            assert self.worker
            self.unanswered, self.requested = None, event
            self._phase, self._doing = phase, doing
            self.worker.send(MessageKind.REQUEST, None, (data,))
            if recorder := self.recording.recorder:
                recorder.exchanged.append(data)

    def note_reply(self, reply: bytes) -> None:
        self._steps += 1
        if recorder := self.recording.recorder:
            recorder.exchanged.append(reply)

    def relaunch(self, seed: int) -> None:
        self._shared.loop.clear_timer(self.start)
        self._shared.loop.clear_timer(self._report_failure)
        self._failure = self.unanswered = None
        if self.worker:
            self.worker.close()
        self._begin_generation()
        first_seed = seed - self._generation * self._shared.size
        self._first_launch = dataclasses.replace(self._first_launch, seed=first_seed)
        self.start()

    def wake_up(self) -> None:
        """Starts a dormant slot. The run can do without it, should it fail to start."""
        self.is_dormant = self.retired = self._has_stepped = False
        self._is_optional = True
        self._shared.retired -= 1
        self._shared.router.set_dormant(self.id, False)
        self.start()

    def make_dormant(self) -> None:
        """Asks any worker to close, and does not wait for that."""
        loop = self._shared.loop
        loop.clear_timer(self.start)
        loop.clear_timer(self._report_failure)
        self._failure = self.unanswered = self._restart_at = None
        self._shared.retired += not self.retired
        self.is_dormant = self.retired = True
        self._shared.router.set_dormant(self.id, True)
        if self.worker:
            self.worker.ask_to_close()
            self._begin_generation()
            self._closes_by = time.monotonic() + CLOSE_WAIT_S
            self._finish_closing()

    def _finish_closing(self) -> None:
        if self.worker and self.worker.is_closing and time.monotonic() < self._closes_by:
            self._shared.loop.set_timer(self._finish_closing, _CLOSING_LOOK_S)
        elif self.worker:
            self.worker.close()
            self.worker = None

    def reset(self) -> None:
        self.holds_first_reset = False
        if self.is_held:
            self.is_held = False
            self._send_reset(replay=True)
        elif self.unanswered:
            self._send_reset()
        elif self._phase in ("reset", "step"):
            self._reset_wanted = True

    def _launch(self) -> LaunchSpec:
        seed = self._first_launch.seed + self._generation * self._shared.size
        return dataclasses.replace(self._first_launch, seed=seed % SEED_RANGE)

    def _send_reset(self, replay: bool = False) -> None:
        assert self.worker
        self.unanswered, self._reset_wanted, self._phase = None, False, "reset"
        side_messages = self._shared.router.outgoing(self.id, replay)
        self._lesson = self._shared.lesson
        self.worker.send(MessageKind.RESET, side_messages)
        if recorder := self.recording.recorder:
            recorder.note_reset(side_messages)

    def _notice(self, level: int, text: str) -> None:
        self._shared.journal.notice(self.id, self._generation, level, text)

    def _on_message(self, message: Message) -> None:
        if self._failure:
            return
        kind, body, raw = message
        try:
            if kind == MessageKind.STEP:
                self._on_step(body[0], body[1], raw)
            elif kind == MessageKind.REPLY:
                self._has_stepped, self.requested = True, None
                self.note_reply(bytes(raw))
                self.unanswered = Event(EventKind.STEP, self.id, self._generation, {}, reply=raw)
                self._shared.events.append(self.unanswered)
            elif kind == MessageKind.ENV_FAILED:
                self._on_env_failed(*body)
            elif kind == MessageKind.READY:
                self._on_ready(body)
            elif kind == MessageKind.STATUS and body.phase in ("launch", "handshake"):
                self._phase = body.phase
            elif kind == MessageKind.NOTICE:
                self._notice(*body)
            elif kind == MessageKind.FAILED:
                self._fail(body)
        except KnownFailure as failure:
            evidence = Evidence(
                process="simulator", phase=self._phase, symptom="finding", finding=failure
            )
            evidence.logs = list(self.worker.status.logs) if self.worker else []
            self._fail(HostFailure(evidence, "listen anew" if self.started_by_user else "replace"))

    def _on_ready(self, identity: Mapping[str, str]) -> None:
        self._shared.agreement.check_identity(self.id, identity)
        info = self.info
        self._shared.journal.record(
            "CONNECTED",
            self.id,
            self._generation,
            pid=info.pid,
            simulator_pid=info.simulator_pid,
            port=info.port,
            seed=self._launch().seed,
            versions=identity,
        )
        channels = self._shared.router.channel_ids(self.id)
        self.recording.begin(self._launch(), self._threads, channels)
        self.is_held = self.holds_first_reset
        if not self.is_held:
            self._send_reset(replay=True)

    def _on_step(
        self, header: Any, side_messages: list[SideChannelMessage], raw: memoryview
    ) -> None:
        codec, known_specs = self._codec, self._codec.specs
        steps, superseded = codec.read_step(header, raw)
        if side_messages:
            self._shared.router.accept(self.id, side_messages)
        if codec.specs is not known_specs:
            self._shared.agreement.check_specs(codec.specs)
        self._has_stepped = True
        self._steps += 1
        if recorder := self.recording.recorder:
            recorder.note_step(header, raw, steps)
        if self._reset_wanted:
            self._send_reset()
            return
        first, self._phase = self._phase != "step", "step"
        self.unanswered = Event(
            EventKind.STEP, self.id, self._generation, codec.specs, steps, superseded, first
        )
        self._shared.events.append(self.unanswered)

    def _on_death(self, evidence: Evidence) -> None:
        evidence.phase = self._phase
        evidence.facts["doing"] = "" if self.unanswered else self._doing
        self._fail(HostFailure(evidence))

    def _on_env_failed(self, index: int, evidence: Evidence) -> None:
        cause = self._diagnose(evidence)
        if cause.restartable and self._has_stepped and self._budget.claim_for_env(index):
            self._announce_exit(cause, Outcome.RESTARTING, env_index=index)
        else:
            self._fail(HostFailure(evidence, "retire"))

    def _fail(self, failure: HostFailure) -> None:
        if self._failure:
            return
        self._failure, self.unanswered, self.requested = failure, None, None
        if read_exit_status(failure.evidence.returncode).name in STOP_SIGNAL_NAMES:
            # A scheduler signals all of a job's processes. If ours is on its way too, the
            # caller closes the herd, and this was no failure.
            self._shared.loop.set_timer(self._report_failure, _JOB_SIGNAL_WAIT_S)
        else:
            self._report_failure()

    def _report_failure(self) -> None:
        failure, self._failure = self._failure, None
        assert failure
        stays = failure.next == "wait" and self.worker is not None and not self.worker.has_exited
        if not stays:
            self._close_worker(failure.evidence)
        cause = self._diagnose(failure.evidence)
        outcome, delay = self._decide(cause, failure, stays)
        cause = self._announce_exit(cause, outcome, delay)
        self._begin_generation()
        if outcome is Outcome.RESTARTING:
            self._restart_at = time.monotonic() + delay if delay else None
            self._shared.loop.set_timer(self.start, delay)
        elif outcome is Outcome.WAITING and self.worker:
            self.worker.send(MessageKind.START, self._launch())
        elif outcome is Outcome.WAITING:
            self._shared.loop.set_timer(self.start, 0.0)
        else:
            if stays and outcome is Outcome.RETIRED:
                self._close_worker(failure.evidence)
            self.retired = True
            self._shared.retired += 1
            self._shared.router.stop_serving(self.id)
            if outcome is Outcome.FATAL:
                self._shared.fatal = self._shared.fatal or cause

    def _diagnose(self, evidence: Evidence) -> Cause:
        evidence.ran_before, evidence.steps = self._has_stepped, max(evidence.steps, self._steps)
        return diagnose(evidence)

    def _announce_exit(
        self, cause: Cause, outcome: Outcome, delay: float = 0.0, env_index: int | None = None
    ) -> Cause:
        """Returns the cause with all that the recording has added."""
        if self._phase in ("reset", "step") and not is_stop_button(outcome, cause):
            step = self._steps + (not self._was_rejected)
            cause = self.recording.explain(
                dataclasses.replace(cause, step=step, lesson=self._lesson),
                env_index=env_index,
                was_rejected=self._was_rejected,
            )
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
        self._shared.events.append(event)
        self._shared.journal.record_exit(event)
        return cause

    def _begin_generation(self) -> None:
        self._generation += 1
        self._steps = 0
        self.recording.discard()
        self._codec = self.source._new_codec()
        self._phase, self._doing = "launch", ""
        self._reset_wanted = self.is_held = self._was_rejected = False

    def _close_worker(self, evidence: Evidence) -> None:
        """Ends the worker, and moves its logs out of its successor's way."""
        worker, self.worker = self.worker, None
        if worker:
            worker.close()
            if evidence.process == "worker" and not evidence.logs:
                evidence.logs = [worker.log]
            ours = [path for path in (worker.log, *worker.status.logs) if path.exists()]
            moved = {path: archive_log(path) for path in ours}
            evidence.logs = [moved.get(path, path) for path in evidence.logs]

    def _decide(self, cause: Cause, failure: HostFailure, stays: bool) -> tuple[Outcome, float]:
        is_last = self._shared.retired == self._shared.size - 1
        if self._is_optional and not (self._has_stepped or self._shared.fatal or is_last):
            return Outcome.RETIRED, 0.0
        if self._shared.fatal or (not cause.restartable and cause.code in _SETUP_FAULTS):
            return Outcome.FATAL, 0.0
        if cause.restartable and (stays or failure.next == "listen anew"):
            return Outcome.WAITING, 0.0
        if not (self._has_stepped or self._may_retry_first_step(cause)):
            return Outcome.FATAL, 0.0
        may_restart = cause.restartable and failure.next != "retire"
        delay = self._budget.claim(time.monotonic()) if may_restart else None
        if delay is not None:
            return Outcome.RESTARTING, delay
        return (Outcome.FATAL if is_last else Outcome.RETIRED), 0.0

    def _may_retry_first_step(self, cause: Cause) -> bool:
        """Whether to restart a simulator whose very first step was damaged.

        Such a step shows that the launch works, so it need not end the other workers. If it happens
        again while no simulator has stepped, the build is at fault.
        """
        is_first_step = cause.code == "bad-message" and cause.phase == "reset"
        may_be_chance = self._generation == 0 or bool(self._shared.agreement.specs)
        return is_first_step and self._shared.size > 1 and may_be_chance
