"""What may happen to a run without costing it any simulator."""

import contextlib
import signal
import socket
import struct
import time

from benchmarks.trainers import Run

_TRAINERS_HEAD_START_S = 0.5
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PING = struct.pack(">IBI", 8 << 8 | 6, 0, 0) + bytes(8)
_MEGABYTES_OF_PINGS = 32


def suspend_and_wake(run: Run, seconds: float) -> None:
    """As a job scheduler does. The guardian and the trainer wake before their workers."""
    trainer, job = run.process.children()[0], run.tree()
    early = [process for process in job if process.pid in (run.process.pid, trainer.pid)]
    for process in job:
        process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    for process in early:
        process.send_signal(signal.SIGCONT)
    time.sleep(_TRAINERS_HEAD_START_S)
    for process in job:
        process.send_signal(signal.SIGCONT)


def ping_without_reading(run: Run) -> None:
    """A second client on the port of one of the run's own workers, which may cut it off."""
    port = run.events("CONNECTED")[-1]["port"]
    with socket.create_connection(("127.0.0.1", port), 5) as stray, contextlib.suppress(OSError):
        stray.sendall(_PREFACE)
        for _ in range(_MEGABYTES_OF_PINGS):
            stray.sendall(_PING * ((1 << 20) // len(_PING)))
