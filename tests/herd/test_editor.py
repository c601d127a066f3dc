"""Simulators that the user starts: the Editor, and players that dial a listener."""

import contextlib
import subprocess

import pytest

from simherd import Outcome, UnityEditor, UnityListener
from tests.herd.driving import STUB, Driver, faults, refusal, running
from tests.support import stub_reports


@contextlib.contextmanager
def editor(port, *args):
    command = [*STUB, "--editor", "--editor-port", port, "--play", *args]
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with running(*command, stdin=subprocess.PIPE, **quiet) as process:
        yield process


def press(process, button):
    print(button, file=process.stdin, flush=True)


def test_stop_and_play_use_no_quota(tmp_path, free_port):
    with (
        Driver([UnityEditor(free_port)], tmp_path / "logs", seed=1, max_lifetime_restarts=0) as run,
        editor(free_port, "--report", tmp_path) as unity,
    ):
        worker = run.info().pid
        for generation in range(12):
            event = run.held_step()
            assert (event.generation, event.first) == (generation, True)
            press(unity, "stop")
            press(unity, "play")
            event = run.next_exit()
            assert (event.cause.code, event.outcome) == ("sim-quit", Outcome.WAITING)
        run.held_step()
        assert (run.info().pid, run.info().restarts, len(run.exits)) == (worker, 0, 12)
        assert len({record["seed"] for record in stub_reports(tmp_path, "handshake")}) == 13

        run.herd.close()
        states = [unity.stdout.readline().strip() for _ in range(26)]
        assert states == ["playing", "stopped"] * 13
        assert unity.poll() is None


def test_pause_is_not_a_hang(tmp_path, free_port):
    with (
        Driver([UnityEditor(free_port)], tmp_path, timeout=0.5, start_timeout=60) as run,
        editor(free_port) as unity,
    ):
        run.held_step()
        press(unity, "pause")
        while run.unanswered:
            run.answer()
            run.poll(3)  # Longer than the deadlines for the simulator and for its worker.
        assert [unity.stdout.readline().strip() for _ in range(2)] == ["playing", "paused"]
        press(unity, "resume")
        assert run.step(count=3).generation == 0
        assert run.exits == []


def test_intruder_is_turned_away_and_a_killed_editor_is_noticed(tmp_path, free_port):
    with Driver([UnityEditor(free_port)], tmp_path) as run:
        with editor(free_port) as first:
            run.held_step()
            with editor(free_port, "--scene", "corridor") as second:
                assert second.stdout.readline().strip() == "inference"
            assert list(run.step(count=3).specs) == ["3DBall?team=0"]
            assert ["turned away" in warning for warning in run.warnings()] == [True]
            first.kill()
            event = run.next_exit(answering=())
        assert (event.cause.code, event.outcome) == ("connection-lost", Outcome.WAITING)
        assert event.cause.transport_error

        with editor(free_port):
            assert run.step().generation == 1
        assert run.exits == [event]


@pytest.mark.parametrize("phase", ["handshake", "reset"])
def test_listener_outlasts_a_player_that_dies_while_connecting(tmp_path, free_port, phase):
    command = [*STUB, "--mlagents-port", free_port, "-logFile", tmp_path / "own.log"]
    with Driver([UnityListener(free_port)], tmp_path) as run:
        with running(*command, *faults(f"exit:1@{phase}")):
            event = run.next_exit()
        assert (event.cause.code, event.cause.phase) == ("connection-lost", phase)
        assert event.outcome is Outcome.WAITING
        with running(*command) as successor:
            assert run.step().generation == 1
            run.herd.close()
            assert successor.wait(60) == 0


def test_nobody_presses_play(tmp_path, free_port):
    cause = refusal(UnityEditor(free_port, connect_timeout=0.1), tmp_path)
    assert cause.code == "never-connects"
    assert "Press Play" in cause.fix
