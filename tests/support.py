"""Helpers for tests that use real processes and sockets."""

import contextlib
import json
import os
import random
import socket
import time

import psutil

# Below the ports that systems hand out by themselves, and apart for each xdist worker.
_FIRST_PORT = 12000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
_ports = random.Random(os.getpid())


def free_ports(count):
    """The first of `count` consecutive ports that nobody holds."""
    while True:
        first = _FIRST_PORT + _ports.randrange(2000 - count)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def wait_until(condition, what, timeout=60):
    """The condition's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_jsonl(path):
    """The whole lines of a file that may be missing or still growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def stub_reports(folder, event):
    """All records of one kind from `unity-stub --report folder`, oldest first."""
    records = [record for path in folder.glob("*.jsonl") for record in read_jsonl(path)]
    return sorted((r for r in records if r["event"] == event), key=lambda r: r["time"])
