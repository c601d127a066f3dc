"""The parent of the trainer. It loads no numeric library, so what kills those cannot kill it."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from simherd.cause import Cause
from simherd.checkpoints.status import TrainingStatus
from simherd.cli import exit_codes, guardian_link, signals
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence
from simherd.diagnosis.logs import read_log
from simherd.files import CONFIGURATION_FILE, LOG_FOLDER, set_aside, write_atomically
from simherd.herd import system
from simherd.herd.system.process_limit import start_thread
from simherd.herd.vitals import MemoryWatch
from simherd.training import ending

_KEPT_STDERR = 64 * 1024
_SAMPLE_S = 0.5
_DRAIN_S = 1.0
_IMPATIENCE_S = 10.0
_log = logging.getLogger(__name__)


class Guardian:
    """Runs the trainer as a child, says why it died if it does, and may resume it."""

    def __init__(self, argv: Sequence[str], auto_resume: int) -> None:
        self._argv = list(argv)
        self._resumes_left = auto_resume
        self._trainer: subprocess.Popen[bytes] | None = None
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._forced = False

    def run(self) -> int:
        """Returns the command's exit code, once the last trainer has ended."""
        signals.handle_stop_signals(self._on_signal)
        while True:
            with tempfile.TemporaryDirectory(prefix="simherd-", ignore_cleanup_errors=True) as tmp:
                notes, code = self._attempt(Path(tmp))
            if not self._will_resume(notes.cause):
                signals.ignore_stop_signals()
                return code
            self._resumes_left -= 1
            _log.info("Resuming by itself; %d more times at most.", self._resumes_left)
            # That file has the whole command line, less --force and its like, which have served.
            if notes.run and notes.has_stepped:
                kept = [word for word in self._argv if word == "--no-live-view"]
                if notes.env_path:  # Stored settings alone may start nothing inside the run.
                    kept.append(f"--env={notes.env_path}")
                self._argv = [
                    "learn",
                    str(notes.run / CONFIGURATION_FILE),
                    "--resume-if-exists",
                    *kept,
                ]

    def _will_resume(self, cause: Cause | None) -> bool:
        return bool(cause and cause.restartable and self._resumes_left and self._signal is None)

    def _attempt(self, folder: Path) -> tuple[guardian_link.TrainerNotes, int]:
        """Runs one trainer to its end, and returns its notes and the exit code."""
        command = [sys.executable, "-P", "-m", "simherd", *self._argv]
        environment = os.environ | {guardian_link.FOLDER_VARIABLE: str(folder)}
        environment[guardian_link.TERMINAL_VARIABLE] = "1" if sys.stderr.isatty() else ""
        with contextlib.ExitStack() as stack:
            with signals.stop_signals_held():
                if self._signal is not None:
                    return guardian_link.TrainerNotes(), exit_codes.after_signal(self._signal)
                trainer = self._trainer = stack.enter_context(system.ward(command, environment))
                assert trainer.stderr
                relay = _StderrRelay(trainer.stderr)
            memory = MemoryWatch(trainer.pid)
            while not relay.ended(_SAMPLE_S) and trainer.poll() is None:
                memory.sample()
            while trainer.poll() is None:  # Its stderr closes a moment before it is gone.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    trainer.wait(_SAMPLE_S)
            relay.ended(_DRAIN_S)

        notes = guardian_link.read_notes(folder)
        if notes.exit_code is not None:
            return notes, notes.exit_code
        if self._signal is not None and self._was_stopped_by_us(trainer.returncode):
            if notes.run:
                TrainingStatus(notes.run / LOG_FOLDER).record_end(signal.Signals(self._signal).name)
                _log.warning("Stopped before it could save. %s", ending.how_to_continue(notes.run))
            return notes, exit_codes.after_signal(self._signal)
        output = relay.foreign_text() + read_log(folder / guardian_link.STACK_FILE)
        notes.cause = self._report_death(trainer.returncode, output, memory, notes)
        # As a shell would have shown it without the guardian.
        code = trainer.returncode
        return notes, 128 - code if code < 0 else code or exit_codes.FAILED

    def _was_stopped_by_us(self, returncode: int) -> bool:
        return self._forced or -returncode in signals.STOP_SIGNALS or sys.platform == "win32"

    def _report_death(
        self, returncode: int, output: str, memory: MemoryWatch, notes: guardian_link.TrainerNotes
    ) -> Cause:
        run = notes.run
        evidence = Evidence(
            process="trainer",
            phase="step" if notes.has_stepped else "launch",
            symptom="exit",
            returncode=returncode,
            facts=memory.facts() | ({"on_ray": ""} if notes.is_on_ray else {}),
        )
        log = run and _keep_output(run / LOG_FOLDER / "trainer.log", output)
        evidence.logs, evidence.output = ([log], "") if log else ([], output)
        cause = diagnose(evidence)
        if run:
            ending.record_failure(run, cause)
        _log.error("%s", cause.report(ending.how_to_continue(run) if run else None))
        return cause

    def _on_signal(self, number: int) -> None:
        trainer, now = self._trainer, time.monotonic()
        if self._signal is None:
            self._signal, self._signalled_at = number, now
            # It may have got the signal itself; a second one changes nothing there. On Windows
            # the console tells every process.
            if trainer and sys.platform != "win32":
                trainer.send_signal(number)
        elif trainer and number == signal.SIGINT and now - self._signalled_at > _IMPATIENCE_S:
            self._forced = True
            trainer.kill()  # Files are replaced atomically, so even this tears none.


class _StderrRelay:
    """Passes the trainer's stderr on as it comes, and keeps its end."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._tail = b""
        self._thread = start_thread(lambda: self._relay(pipe))

    def ended(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def foreign_text(self) -> str:
        """Returns the kept lines that the trainer's logger did not write, such as a library's."""
        lines = self._tail.decode(errors="replace").split("\n")
        return "".join(
            f"{line}\n" for line in lines if line and guardian_link.OWN_LINE_MARK not in line
        )

    def _relay(self, pipe: IO[bytes]) -> None:
        mark = guardian_link.OWN_LINE_MARK.encode()
        with pipe:
            while chunk := pipe.read(1 << 16):
                self._tail = (self._tail + chunk)[-_KEPT_STDERR:]
                with contextlib.suppress(OSError, ValueError, AttributeError):  # It may be closed.
                    sys.stderr.buffer.write(chunk.replace(mark, b""))
                    sys.stderr.buffer.flush()


def _keep_output(path: Path, output: str) -> Path | None:
    try:
        if path.exists():
            set_aside(path)
        write_atomically(path, output.encode(errors="replace"))
    except OSError:
        return None
    return path
