"""Carries out the faults of a chaos run in a live `simherd learn`."""

import contextlib
import itertools
import random
import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from benchmarks.chaos_plan import MID_MESSAGE, Fault
from benchmarks.records import Record
from benchmarks.trainers import STUB, Run
from tests.support import is_gone, wait_until

_STALL_S = 120
_POLL_S = 0.05
_TICKET_FLAG = "--chaos-ticket"  # Like Unity, the stub ignores what it does not know.

# Takes the first ticket in its worker's queue, if there is one. `exec` keeps the pid.
_PLAYER = r"""#!/bin/sh
worker=$(echo "$*" | sed 's/.*Player-\([0-9]*\)\.log.*/\1/')
set -- "$@" $(
    for ticket in {queues}/"$worker"-*; do
        [ -f "$ticket" ] && cat "$ticket" && rm "$ticket"
        break
    done
)
exec {stub} "$@"
"""


def write_player(folder: Path) -> Path:
    """A stub for `--env` that takes its faults from an `Injector` on the same folder."""
    player = folder / "player"
    player.write_text(_PLAYER.format(queues=shlex.quote(str(folder)), stub=shlex.quote(str(STUB))))
    player.chmod(0o755)
    return player


class Injector:
    """Causes the planned faults in a run's own processes, and records them."""

    def __init__(self, run: Run, folder: Path, workers: int, seed: int) -> None:
        self.injected: dict[tuple[int, int], Fault] = {}
        """By worker id and generation."""
        self._run = run
        self._folder = folder
        self._workers = workers
        self._chance = random.Random(seed)

    def carry_out(self, bursts: Iterable[list[Fault]], at_once: int) -> None:
        """Returns when all have struck, and every worker is stepping again."""
        queue = deque(bursts)
        under_way: dict[int, Iterator[None]] = {}
        while queue or under_way:
            spared = [worker for worker in range(self._workers) if worker not in under_way]
            if queue and spared and len(under_way) < at_once:
                worker = self._chance.choice(spared)
                under_way[worker] = self._burst(worker, queue.popleft())
            for worker, burst in list(under_way.items()):
                try:
                    next(burst)
                except StopIteration:
                    del under_way[worker]
            time.sleep(_POLL_S)

    def _burst(self, worker: int, faults: list[Fault]) -> Iterator[None]:
        """Yields whenever it has to wait, so that bursts can overlap."""
        yield from self._until(lambda: self._stepping(worker), f"worker {worker} steps")
        connected = self._latest_connection(worker)
        first = connected["generation"]
        tickets = {f"{worker}-{first + n:06}": fault for n, fault in enumerate(faults) if n}
        for ticket, fault in tickets.items():
            (self._folder / ticket).write_text(f"{fault.stub_flags} {_TICKET_FLAG} {ticket}")
        self.injected |= {(worker, first + n): fault for n, fault in enumerate(faults)}

        self._strike(faults[0], connected)
        for ticket, fault in tickets.items():
            if fault.target == "worker":
                yield from self._strike_held_worker(fault, ticket)
        yield from self._until(
            lambda: self._stepping(worker, first + len(faults)),
            f"worker {worker} is back after {', '.join(map(str, faults))}",
        )

    def _strike(self, fault: Fault, connected: Record) -> None:
        target, other = (self._run.member(connected[key]) for key in ("pid", "simulator_pid"))
        if fault.target == "simulator":
            target, other = other, target
        if fault.moment != MID_MESSAGE:
            target.send_signal(signal.Signals[fault.what])
            return
        other.suspend()
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED, "the other end has stopped")
        target.send_signal(signal.Signals[fault.what])
        wait_until(lambda: is_gone(target.pid), f"{fault} has ended it")
        with contextlib.suppress(psutil.NoSuchProcess):  # A simulator goes with its worker.
            other.resume()

    def _strike_held_worker(self, fault: Fault, ticket: str) -> Iterator[None]:
        def holding_workers() -> list[int]:
            faults, starts = self._run.reports("fault"), self._run.reports("start")
            return [  # By time too, since a long run sees process ids twice.
                start["ppid"]
                for start in starts
                if ticket in start["argv"]
                if any(f["source"] == start["source"] and f["time"] > start["time"] for f in faults)
            ]

        yield from self._until(holding_workers, f"the simulator is ready for {fault}")
        self._run.member(holding_workers()[0]).send_signal(signal.Signals[fault.what])

    def _latest_connection(self, worker: int) -> Record:
        return [e for e in self._run.events("CONNECTED") if e["worker_id"] == worker][-1]

    def _stepping(self, worker: int, least_generation: int = 0) -> bool:
        connected = self._latest_connection(worker)
        if connected["generation"] < least_generation or is_gone(connected["simulator_pid"]):
            return False
        # A second exchange shows that the first step has reached the trainer.
        source = str(connected["simulator_pid"])
        progress = reversed(self._run.reports("progress"))
        since = itertools.takewhile(lambda r: r["time"] > connected["time"], progress)
        return any(r["source"] == source and r["exchanges"] > 1 for r in since)

    def _until(self, condition: Callable[[], object], what: str) -> Iterator[None]:
        deadline = time.monotonic() + _STALL_S
        while not condition():
            if self._run.has_ended() or time.monotonic() > deadline:
                raise self._run.error(f"gave up waiting until {what}")
            yield
