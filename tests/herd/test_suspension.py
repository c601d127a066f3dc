"""A pause of this process uses up no time limit, and the others get time to wake after it."""

import contextlib
import subprocess
import sys
import time
import types

import psutil
import pytest

from simherd.herd import deadline, event_loop
from simherd.herd.deadline import Deadline
from tests.herd.driving import posix_only, running, suspend
from tests.support import free_ports, read_jsonl


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(event_loop, "time", clock)
    return clock


@pytest.fixture
def loop(clock):
    with contextlib.closing(event_loop.EventLoop()) as loop:
        yield loop


@pytest.fixture(params=["event loop", "deadline"])
def start_limit(request, loop):
    """Starts a limit, and gives a function that says whether it has run out."""

    def in_event_loop(seconds):
        rung = []
        loop.set_deadline(lambda: rung.append(True), seconds)
        return lambda: loop.wait(0) or rung

    def by_itself(seconds):
        limit = Deadline(seconds)
        return lambda: not limit.next_wait()

    return in_event_loop if request.param == "event loop" else by_itself


def time_until(is_over, clock, every=0.25):
    start = clock.now
    while not is_over():
        clock.now += every
    return clock.now - start


@pytest.mark.parametrize(
    ("limit", "pause", "left"), [(3, 0, 3), (60, 0.5, 59.5), (60, 3600, 59), (3, 3600, 10)]
)
def test_what_is_left_after_a_pause(start_limit, clock, limit, pause, left):
    is_over = start_limit(limit)
    clock.now += pause
    assert time_until(is_over, clock) == left


def test_a_limit_runs_out_though_the_caller_is_always_away(start_limit, clock):
    assert time_until(start_limit(3), clock, every=100) == 1100


@pytest.mark.parametrize(("limit", "left"), [(3, 10), (60, 60)])
def test_a_deadline_that_is_set_on_waking(loop, clock, limit, left):
    rung = []
    clock.now += 3600
    loop.set_deadline(lambda: rung.append(True), limit)
    assert time_until(lambda: loop.wait(0) or rung, clock) == left


def test_a_restarts_delay_passes_during_a_pause(loop, clock):
    rung = []
    loop.set_timer(lambda: rung.append(True), 60)
    clock.now += 60
    loop.wait(0)
    assert rung


_JOB = """
import sys, threading
from simherd import EnvManager, UnityPlayer
folder, port = sys.argv[1:]
player = UnityPlayer("stub:balance", base_port=int(port))
with EnvManager([player] * 2, log_dir=folder, timeout=1, start_timeout=60) as herd:
    def play(steps, goes_on=lambda: False):
        counts = [0, 0]
        while min(counts) < steps or goes_on():
            for event in herd.poll():
                herd.act(event, {})
                counts[event.worker_id] += 1
    play(3)
    print("stepping", flush=True)
    (told := threading.Thread(target=sys.stdin.readline)).start()
    play(0, told.is_alive)
    play(3)
"""


@posix_only
@pytest.mark.slow
def test_a_job_whose_processes_wake_one_by_one(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(sys.executable, "-c", _JOB, tmp_path, free_ports(2), **pipes) as job:
        assert job.stdout.readline() == "stepping\n"
        owner = psutil.Process(job.pid)
        workers = owner.children()
        simulators = [child for worker in workers for child in worker.children()]
        for process in (owner, *workers, *simulators):
            suspend(process.pid)
        for group in ([owner], workers, simulators):
            time.sleep(4)  # Longer than the 3 s that a silent worker is given.
            for process in group:
                process.resume()
        job.communicate("\n", timeout=60)
    assert job.returncode == 0
    assert [event["kind"] for event in read_jsonl(tmp_path / "events.jsonl")] == ["CONNECTED"] * 2
