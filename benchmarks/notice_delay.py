"""The time from a death to its ENV_EXITED event, in a polling EnvManager. A part of `failures`."""

import os
import random
import signal
import tempfile
import threading
import time
from typing import Literal

from benchmarks.trainers import STUB
from simherd import EnvManager, Event, EventKind, UnityPlayer
from simherd.side_channels import StatsSideChannel
from tests.support import free_ports

_SIMULATORS = 2
_LATEST_KILL_S = 0.2
_PATIENCE_S = 60


def measure_delays(process: Literal["simulator", "worker"], kills: int) -> list[float]:
    """Seconds. Each kill comes from another thread, at a random instant while all are stepping."""
    player = UnityPlayer(STUB, no_graphics=True, base_port=free_ports(_SIMULATORS))
    chance = random.Random(0)
    killed_at: list[float] = []

    def kill(pid: int) -> None:
        killed_at.append(time.perf_counter())
        os.kill(pid, signal.SIGKILL)

    delays = []
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as logs,
        EnvManager(
            [player] * _SIMULATORS,
            side_channels=[StatsSideChannel()],
            max_lifetime_restarts=-1,
            restarts_rate_limit_n=-1,
            log_dir=logs,
        ) as herd,
    ):
        for turn in range(kills):
            _step_until_all_run(herd)
            victim = herd.workers[turn % _SIMULATORS]
            pid = victim.simulator_pid if process == "simulator" else victim.pid
            threading.Timer(chance.uniform(0, _LATEST_KILL_S), kill, [pid]).start()
            event, noticed_at = _step_until_exit(herd)
            cause = event.cause
            expected = (victim.worker_id, process, "SIGKILL")
            if not cause or (event.worker_id, cause.process, cause.signal) != expected:
                raise RuntimeError(f"Killed the {process} of worker {victim.worker_id}: {cause}")
            delays.append(noticed_at - killed_at[turn])
    return delays


def _step(herd: EnvManager, deadline: float) -> tuple[list[Event], float]:
    """The exits among the next events, and when `poll` returned them."""
    if time.monotonic() > deadline:
        raise TimeoutError(f"The herd is stuck: {herd.workers}")
    events = herd.poll(_PATIENCE_S)
    returned_at = time.perf_counter()
    for event in events:
        if event.kind is EventKind.STEP:
            herd.act(event, {})
    return [event for event in events if event.kind is EventKind.ENV_EXITED], returned_at


def _step_until_all_run(herd: EnvManager) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while any(worker.phase != "step" for worker in herd.workers):
        exits, _ = _step(herd, deadline)
        if exits:
            raise RuntimeError(f"A failure that was not planned: {exits[0].cause}")


def _step_until_exit(herd: EnvManager) -> tuple[Event, float]:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        exits, returned_at = _step(herd, deadline)
        if exits:
            return exits[0], returned_at
