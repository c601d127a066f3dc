"""Every way of ending, in every phase, is one event with the right cause and costs one worker."""

import json
import os
import pickle
import signal
from pathlib import Path

import pytest

from simherd import Cause, Outcome
from tests.herd.driving import (
    NO_QUOTAS,
    CuedPlayer,
    Driver,
    faults,
    kill_and_wait,
    linux_only,
    posix_only,
    stub,
    suspend,
)
from tests.support import is_gone, wait_until

pytestmark = posix_only

VICTIM, BYSTANDER = 0, 1
MOMENTS = {"launch": "launch", "handshake": "handshake", "reset": "reset", "step": "3"}


class Arena:
    """A victim that has run before and awaits its next cue, beside a worker that must not mind."""

    def __init__(self, folder, **settings):
        self._player = CuedPlayer(folder)
        self.run = Driver([self._player.source, stub()], folder / "logs", **NO_QUOTAS, **settings)

    def warm_up(self):
        self.run.held_step(BYSTANDER)
        self._bystander = self.run.info(BYSTANDER)
        self.launch("quit@2")
        self.cause()

    def launch(self, *fault_names):
        self.run.until(lambda: self.run.info().simulator_pid)
        self.victim = self.run.info()
        self.run.exits.clear()
        if fault_names:
            self._player.cue(*faults(*fault_names))

    def hold_in(self, phase):
        """Launches a victim that gets no further."""
        self.launch(*([] if phase == "launch" else [f"hang@{MOMENTS[phase]}"]))
        if phase == "step":
            self.run.step()
        else:
            self.run.until(lambda: self.run.info().phase == phase)

    def cause(self):
        """Of the victim's end, after checking all that must hold for any end."""
        run, victim = self.run, self.victim
        run.until(lambda: run.exits, answering=[VICTIM])
        run.until(lambda: run.info().simulator_pid)
        run.step(BYSTANDER)

        (event,) = run.exits
        assert (event.worker_id, event.generation) == (VICTIM, victim.generation)
        assert event.outcome is Outcome.RESTARTING
        assert run.info().generation == victim.generation + 1
        records = [r for r in run.journal("ENV_EXITED") if r["generation"] == victim.generation]
        assert [Cause.from_dict(record["cause"]) for record in records] == [event.cause]
        assert pickle.loads(pickle.dumps(event.cause)) == event.cause
        assert Cause.from_dict(json.loads(json.dumps(event.cause.to_dict()))) == event.cause
        assert run.info(BYSTANDER) == self._bystander
        assert run.firsts[BYSTANDER] == 1
        wait_until(lambda: is_gone(victim.pid) and is_gone(victim.simulator_pid), "both are gone")
        return event.cause


def _arena(tmp_path_factory, **settings):
    arena = Arena(tmp_path_factory.mktemp("arena"), **settings)
    with arena.run:
        arena.warm_up()
        yield arena


@pytest.fixture(scope="class")
def arena(tmp_path_factory):
    yield from _arena(tmp_path_factory)


@pytest.fixture(scope="class")
def impatient(tmp_path_factory):
    yield from _arena(tmp_path_factory, timeout=1.5, start_timeout=60)


class TestEndings:
    @pytest.mark.parametrize("phase", MOMENTS)
    @pytest.mark.parametrize(
        ("fault", "code", "signal_name", "exit_code"),
        [
            ("signal:SIGSEGV", "sim-crash", "SIGSEGV", None),
            ("exit:7", "sim-exit", None, 7),
            ("quit", "sim-quit", None, 0),
        ],
    )
    def test_simulator(self, arena, phase, fault, code, signal_name, exit_code):
        arena.launch(f"{fault}@{MOMENTS[phase]}")
        cause = arena.cause()
        assert (cause.code, cause.process, cause.phase) == (code, "simulator", phase)
        assert (cause.signal, cause.exit_code) == (signal_name, exit_code)

    @pytest.mark.parametrize("phase", MOMENTS)
    def test_killed_worker(self, arena, phase):
        arena.hold_in(phase)
        kill_and_wait(arena.victim.pid)
        cause = arena.cause()
        assert (cause.code, cause.process, cause.phase) == ("worker-died", "worker", phase)
        assert cause.signal == "SIGKILL"
        if phase == "launch":
            assert cause.transport_error.startswith("EOFError")
        if phase == "step":  # Its last step is answered after its death.
            assert cause.transport_error.startswith("BrokenPipeError")

    @linux_only
    def test_worker_that_dies_with_unread_actions_resets_the_connection(self, arena):
        arena.hold_in("step")
        suspend(arena.victim.pid)
        arena.run.answer()
        kill_and_wait(arena.victim.pid)
        cause = arena.cause()
        assert (cause.code, cause.signal) == ("worker-died", "SIGKILL")
        assert cause.transport_error.startswith("ConnectionResetError")

    def test_simulator_killed_while_its_step_is_unanswered(self, arena):
        arena.hold_in("step")
        stale = arena.run.held_step()
        os.kill(arena.victim.simulator_pid, signal.SIGTERM)
        arena.run.until(lambda: arena.run.exits)
        arena.run.herd.act(stale, {})
        cause = arena.cause()
        assert (cause.code, cause.phase, cause.signal) == ("sim-killed", "step", "SIGTERM")

    def test_both_killed_at_once(self, arena):
        arena.hold_in("step")
        os.kill(arena.victim.simulator_pid, signal.SIGKILL)
        os.kill(arena.victim.pid, signal.SIGKILL)
        cause = arena.cause()
        assert cause.code in ("sim-killed", "worker-died")
        assert cause.signal == "SIGKILL"

    def test_illegal_instruction_in_a_worker_is_a_crash_like_any_other(self, arena):
        arena.hold_in("step")
        os.kill(arena.victim.pid, signal.SIGILL)
        cause = arena.cause()
        assert (cause.code, cause.signal) == ("worker-died", "SIGILL")

    def test_worker_crash_has_its_python_stack(self, arena):
        arena.hold_in("launch")
        os.kill(arena.victim.pid, signal.SIGSEGV)
        cause = arena.cause()
        assert (cause.code, cause.signal) == ("worker-died", "SIGSEGV")
        assert "client.py" in cause.traceback

    def test_crash_quotes_its_frames_and_keeps_its_log(self, arena):
        arena.launch("signal:SIGBUS@2")
        cause = arena.cause()
        assert (cause.code, cause.signal) == ("sim-crash", "SIGBUS")
        assert "PhysicsScene::Simulate" in cause.log_tail

        arena.launch("exit:0@2")  # The successor writes a log of its own.
        assert arena.cause().code == "sim-quit"
        assert "Caught fatal signal" in Path(cause.log_path).read_text()

    def test_unknown_failure_gives_its_telling_last_lines_as_plain_text(self, arena):
        arena.launch(
            "log:\x1b[2J\x1b]0;title\x07flux capacitor [bold]empty\x08@2",
            "log:Fallback handler could not load library libx.so@2",
            "stderr:giving up@2",
            "exit:42@2",
        )
        cause = arena.cause()
        assert (cause.code, cause.phase, cause.exit_code) == ("sim-exit", "step", 42)
        assert cause.log_tail.splitlines()[-2:] == ["flux capacitor [bold]empty\\x08", "giving up"]
        assert str(cause).replace("\n", "").isprintable()

    def test_flood_neither_stalls_nor_fills_the_disk(self, arena):
        arena.launch("stderr:first words@2", "flood:30000000@2", "stderr:last words@3", "exit:1@3")
        assert arena.cause().log_tail.endswith("last words")
        outputs = [path.read_bytes() for path in arena.run.herd.log_dir.glob("*-output.*.log")]
        (kept,) = [output for output in outputs if output.startswith(b"first words")]
        assert len(kept) <= 4 << 20

    @pytest.mark.parametrize(
        ("fault_names", "code", "words"),
        [
            (["nan-obs@2"], "nan-data", ["3DBall", "agent", "sensor", "nan"]),
            (["inf-obs@2"], "nan-data", ["3DBall", "inf"]),
            (["nan-reward@2"], "nan-data", ["3DBall", "reward"]),
            (["garbage@2"], "bad-message", ["ff ff"]),
            (
                ["log:Could not allocate memory: System out of memory!@2", "signal:SIGABRT@2"],
                "out-of-memory",
                ["last used", "limit"],
            ),
            (["signal:SIGILL@2"], "sim-crash", ["SIGILL"]),
            (["obs-size@150"], "obs-size", ["3DBall"]),
            (["log:Received message larger than max@2", "exit:0@2"], "grpc-4mb", ["larger"]),
            (["log:System out of memory!@2", "signal:SIGSEGV@3"], "sim-crash", ["SIGSEGV"]),
            (["log-flood:20000000@2", "signal:SIGSEGV@3"], "sim-crash", ["native code"]),
        ],
    )
    def test_other_restartable_causes(self, arena, fault_names, code, words):
        arena.launch(*fault_names)
        cause = arena.cause()
        assert cause.code == code
        assert all(word.lower() in cause.summary.lower() for word in words), cause.summary


class TestMissedDeadlines:
    @pytest.mark.parametrize(
        ("fault", "activity"),
        [("hang", "idle"), ("spin", "spinning"), ("signal:SIGSTOP", "stopped")],
    )
    def test_silent_simulator(self, impatient, fault, activity):
        impatient.launch(f"{fault}@2")
        cause = impatient.cause()
        assert (cause.code, cause.process, cause.phase) == ("step-hang", "simulator", "step")
        assert activity in cause.summary
        assert (cause.signal, cause.exit_code) == (None, None)

    def test_simulator_silent_after_a_later_reset(self, impatient):
        impatient.hold_in("step")
        impatient.run.herd.reset(VICTIM)
        cause = impatient.cause()
        assert (cause.code, cause.phase) == ("step-hang", "reset")

    def test_exception_one_step_before_a_stall_does_not_explain_it(self, impatient):
        impatient.launch("log:IOException: no save file@2", "hang@3")
        assert impatient.cause().code == "step-hang"

    def test_stall_after_a_script_exception_quotes_it(self, impatient):
        thrown = "NullReferenceException: Object reference not set\n  at Walker.Step ()"
        impatient.launch(f"log:{thrown}@2", f"log:{thrown}@2", "hang@2")
        cause = impatient.cause()
        assert cause.code == "csharp-exception"
        assert cause.log_tail == thrown

    @pytest.mark.parametrize("phase", ["launch", "step"])
    def test_stopped_worker(self, impatient, phase):
        impatient.hold_in(phase)
        suspend(impatient.victim.pid)
        cause = impatient.cause()
        assert (cause.code, cause.process, cause.phase) == ("step-hang", "worker", phase)
        assert "stopped" in cause.summary
