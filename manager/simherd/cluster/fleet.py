"""Watches all collectors of a run, and decides what follows when one fails."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import ray

from simherd.cause import Cause
from simherd.cluster.authentication import SET_UP_ADVICE
from simherd.cluster.handle import CollectorHandle, PendingCall
from simherd.cluster.messages import Assignment, CollectReply
from simherd.cluster.nodes import NodeWatch
from simherd.cluster.plan import share_of_node
from simherd.diagnosis.catalogue import BY_CODE
from simherd.diagnosis.commands import command_line
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.diagnosis.logs import read_log
from simherd.files import write_atomically
from simherd.guarded_read import MIB
from simherd.herd.agreement import Agreement
from simherd.herd.events import Event, EventKind, Outcome
from simherd.herd.journal import Journal
from simherd.herd.old_logs import archive_log
from simherd.recording.folder import FOLDER, delete_older_failures, next_failure_path
from simherd.reporting.progress import NOT_CONNECTED, RETIRED, WorkerProgress

_LONGEST_TICK_S = 1.0
"""A longer gap counts as this: the trainer was learning or suspended, and did not listen."""
_PLACEMENT_WARNING_S = 30.0
_PLACEMENT_TO_TIMEOUT = 5
_CLOSE_WAIT_S = 10.0
_MOST_COLLECTORS = 200
_log = logging.getLogger(__name__)


class Fleet:
    """Holds a handle for each collector, and turns their failures into exit events."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self.exits: list[Event] = []
        """The exits so far. The caller takes them and empties the list."""
        settings, log_dir = assignments[0].settings, assignments[0].log_dir
        self._takes_new_nodes = settings.env_settings.is_auto
        most = _MOST_COLLECTORS if self._takes_new_nodes else len(assignments)
        self.handles = [CollectorHandle(each, most) for each in assignments]
        self._placement_s = settings.simherd.start_timeout or (
            _PLACEMENT_TO_TIMEOUT * settings.env_settings.timeout_wait
        )
        # Only the trainer writes this file: appends from several machines tear each other.
        self._journal = Journal(Path(log_dir) if log_dir else None)
        self._agreement = Agreement()
        self._workers: dict[CollectorHandle, list[WorkerProgress]] = {}
        self._latecomers: set[CollectorHandle] = set()
        self._nodes = NodeWatch()
        self._ticked_at = time.monotonic()

    @property
    def running(self) -> list[CollectorHandle]:
        return [handle for handle in self.handles if handle.takes_requests]

    def wait(self, timeout: float) -> list[CollectorHandle]:
        """Waits up to `timeout`, and returns the handles that have something to `receive`."""
        handles = {awaited: handle for handle in self.handles if (awaited := handle.awaited)}
        if not handles:
            time.sleep(timeout)  # Only the node watch can have news.
            return []
        ready, rest = ray.wait(list(handles), timeout=timeout)
        if ready and rest:  # Else the first would starve the others.
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        return [handles[each] for each in ready]

    def receive(
        self, handles: Sequence[CollectorHandle]
    ) -> Iterator[tuple[CollectorHandle, PendingCall, CollectReply]]:
        for handle in handles:
            if (received := handle.receive()) and self._accept(handle, received[1]):
                yield handle, *received
        self._check()

    def workers(self) -> Iterator[WorkerProgress]:
        for handle in self.handles:
            unstarted = [
                WorkerProgress(id_, NOT_CONNECTED, 0, 0) for id_ in handle.share.worker_ids
            ]
            for worker in self._workers.get(handle) or unstarted:
                state = RETIRED if handle.is_retired else "waiting for a node"
                restarts = worker.restarts + handle.restarts
                yield worker._replace(
                    state=worker.state if handle.process else state,
                    restarts=restarts,
                    restart_in=worker.restart_in if handle.process else None,
                )

    def close(self) -> None:
        self._nodes.close()
        if closing := [asked for handle in self.handles if (asked := handle.ask_to_close())]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
        for handle in self.handles:
            handle.retire()

    def _accept(self, handle: CollectorHandle, reply: CollectReply) -> bool:
        """Records what a reply reports. Returns False if its build differs from the others."""
        assert handle.process
        host, first = handle.process.host, handle.share.worker_ids[0]
        self._workers[handle] = reply.workers or self._workers.get(handle, [])
        for level, text in reply.log_records:
            self._journal.notice(first, handle.restarts, level, f"On {host}: {text}")
        try:
            for each in reply.result.new_behaviors:
                self._agreement.check_specs({each.behavior: each.spec})
                self._agreement.check_identity(first, {"package": each.package or "none"})
        except KnownFailure as failure:
            self._fail(handle, replace(cause_of(failure, "simulator", "reset"), host=host))
            return False
        for event in reply.result.exits:
            assert event.cause
            log_path = _keep_log(handle.assignment, event.cause.log_path, reply)
            event.cause = replace(event.cause, host=host, log_path=log_path)
            event.cause = _keep_recording(handle.assignment, event.cause, reply)
            if event.outcome is Outcome.FATAL:
                event.outcome = self._retire(handle, event.cause)
            self._announce(event)
        return True

    def _check(self) -> None:
        now = time.monotonic()
        waited, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_S), now
        self._nodes.require_head(waited)
        if self._takes_new_nodes:
            self._take_in_new_nodes()
        alive = [handle for handle in self.handles if not handle.is_retired]
        for handle in alive:
            before = handle.process
            if cause := handle.check(self._nodes, waited):
                self._fail(handle, cause)
            elif handle.process != before:
                self._note_placement(handle)
            elif not handle.process and handle.idle_s > _PLACEMENT_WARNING_S:
                self._latecomers.add(handle)
                number = handle.share.number
                text = f"Collector {number} has yet to start. It needs {_room_for(handle)}."
                self._journal.notice(
                    handle.share.worker_ids[0], handle.restarts, logging.WARNING, text
                )
        if alive and all(not each.process and each.idle_s > self._placement_s for each in alive):
            raise KnownFailure(
                "no-room",
                f"For {self._placement_s} s, Ray has not found {_room_for(alive[0])}.",
                f"{BY_CODE['no-room'].fix} A node is missing there if the head has refused its "
                f"`ray start`. {SET_UP_ADVICE}",
            )

    def _take_in_new_nodes(self) -> None:
        served = {handle.share.node_id for handle in self.handles}
        served |= {handle.process.node_id for handle in self.handles if handle.process}
        for node_id, cpus in self._nodes.cpus.items():
            # Ray gives a new node to a collector that has lost its own.
            is_awaited = any(
                not (each.process or each.is_retired) and each.restarts for each in self.handles
            )
            if node_id not in served and not is_awaited and len(self.handles) < _MOST_COLLECTORS:
                share = share_of_node(len(self.handles), node_id, cpus)
                assignment = self.handles[0].assignment._replace(share=share)
                self.handles.append(CollectorHandle(assignment, _MOST_COLLECTORS))
                self._latecomers.add(self.handles[-1])

    def _note_placement(self, handle: CollectorHandle) -> None:
        assert handle.process
        share, host, pid = handle.share, handle.process.host, handle.process.pid
        self._workers.pop(handle, None)
        _log.info("Collector %d runs %s on %s.", share.number, share.workers_in_words, host)
        first = share.worker_ids[0]
        self._journal.record(
            "PLACED", first, handle.restarts, collector=share.number, host=host, pid=pid
        )

    def _fail(self, handle: CollectorHandle, cause: Cause) -> None:
        first, generation = handle.share.worker_ids[0], max(0, handle.restarts - 1)
        restarts = cause.restartable and cause.process == "collector" and handle.may_restart
        outcome = Outcome.RESTARTING if restarts else self._retire(handle, cause)
        specs = self._agreement.specs
        self._announce(
            Event(EventKind.ENV_EXITED, first, generation, specs, cause=cause, outcome=outcome)
        )

    def _retire(self, handle: CollectorHandle, cause: Cause) -> Outcome:
        """Gives up a collector. The run ends if a local one would, except for a late starter."""
        handle.retire()
        if handle.has_stepped:
            ends_run = not cause.restartable
        else:
            ends_run = not handle.restarts and handle not in self._latecomers
        is_last = all(each.is_retired for each in self.handles)
        return Outcome.FATAL if ends_run or is_last else Outcome.RETIRED

    def _announce(self, event: Event) -> None:
        self._journal.record_exit(event)
        self.exits.append(event)


def _room_for(handle: CollectorHandle) -> str:
    return f"a node with {handle.share.cpus:g} free CPU{'s' * (handle.share.cpus > 1)}"


def _keep_recording(assignment: Assignment, cause: Cause, reply: CollectReply) -> Cause:
    """Puts a recording from a node among the run's own, and returns the cause that names it."""
    if not (assignment.log_dir and cause.replay and cause.recording in reply.recordings):
        return cause
    folder = Path(assignment.log_dir, FOLDER)
    path = next_failure_path(folder, cause.code)
    try:
        folder.mkdir(exist_ok=True)
        write_atomically(path, reply.recordings[cause.recording])
    except OSError as error:
        _log.warning("Cannot write %s: %s. That failure cannot be replayed.", path, error.strerror)
        return replace(cause, recording=None, replay=None)
    delete_older_failures(folder, round(assignment.settings.simherd.record_limit * MIB))
    flags = ["--show"] * cause.replay.endswith(" --show")
    replay = command_line("simherd", "replay", str(path), *flags)
    return replace(cause, recording=str(path), replay=replay)


def _keep_log(assignment: Assignment, path: str | None, reply: CollectReply) -> str | None:
    """Copies a log from the node's own disk to the run's folder, and returns where it is."""
    if path not in reply.logs or not assignment.own_log_dir:
        return path
    copy = Path(assignment.own_log_dir, PurePath(path).name)
    if copy == Path(path) and copy.exists() and read_log(copy) == reply.logs[path]:
        return path
    with contextlib.suppress(OSError):
        copy.parent.mkdir(exist_ok=True)
        if copy.exists():
            archive_log(copy)
        copy.write_text(reply.logs[path], encoding="utf-8")
        return str(copy)
    return path
