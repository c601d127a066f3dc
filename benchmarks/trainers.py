"""Runs either trainer on the same stub and YAML, and owns the processes that this starts."""

import contextlib
import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
from ruamel.yaml import YAML

from benchmarks.records import Record, RecordFollower
from tests.support import free_ports, is_gone

CONFIGS = Path(__file__).resolve().parent.parent / "config"
_SCRIPTS = Path(sysconfig.get_path("scripts"))
STUB = _SCRIPTS / "unity-stub"
ENDLESS = 10**9
"""A max_steps for runs that the benchmark ends itself."""
_RUN_ID = "benchmark"
_POLL_S = 0.05
_LINES_SHOWN = 25

Result = TypeVar("Result")


class Trainer(NamedTuple):
    """The command that starts a trainer."""

    name: str
    program: Path
    arguments: tuple[str, ...] = ()
    prefix_in: Callable[[Path], Sequence[str]] = lambda folder: ()
    """A command that runs it on another machine, in that folder."""
    device: str = "cpu"


SIMHERD = Trainer("simherd", _SCRIPTS / "simherd", ("learn",))
PEER_NAME = "mlagents-learn"


def official_trainer(peers: Path) -> Trainer:
    return Trainer(PEER_NAME, peers.absolute() / "mlagents" / "bin" / PEER_NAME)


def read_config(path: Path, max_steps: int | None = None) -> dict[str, Any]:
    config: dict[str, Any] = YAML(typ="safe").load(path)
    if max_steps is not None:
        for behavior in config["behaviors"].values():
            behavior["max_steps"] = max_steps
    return config


class Line(NamedTuple):
    """One line that a trainer printed, and when."""

    time: float
    text: str


class RunError(Exception):
    """A run did not get as far as the benchmark needed."""


class Run:
    """A trainer's process, with what it prints and what its simulators report."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.folder = folder
        self.results = folder / "results" / _RUN_ID
        self.lines: list[Line] = []
        self._reports = RecordFollower(folder / "reports", "*.jsonl", "event")
        self._events = RecordFollower(self.results / "run_logs", "events.jsonl", "kind")
        # A shell's background job ignores Ctrl-C, and would hand that down to the trainer.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.started = time.time()
        self.process = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.process.rlimit(psutil.RLIMIT_CORE, (0, 0))  # Planned crashes leave no core files.
        self._ever_in_tree: set[psutil.Process] = set()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def reports(self, event: str) -> list[Record]:
        """One kind of the stub's records, from all simulators. `source` is the simulator's pid."""
        return self._reports.read(event)

    def events(self, kind: str) -> list[Record]:
        """One kind of the lines in simherd's events.jsonl."""
        return self._events.read(kind)

    def seconds_by_timer(self) -> dict[str, float]:
        """The totals in simherd's timers.json, once the run has ended."""
        timers = json.loads((self.results / "run_logs" / "timers.json").read_text())["children"]
        return {name: timer["total"] for name, timer in timers.items()}

    def steps_by_simulator(self) -> dict[int, int]:
        """Agent steps so far, by pid, of each simulator that has stepped."""
        latest = {int(r["source"]): r["agent_steps"] for r in self.reports("progress")}
        return {pid: steps for pid, steps in latest.items() if steps}

    def agent_steps(self) -> int:
        return sum(self.steps_by_simulator().values())

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def tree(self) -> list[psutil.Process]:
        """The trainer and its living descendants. They are remembered, to find orphans by."""
        try:
            family = [psutil.Process(self.process.pid), *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []
        self._ever_in_tree.update(family)
        return [process for process in family if not is_gone(process.pid)]

    def member(self, pid: int) -> psutil.Process:
        """The only way to a process that is to be signalled, so that none but ours ever is."""
        for process in self.tree():
            if process.pid == pid:
                return process
        raise self.error(f"process {pid} is not in the run's tree")

    def watch(self, condition: Callable[[], Result], seconds: float) -> Result:
        """The condition's first true result, or its last when the time or the trainer ends."""
        deadline = time.monotonic() + seconds
        while True:
            is_over = self.has_ended() or time.monotonic() > deadline
            if (result := condition()) or is_over:
                return result
            time.sleep(_POLL_S)

    def require(self, condition: Callable[[], Result], what: str, seconds: float = 180) -> Result:
        if not (result := self.watch(condition, seconds)):
            raise self.error(f"gave up waiting until {what}")
        return result

    def require_stepping(self, simulators: int) -> None:
        self.require(lambda: len(self.steps_by_simulator()) >= simulators, "all have stepped")
        self.tree()

    def error(self, what: str) -> RunError:
        state = f"ended with {self.process.returncode}" if self.has_ended() else "is running"
        last = "\n".join(line.text for line in self.lines[-_LINES_SHOWN:])
        return RunError(f"{what}. The trainer {state}, and last printed:\n{last}")

    def interrupt(self, seconds: float = 60) -> int | None:
        """Ctrl-C, as a terminal sends it. Returns the exit code, or None if it did not end."""
        self.tree()
        if not self.has_ended():
            os.killpg(self.process.pid, signal.SIGINT)
        self.watch(self.has_ended, seconds)
        return self.process.returncode

    def survivors(self, grace_s: float) -> list[psutil.Process]:
        """Those ever seen in the tree that are still there after `grace_s`."""
        deadline = time.monotonic() + grace_s
        while True:
            living = [p for p in self._ever_in_tree if p.is_running() and not is_gone(p.pid)]
            if not living or time.monotonic() >= deadline:
                return living
            time.sleep(_POLL_S)

    def close(self) -> None:
        self.tree()
        for process in self.survivors(grace_s=0):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self.survivors(grace_s=5)
        self._listener.join(5)

    def _listen(self) -> None:
        with self.process.stdout as output:
            for line in output:
                self.lines.append(Line(time.time(), line.decode(errors="replace").rstrip()))


@contextlib.contextmanager
def training(
    trainer: Trainer,
    config: dict[str, Any],
    *,
    simulators: int | str,
    seed: int = 1,
    env: Path | str = STUB,
    flags: Sequence[str] = (),
    stub_flags: Sequence[str] = (),
) -> Iterator[Run]:
    """Both trainers get the same command line. Nothing of the run outlasts the block."""
    with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        YAML(typ="safe").dump(config, folder / "config.yaml")
        options = {
            "--run-id": _RUN_ID,
            "--env": env,
            "--num-envs": simulators,
            "--seed": seed,
            "--base-port": free_ports(simulators if isinstance(simulators, int) else 64),
            "--torch-device": trainer.device,
        }
        command = [*trainer.prefix_in(folder), trainer.program, *trainer.arguments, "config.yaml"]
        command += [f"{flag}={value}" for flag, value in options.items()]
        command += ["--no-graphics", *flags]
        command += ["--env-args", "--report", folder / "reports", *stub_flags]
        with contextlib.closing(Run([str(part) for part in command], folder)) as run:
            yield run
