"""What runs on a node: a `LocalCollector` that takes its orders through Ray."""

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
from simherd.cluster.messages import Assignment, Delivery, Greeting, News, Orders, Seating, Weights
from simherd.diagnosis.logs import read_log
from simherd.herd.events import Event, EventKind, Outcome
from simherd.side_channels import StatsSideChannel
from simherd.training.collector import Harvest, Newcomer, Seat
from simherd.training.ending import explain
from simherd.training.local_collector import LocalCollector
from simherd.training.parameters import Parameters
from simherd.training.simulators import launch_herd
from simherd.version import __version__

_LONGEST_COLLECT_S = 0.25
"""New weights wait for the calls before them, and so may the trainer."""


class Collector:
    """Ray runs its calls in order, on one thread."""

    def __init__(self) -> None:
        self._herd: _Herd | None = None
        self._said = _Said()
        hide_token_from_children()
        torch.set_num_threads(1)
        logger = logging.getLogger("simherd")
        logger.handlers, logger.propagate = [self._said], False

    def greet(self) -> Greeting:
        host = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return Greeting(__version__, host, ray.get_runtime_context().get_node_id(), os.getpid())

    def collect(self, orders: Orders, *news: News) -> Delivery | None:
        """None if the orders were meant for a process before this one."""
        try:
            if orders.assignment:
                self.close()
                self._herd = _Herd(orders.assignment)
            if self._herd is None:
                return None
            delivery = self._herd.collect(orders.wanted, news)
        except Exception as error:
            phase: Phase = "step" if self._herd else "launch"
            cause = _for_a_node(explain(error, phase, Path(), "collector"))
            assignment = self._herd.assignment if self._herd else orders.assignment
            assert assignment
            first = assignment.share.worker_ids[0]
            event = Event(EventKind.ENV_EXITED, first, 0, {}, cause=cause, outcome=Outcome.FATAL)
            delivery = Delivery(Harvest(exits=[event]))
        delivery.said, self._said.records = self._said.records, []
        return delivery

    def close(self) -> None:
        if self._herd:
            self._herd.close()
            self._herd = None


class _Herd:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        logging.getLogger("simherd").setLevel(assignment.log_level)
        with contextlib.suppress(OSError):  # Then relative paths are Ray's to resolve.
            os.chdir(assignment.working_folder)
        settings, share, seed = assignment.settings, assignment.share, assignment.run_seed
        stats = [StatsSideChannel() for _ in range(share.environments)]
        parameters = Parameters(settings, seed)
        own = assignment.own_log_dir
        log_dir = Path(own) if own and os.access(own.parent, os.W_OK) else None
        seed += assignment.seed_offset
        herd = launch_herd(settings, seed, log_dir, stats, parameters, share.worker_ids[0])
        self.close = herd.close
        self._collector = LocalCollector(herd, stats, parameters, _LONGEST_COLLECT_S)
        self._weights: defaultdict[Seat, dict[str, torch.Tensor]] = defaultdict(dict)
        self._newcomers: list[Newcomer] = []

    def collect(self, wanted: Mapping[Seat, int] | None, news: Sequence[News]) -> Delivery:
        collector = self._collector
        for each in news:
            self._apply(each)
        if wanted is None:
            harvest = Harvest(collector.restart_episodes())
        elif all(map(collector.has_seat, self._newcomers)):
            harvest = collector.collect(wanted)
            harvest.rollouts |= collector.take_rollouts()  # Here they would only grow stale.
            self._newcomers = harvest.newcomers
        else:  # These orders left before the trainer had heard of them.
            harvest = Harvest()
        paths = [event.cause.log_path for event in harvest.exits if event.cause]
        logs = {path: read_log(Path(path)) for path in paths if path}
        return Delivery(harvest, collector.workers(), logs=logs)

    def _apply(self, news: News) -> None:
        if isinstance(news, Seating):
            seed = news.plan.seed + self.assignment.seed_offset
            self._collector.add_seat(news.seat, news.plan._replace(seed=seed))
        elif isinstance(news, Weights):
            weights = self._weights[news.seat]
            weights |= {name: torch.tensor(values) for name, values in news.changed.items()}
            self._collector.load_weights(news.seat, weights, news.version)
        else:
            self._collector.set_parameters(news.by_name)


class _Said(logging.Handler):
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
