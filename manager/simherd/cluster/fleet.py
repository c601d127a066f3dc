"""All collectors of a run: who is where, who has failed, and what follows from that."""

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
from simherd.cluster.link import Call, Link
from simherd.cluster.messages import Assignment, Delivery
from simherd.cluster.nodes import NodeWatch
from simherd.diagnosis.catalogue import BY_CODE
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import Finding
from simherd.diagnosis.logs import read_log
from simherd.herd.agreement import Agreement
from simherd.herd.events import Event, EventKind, Outcome
from simherd.herd.journal import Journal
from simherd.herd.old_logs import archive_log
from simherd.reporting.progress import WorkerProgress

_LONGEST_TICK_S = 1.0
"""While the trainer learns or is suspended it does not listen, so that is nobody's silence."""
_PLACEMENT_WARNING_S = 30.0
_PLACEMENT_TO_TIMEOUT = 5
_CLOSE_WAIT_S = 10.0
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self.exits: list[Event] = []
        """For the caller to take."""
        self.links = [Link(each, len(assignments)) for each in assignments]
        settings, log_dir = assignments[0].settings, assignments[0].log_dir
        self._placement_s = settings.simherd.start_timeout or (
            _PLACEMENT_TO_TIMEOUT * settings.env_settings.timeout_wait
        )
        # Only the trainer writes this file: appends from several machines tear each other.
        self._journal = Journal(Path(log_dir) if log_dir else None)
        self._agreement = Agreement()
        self._workers: dict[Link, list[WorkerProgress]] = {}
        self._latecomers: set[Link] = set()
        self._nodes = NodeWatch()
        self._ticked_at = time.monotonic()

    @property
    def running(self) -> list[Link]:
        return [link for link in self.links if link.takes_orders]

    def wait(self, timeout: float) -> list[Link]:
        """Those with something to `receive`."""
        links = {awaited: link for link in self.links if (awaited := link.awaited)}
        if not links:
            time.sleep(timeout)  # Only the node watch can have news.
            return []
        ready, rest = ray.wait(list(links), timeout=timeout)
        if ready and rest:  # Else the first would starve the others.
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        return [links[each] for each in ready]

    def receive(self, links: Sequence[Link]) -> Iterator[tuple[Link, Call, Delivery]]:
        for link in links:
            if (received := link.receive()) and self._accept(link, received[1]):
                yield link, *received
        self._check()

    def workers(self) -> Iterator[WorkerProgress]:
        for link in self.links:
            unstarted = [
                WorkerProgress(id_, "not connected yet", 0, 0) for id_ in link.share.worker_ids
            ]
            for worker in self._workers.get(link) or unstarted:
                state = "retired" if link.is_retired else "waiting for a node"
                restarts = worker.restarts + link.restarts
                yield worker._replace(
                    state=worker.state if link.process else state, restarts=restarts
                )

    def close(self) -> None:
        self._nodes.close()
        if closing := [asked for link in self.links if (asked := link.ask_to_close())]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
        for link in self.links:
            link.retire()

    def _accept(self, link: Link, delivery: Delivery) -> bool:
        assert link.process
        host, first = link.process.host, link.share.worker_ids[0]
        self._workers[link] = delivery.workers or self._workers.get(link, [])
        for level, text in delivery.said:
            self._journal.notice(first, link.restarts, level, f"On {host}: {text}")
        try:
            for each in delivery.harvest.newcomers:
                self._agreement.check_specs({each.behavior: each.spec})
                self._agreement.check_identity(first, {"package": each.package or "none"})
        except Finding as finding:
            self._fail(link, replace(cause_of(finding, "simulator", "reset"), host=host))
            return False
        for event in delivery.harvest.exits:
            assert event.cause
            log_path = _keep_log(link.assignment, event.cause.log_path, delivery)
            event.cause = replace(event.cause, host=host, log_path=log_path)
            if event.outcome is Outcome.FATAL:
                event.outcome = self._retire(link, event.cause)
            self._announce(event)
        return True

    def _check(self) -> None:
        now = time.monotonic()
        waited, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_S), now
        self._nodes.require_head(waited)
        alive = [link for link in self.links if not link.is_retired]
        for link in alive:
            before = link.process
            if cause := link.check(self._nodes, waited):
                self._fail(link, cause)
            elif link.process != before:
                self._note_placement(link)
            elif not link.process and link.idle_s > _PLACEMENT_WARNING_S:
                self._latecomers.add(link)
                text = (
                    f"Collector {link.share.number} has yet to start. It needs {_room_for(link)}."
                )
                self._journal.notice(link.share.worker_ids[0], link.restarts, logging.WARNING, text)
        if alive and all(not each.process and each.idle_s > self._placement_s for each in alive):
            raise Finding(
                "no-room",
                f"For {self._placement_s} s, Ray has not found {_room_for(alive[0])}.",
                f"{BY_CODE['no-room'].fix} A node is missing there if the head has refused its "
                f"`ray start`. {SET_UP_ADVICE}",
            )

    def _note_placement(self, link: Link) -> None:
        assert link.process
        share, host, pid = link.share, link.process.host, link.process.pid
        self._workers.pop(link, None)
        _log.info("Collector %d runs %s on %s.", share.number, share.workers_in_words, host)
        first = share.worker_ids[0]
        self._journal.record(
            "PLACED", first, link.restarts, collector=share.number, host=host, pid=pid
        )

    def _fail(self, link: Link, cause: Cause) -> None:
        first, generation = link.share.worker_ids[0], max(0, link.restarts - 1)
        restarts = cause.restartable and cause.process == "collector" and link.may_restart
        outcome = Outcome.RESTARTING if restarts else self._retire(link, cause)
        specs = self._agreement.specs
        self._announce(
            Event(EventKind.ENV_EXITED, first, generation, specs, cause=cause, outcome=outcome)
        )

    def _retire(self, link: Link, cause: Cause) -> Outcome:
        """What would end a local run ends this one, but not a latecomer that cannot start."""
        link.retire()
        if link.has_stepped:
            ends_run = not cause.restartable
        else:
            ends_run = not link.restarts and link not in self._latecomers
        is_last = all(each.is_retired for each in self.links)
        return Outcome.FATAL if ends_run or is_last else Outcome.RETIRED

    def _announce(self, event: Event) -> None:
        self._journal.record_exit(event)
        self.exits.append(event)


def _room_for(link: Link) -> str:
    return f"a node with {link.share.cpus:g} free CPU{'s' * (link.share.cpus > 1)}"


def _keep_log(assignment: Assignment, path: str | None, delivery: Delivery) -> str | None:
    """A log on the node's own disk is copied to the run's folder."""
    if path not in delivery.logs or not assignment.own_log_dir:
        return path
    copy = Path(assignment.own_log_dir, PurePath(path).name)
    if copy == Path(path) and copy.exists() and read_log(copy) == delivery.logs[path]:
        return path
    with contextlib.suppress(OSError):
        copy.parent.mkdir(exist_ok=True)
        if copy.exists():
            archive_log(copy)
        copy.write_text(delivery.logs[path], encoding="utf-8")
        return str(copy)
    return path
