"""Runs real herds for the tests, and players whose next launch a test dictates."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from simherd import EnvExitedError, EnvManager, EventKind, Outcome, UnityPlayer
from tests.support import free_ports, is_gone, read_jsonl, stub_reports, wait_until

STUB = [sys.executable, "-P", "-m", "unity_stub"]
NO_QUOTAS = {"max_lifetime_restarts": -1, "restarts_rate_limit_n": -1}
_TIMEOUT_S = 90

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals or a shell")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def faults(*names):
    return [word for name in names for word in ("--fault", name)]


def player(path, *args, **settings):
    settings = {"no_graphics": True, "base_port": free_ports(4)} | settings
    return UnityPlayer(path, args=list(map(str, args)), **settings)


def stub(*args, scene="balance", **settings):
    return player(f"stub:{scene}", *args, **settings)


def shell_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class CuedPlayer:
    """Each launch waits for `cue`, then becomes the stub with those arguments."""

    def __init__(self, folder):
        self._cue = folder / "cue"
        cue = shlex.quote(str(self._cue))
        body = f"""
            while [ ! -e {cue} ]; do sleep 0.02; done
            cued=$(cat {cue}); rm {cue}
            eval "exec {shlex.join(STUB)} $cued" '"$@"'
        """
        self.source = player(shell_script(folder / "cued", body))

    def cue(self, *args):
        draft = self._cue.with_suffix(".draft")
        draft.write_text(shlex.join(map(str, args)))
        draft.rename(self._cue)


class Driver:
    """A herd, and what it has said. Only the workers that a call names are answered."""

    def __init__(self, sources, log_dir, **settings):
        self.herd = EnvManager(sources, log_dir=log_dir, **settings)
        self.exits = []
        self.unanswered = {}
        self.steps = Counter()
        self.firsts = Counter()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.herd.close()

    def info(self, worker_id=0):
        return self.herd.workers[worker_id]

    def poll(self, timeout=0.02):
        for event in self.herd.poll(timeout):
            if event.kind is EventKind.STEP:
                self.unanswered[event.worker_id] = event
                self.steps[event.worker_id] += 1
                self.firsts[event.worker_id] += event.first
            else:
                self.unanswered.pop(event.worker_id, None)
                self.exits.append(event)

    def answer(self, worker_id=0):
        if event := self.unanswered.pop(worker_id, None):
            self.herd.act(event, {})

    def until(self, condition, answering=()):
        deadline = time.monotonic() + _TIMEOUT_S
        while not (result := condition()):
            assert time.monotonic() < deadline, f"stuck at {self.herd.workers}, {self.exits}"
            for worker_id in answering:
                self.answer(worker_id)
            self.poll()
        return result

    def idle(self, seconds):
        """Polls and answers nobody, for tests in which the passing of time is the point."""
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end)

    def held_step(self, worker_id=0):
        """The step that this worker is waiting to have answered."""
        return self.until(lambda: self.unanswered.get(worker_id))

    def step(self, worker_id=0, count=1):
        """The step that follows `count` answers."""
        for _ in range(count):
            self.held_step(worker_id)
            self.answer(worker_id)
        return self.held_step(worker_id)

    def next_exit(self, answering=(0,)):
        known = len(self.exits)
        return self.until(lambda: self.exits[known:], answering)[0]

    def journal(self, kind):
        records = read_jsonl(self.herd.log_dir / "events.jsonl")
        return [record for record in records if record["kind"] == kind]

    def warnings(self):
        return [record["message"] for record in self.journal("WARNING")]


def refusal(source, log_dir, **settings):
    """The cause of a failure that ends the herd with no retry, and leaves no process."""
    with Driver([source], log_dir, **settings) as run:
        worker = run.info().pid
        event = run.next_exit()
        assert event.outcome is Outcome.FATAL, event.cause
        with pytest.raises(EnvExitedError) as raised:
            run.poll()
        assert raised.value.cause == event.cause
        assert len(run.journal("ENV_EXITED")) == 1
    assert is_gone(worker)
    return event.cause


def kill_and_wait(pid):
    """Returns when its parent has collected it, and so all its sockets are closed."""
    psutil.Process(pid).kill()
    wait_until(lambda: not psutil.pid_exists(pid), f"process {pid} is collected")


def suspend(pid):
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, f"process {pid} is stopped")


@contextlib.contextmanager
def running(*command, **options):
    """A child of the test, which is killed if it outlasts the block."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def python_output(code, *args, **options):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(os.fspath, args)],
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


class OwnedProcesses(NamedTuple):
    owner: subprocess.Popen
    worker: psutil.Process
    below_owner: list[psutil.Process]


@contextlib.contextmanager
def owned_processes(folder, path, how="plain"):
    """Another process's herd, whose simulator has a child and would never leave by itself."""
    program = [sys.executable, "-P", Path(__file__).with_name("owner.py")]
    arguments = ["--report", folder, *faults("child@1", "hang@3", "hang@close")]
    logs = folder / "logs"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(*program, how, logs, free_ports(1), path, *arguments, **pipes) as owner:
        kind, *pids = owner.stdout.readline().split()
        assert kind == "STEP"
        pids += [stub_reports(folder, event)[0]["pid"] for event in ("start", "child")]
        processes = [psutil.Process(int(pid)) for pid in pids]
        try:
            yield OwnedProcesses(owner, processes[0], processes)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def wait_until_gone(processes):
    wait_until(lambda: all(is_gone(p.pid) for p in processes), f"{processes} are gone", timeout=20)
