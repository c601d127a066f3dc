"""What a user sees when one fault strikes a run of either trainer. A part of `failures`."""

import contextlib
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.trainers import CONFIGS, ENDLESS, STUB, Line, Run, Trainer, read_config, training

SIMULATORS = 2
TIMEOUT_WAIT_S = 10
_FAULT_STEP = 300
_ORPHAN_GRACE_S = 5.0
_ALARM = re.compile(r"\[(WARNING|ERROR)\]|^[\w.]*(Error|Exception)\b")
_LOG_LEVEL = re.compile(r"^\[[A-Z]+\] ")


def _stub(folder: Path) -> Path:
    return STUB


def _nothing_there(folder: Path) -> Path:
    return folder / "NoSuchGame"


def _player_without_its_library(folder: Path) -> Path:
    """A real executable, linked against a library that is then deleted."""
    player, library = folder / "Game.x86_64", folder / "libphysics.so"
    for source, flags in (
        ("int simulate(void) { return 0; }", ["-shared", "-fPIC", "-o", library]),
        ("int simulate(void); int main(void) { return simulate(); }", ["-o", player, "-lphysics"]),
    ):
        compiler = ["cc", "-x", "c", "-", f"-L{folder}", *flags]
        subprocess.run(compiler, input=source, text=True, check=True)
    library.unlink()
    return player


class Fault(NamedTuple):
    """One fault that both trainers are given."""

    cause: str
    """A pattern that only a message which names the real cause matches."""
    survivable: bool
    by_the_stub: str | None = None
    from_outside: tuple[int, signal.Signals] | None = None
    """How many parents up from a simulator, and what is sent there."""
    player: Callable[[Path], Path] = _stub


FAULTS = {
    "simulator-sigsegv": Fault("SIGSEGV", True, by_the_stub="signal:SIGSEGV"),
    "simulator-sigkill": Fault("SIGKILL", True, from_outside=(0, signal.SIGKILL)),
    "worker-sigkill": Fault("SIGKILL", True, from_outside=(1, signal.SIGKILL)),
    "hang": Fault("sent nothing for|took too long to respond", True, by_the_stub="hang"),
    "nan-observation": Fault(r"(?i)\bnan\b", False, by_the_stub="nan-obs"),
    "missing-library": Fault(r"libphysics\.so", False, player=_player_without_its_library),
    "wrong-path": Fault("is no player|does not match any environ", False, player=_nothing_there),
    "trainer-abort": Fault("SIGABRT", False, from_outside=(2, signal.SIGABRT)),
}


class Outcome(NamedTuple):
    """What one trainer said and did about a fault."""

    told_after_s: float | None
    """None if nothing was said for as long as we waited."""
    named: bool
    stepping: int
    """Simulators that were being stepped afterwards."""
    had_to_be_killed: bool
    """The trainer did not end on Ctrl-C."""
    orphans: int
    line: str


def can_stage(fault: Fault) -> bool:
    return fault.player is not _player_without_its_library or shutil.which("cc") is not None


def observe(trainer: Trainer, fault: Fault, patience_s: float) -> Outcome:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        planned = [
            "--fault",
            f"{fault.by_the_stub}@{_FAULT_STEP}",
            "--fault-once",
            f"{folder}/once",
        ]
        run = stack.enter_context(
            training(
                trainer,
                read_config(CONFIGS / "ppo" / "balance.yaml", ENDLESS),
                simulators=SIMULATORS,
                env=fault.player(folder),
                flags=[f"--timeout-wait={TIMEOUT_WAIT_S}"],
                stub_flags=planned if fault.by_the_stub else [],
            )
        )
        struck = _strike(run, fault)

        def said(pattern: str | re.Pattern[str]) -> list[Line]:
            return [
                line for line in run.lines if line.time >= struck and re.search(pattern, line.text)
            ]

        run.watch(lambda: run.tree() and said(_ALARM), patience_s)
        stepping = _count_stepping(run, patience_s)
        # What Ctrl-C shakes loose was not told to a user who is still waiting.
        until = float("inf") if run.has_ended() else time.time()
        had_to_be_killed = run.interrupt(patience_s) is None
        if had_to_be_killed:
            run.process.kill()
        orphans = len(run.survivors(_ORPHAN_GRACE_S))
        run.close()  # Reads the last of the output.
        alarms, naming = ([s for s in said(p) if s.time < until] for p in (_ALARM, fault.cause))
        telling = [line for line in naming if line in alarms] or naming or alarms
        return Outcome(
            told_after_s=min((line.time - struck for line in alarms + naming), default=None),
            named=bool(naming),
            stepping=stepping,
            had_to_be_killed=had_to_be_killed,
            orphans=orphans,
            line=_without_paths(telling[0].text, folder, run.folder) if telling else "",
        )


def _strike(run: Run, fault: Fault) -> float:
    """Returns the time of the fault. For one that prevents the start, that of the command."""
    if fault.by_the_stub:
        (record,) = run.require(lambda: run.tree() and run.reports("fault"), "the stub has failed")
        return float(record["time"])
    if fault.from_outside:
        run.require_stepping(SIMULATORS)
        run.require(
            lambda: any(r["exchanges"] >= _FAULT_STEP for r in run.reports("progress")),
            "training is under way",
        )
        generations, number = fault.from_outside
        victim = run.member(min(run.steps_by_simulator()))
        for _ in range(generations):
            victim = run.member(victim.ppid())
        struck = time.time()
        victim.send_signal(number)
        return struck
    return run.started


def _count_stepping(run: Run, patience_s: float) -> int:
    since = time.time()

    def stepping() -> int:
        living = {str(process.pid) for process in run.tree()}
        # A simulator that is on its way out may still write a record or two.
        sources = [r["source"] for r in run.reports("progress") if r["time"] > since]
        return sum(sources.count(pid) > 2 for pid in living)

    run.watch(lambda: stepping() == SIMULATORS, patience_s)
    return stepping()


def _without_paths(text: str, *folders: Path) -> str:
    for folder in folders:
        text = text.replace(f"{folder}/", "")
    return _LOG_LEVEL.sub("", text).strip()
