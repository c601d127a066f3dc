"""What runs on a node: a `LocalCollector` that takes its requests through Ray."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import ray
import torch

from simherd.cause import Cause, Phase
from simherd.cluster.authentication import hide_token_from_children
from simherd.cluster.messages import (
    Assignment,
    BroadcastItem,
    CollectReply,
    CollectRequest,
    Greeting,
    NewPolicy,
    NewWeights,
)
from simherd.diagnosis.logs import read_log
from simherd.herd.events import Event, EventKind, Outcome
from simherd.training.collector import CollectResult, NewBehavior, PolicyId
from simherd.training.ending import explain
from simherd.training.local_collector import LocalCollector
from simherd.training.simulators import launch_simulators
from simherd.version import __version__

_LONGEST_COLLECT_S = 0.25
"""A call is short, since new weights wait for the calls before them, and so may the trainer."""


class Collector:
    """The Ray actor that collects on a node. Ray runs its calls in order, on one thread.

    Its name and `greet` must stay, so that a node with another release can report its version.
    """

    def __init__(self) -> None:
        self._herd: _AssignedHerd | None = None
        self._log_buffer = _LogBuffer()
        hide_token_from_children()
        torch.set_num_threads(1)
        logger = logging.getLogger("simherd")
        logger.handlers, logger.propagate = [self._log_buffer], False

    def greet(self) -> Greeting:
        host = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return Greeting(__version__, host, ray.get_runtime_context().get_node_id(), os.getpid())

    def collect(self, request: CollectRequest, *items: BroadcastItem) -> CollectReply | None:
        """Applies the broadcast `items` and collects. Returns None if it has no assignment yet.

        That happens when the request was meant for the process that this one replaces.
        """
        try:
            if request.assignment:
                self.close()
                self._herd = _AssignedHerd(request.assignment)
            if self._herd is None:
                return None
            reply = self._herd.collect(request.wanted, items)
        except Exception as error:
            phase: Phase = "step" if self._herd else "launch"
            cause = _for_a_node(explain(error, phase, Path(), "collector"))
            assignment = self._herd.assignment if self._herd else request.assignment
            assert assignment
            first = assignment.share.worker_ids[0]
            event = Event(EventKind.ENV_EXITED, first, 0, {}, cause=cause, outcome=Outcome.FATAL)
            reply = CollectReply(CollectResult(exits=[event]))
        reply.log_records, self._log_buffer.records = self._log_buffer.records, []
        return reply

    def close(self) -> None:
        if self._herd:
            self._herd.close()
            self._herd = None


class _AssignedHerd:
    """The simulators of one assignment, with the local collector that steps them."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        logging.getLogger("simherd").setLevel(assignment.log_level)
        with contextlib.suppress(OSError):  # Then relative paths are Ray's to resolve.
            os.chdir(assignment.working_folder)
        log_dir = assignment.own_log_dir
        simulators = launch_simulators(
            assignment.settings,
            seed=assignment.run_seed,
            seed_offset=assignment.seed_offset,
            log_dir=Path(log_dir) if log_dir and os.access(log_dir.parent, os.W_OK) else None,
            count=None if assignment.share.node_id else assignment.share.environments,
            first_worker_id=assignment.share.worker_ids[0],
        )
        self.close = simulators.herd.close
        self._collector = LocalCollector(simulators, _LONGEST_COLLECT_S)
        self._weights: defaultdict[PolicyId, dict[str, torch.Tensor]] = defaultdict(dict)
        self._new_behaviors: list[NewBehavior] = []

    def collect(
        self, wanted: Mapping[PolicyId, int] | None, items: Sequence[BroadcastItem]
    ) -> CollectReply:
        collector = self._collector
        for each in items:
            self._apply(each)
        if wanted is None:
            result = CollectResult(collector.restart_episodes())
        elif all(map(collector.has_policy_for, self._new_behaviors)):
            result = collector.collect(wanted)
            result.rollouts |= collector.take_rollouts()  # Here they would only grow stale.
            self._new_behaviors = result.new_behaviors
        else:  # This request left before the trainer had heard of them.
            result = CollectResult()
        paths = [event.cause.log_path for event in result.exits if event.cause]
        logs = {path: read_log(Path(path)) for path in paths if path}
        recordings = {}
        for event in result.exits if self.assignment.log_dir else ():
            if path := event.cause and event.cause.recording:
                with contextlib.suppress(OSError):
                    recordings[path] = Path(path).read_bytes()
                    Path(path).unlink()
        return CollectReply(result, collector.workers(), logs=logs, recordings=recordings)

    def _apply(self, item: BroadcastItem) -> None:
        if isinstance(item, NewPolicy):
            seed = item.plan.seed + self.assignment.seed_offset
            plan = item.plan._replace(seed=seed, learning_bytes=0)
            self._collector.add_policy(item.policy_id, plan)
        elif isinstance(item, NewWeights):
            weights = self._weights[item.policy_id]
            weights |= {name: torch.tensor(values) for name, values in item.changed.items()}
            self._collector.load_weights(item.policy_id, weights, item.version)
        else:
            self._collector.set_parameters(item.by_name, item.lesson)


class _LogBuffer(logging.Handler):
    """Keeps a collector's log records until they go to the trainer with the next reply."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


def _for_a_node(cause: Cause) -> Cause:
    if cause.code != "exe-not-found":
        return cause
    return replace(
        cause,
        summary=f"The build is missing on this node: {cause.summary}",
        fix=f"{cause.fix.rstrip('.')}. It must be the same on every node, as on a shared disk.",
    )
