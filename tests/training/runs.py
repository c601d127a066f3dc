"""Small runs on the stub, in this process or as the command."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import torch

from simherd.api import run_training
from simherd.settings.flags import add_flags, settings_from_flags
from simherd.training.stop import Stop
from simherd.training.watchers import Watchers
from tests.support import free_ports, is_gone, read_jsonl, wait_until

FOREVER = 10**9
CONFIGS = Path(__file__).parents[2] / "config" / "ppo"
_DEVICE = os.environ.get("SIMHERD_TEST_DEVICE")
ON_DEVICE = ["--torch-device", _DEVICE] if _DEVICE else []
"""Networks as small as the tests' go to a card only when it is named."""


class Project:
    """A working folder with a config, whose default behavior settings are tiny."""

    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results"
        self.run = self.results / "ppo"
        self.config = folder / "config.yaml"
        self.reports = folder / "reports"
        self.configure()

    def configure(self, top=None, name="3DBall", **behavior):
        tiny = {
            "trainer_type": "ppo",
            "max_steps": 1000,
            "summary_freq": 250,
            "time_horizon": 8,
            "hyperparameters": {"buffer_size": 200, "batch_size": 64},
            "network_settings": {"hidden_units": 8, "normalize": True},
        }
        for key, value in behavior.items():
            tiny[key] = tiny.get(key, {}) | value if isinstance(value, dict) else value
        content = {"behaviors": {name: tiny}} if name else {"default_settings": tiny}
        self.config.write_text(json.dumps(content | (top or {}), indent=1))

    def arguments(self, *flags, scene="balance", stub=()):
        words = [self.config, "--results-dir", self.results, *ON_DEVICE, *flags]
        if scene:
            words += ["--env", f"stub:{scene}", "--base-port", free_ports(4), "--no-graphics"]
            words += ["--env-args", "--report", self.reports, *stub]
        return [str(word) for word in words]

    def train(self, *flags, until=None, **options):
        """In this process. `until` is a condition on which it is asked to stop."""
        stop = Stop()
        done = threading.Event()

        def watch():
            wait_until(lambda: done.is_set() or until(), "the run may stop")
            stop.request("test")

        if until:
            threading.Thread(target=watch, daemon=True).start()
        try:
            return run_training(settings_of(self.arguments(*flags, **options)), stop, Watchers())
        finally:
            done.set()

    @contextlib.contextmanager
    def command(self, *flags, environment=None, prefix=(), name="learn", **options):
        """`simherd learn` in a session of its own. Nothing of it may be left afterwards."""
        words = [*prefix, sys.executable, "-m", "simherd", name]
        command = Command(words + self.arguments(*flags, **options), self.folder, environment)
        try:
            yield command
            for process in command.seen:
                wait_until(lambda pid=process.pid: is_gone(pid), f"{process} is gone")
        finally:
            command.kill_all()

    def checkpoint(self, behavior="3DBall", run=None, file="checkpoint.pt"):
        return torch.load((run or self.run) / behavior / file, weights_only=True)

    def status(self):
        return json.loads((self.run / "run_logs" / "training_status.json").read_text())

    def exits(self):
        events = read_jsonl(self.run / "run_logs" / "events.jsonl")
        return [event for event in events if event["kind"] == "ENV_EXITED"]


class Command:
    def __init__(self, words, folder, environment=None):
        self._out, self._err = folder / "stdout.txt", folder / "stderr.txt"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                words,
                cwd=folder,
                env=os.environ | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # Under nohup, this process ignores it, and would hand that down.
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            )
        self.seen = set()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def trainer(self):
        (child,) = self.process.children()
        return child

    def wait_for(self, text, times=1):
        def is_said():
            has_ended = self.process.poll() is not None
            said = (self.stdout + self.stderr).count(text) >= times
            assert said or not has_ended, f"ended without {text!r}:\n{self.stdout}{self.stderr}"
            return said

        wait_until(is_said, f"it says {text!r}")
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen.update(self.process.children(recursive=True))

    def finish(self):
        wait_until(lambda: self.process.poll() is not None, "the command ends")
        return self.process.poll()

    def kill_all(self):
        for process in (self.process, *self.seen):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def parsed_flags(arguments):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return parser.parse_args(arguments)


def settings_of(arguments):
    return settings_from_flags(parsed_flags(arguments)).settings


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
