"""`simherd status`, and the lines that explain a run's waits."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from simherd.reporting.progress import NOT_CONNECTED, STEPPING, WorkerProgress
from simherd.reporting.time_advice import TimeSpent, describe_time
from simherd.reporting.waits import WaitReports
from simherd.settings.run import EnvSettings
from tests.support import free_ports, wait_until
from tests.training.runs import FOREVER, Project


@pytest.fixture
def status(simherd):
    return lambda run: json.loads(simherd("status", run, "--json")[1])


def test_a_finished_run_shows_its_last_step_and_its_end(troubled, status, simherd):
    state = status(troubled.run)
    assert (state["running"], state["ended"]) == (False, "max_steps")
    assert state["behaviors"]["3DBall"]["step"] == troubled.checkpoint()["step"]
    code, out, _ = simherd("status", troubled.run, "--watch")
    assert code == 0
    assert "is not running. It ended with: max_steps" in out
    assert "Latest failure" in out


def test_a_run_with_no_progress_file_shows_its_checkpoints(imported, status):
    assert status(imported)["behaviors"]["3DBall"]["step"] == 77


@pytest.mark.parametrize("content", ["", "[1]", '{"format_version": 1, "snapshots": [[1, NaN]]}'])
def test_a_damaged_progress_file_is_named(troubled, tmp_path, simherd, content):
    run = shutil.copytree(troubled.run, tmp_path / "run")
    (run / "run_logs" / "progress.json").write_text(content)
    code, out, errors = simherd("status", run)
    assert code == 0
    assert "progress.json is left out" in errors
    assert "3DBall" in out


@pytest.mark.slow
def test_a_live_run_that_waits_for_a_restart_is_told_from_a_killed_one(tmp_path, status, simherd):
    project = Project(tmp_path)
    project.configure(max_steps=FOREVER)
    with project.command("--no-guardian", stub=["--fault", "exit:3@40"]) as command:
        command.wait_for("No simulator is running")
        wait_until(lambda: status(project.run)["workers"][0]["restart_in"], "it counts down")
        live = status(project.run)
        assert "waiting to start  in " in simherd("status", project.run)[1]
        command.process.kill()
        command.finish()
    dead = status(project.run)
    assert (live["running"], dead["running"], dead["ended"]) == (True, False, None)
    assert dead["behaviors"]["3DBall"]["step"] == live["behaviors"]["3DBall"]["step"] > 0


@pytest.mark.slow
def test_watch_redraws_a_terminal_until_the_run_ends(tmp_path):
    project = Project(tmp_path)
    project.configure(max_steps=FOREVER)
    screen, terminal = os.openpty()
    watch = [sys.executable, "-m", "simherd", "status", str(project.run), "--watch"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "500"}  # No path makes a line wrap.
    with project.command() as command, open(screen, "rb", 0) as shown:
        command.wait_for("Step: 1000")
        with subprocess.Popen(watch, stdout=terminal, env=environment) as own:
            os.close(terminal)
            text = b""
            while text.count(b"is running") < 2:
                text += shown.read(4096)
            command.process.send_signal(signal.SIGINT)
            while b"is not running" not in text:
                text += shown.read(4096)
            assert own.wait() == 0
        command.finish()
    assert b"\x1b[1A" in text  # The cursor went up, to draw over the last table.


@pytest.mark.slow
def test_a_run_names_the_player_that_was_not_started(tmp_path):
    project = Project(tmp_path)
    port = free_ports(2)
    flags = ["--num-envs", 2, "--base-port", port]
    player = [sys.executable, "-m", "unity_stub", "--mlagents-port", str(port)]
    with project.command(*flags, scene=None) as command:
        command.wait_for(str(port + 1))
        with subprocess.Popen(player):
            assert command.finish() == 0
        assert f"No player ever came for worker 1 (port {port + 1})" in command.stderr


def held_back(worker_id, seconds):
    return WorkerProgress(worker_id, "waiting to start", 10, restarts=2, restart_in=seconds)


def test_a_restart_that_is_held_back_is_counted_down(said):
    waits = WaitReports(EnvSettings(env_path="game", num_envs=2), now=0)
    for now in range(25):
        waits.note([WorkerProgress(0, STEPPING, 10, 0), held_back(1, 50 - now)], now)
    assert [text.partition(".")[0] for text in said.messages] == [
        "Worker 1 restarts in 40 s",
        "Worker 1 restarts in 30 s",
    ]
    waits.note([held_back(0, 60), held_back(1, 25)], 25)
    assert said.messages[-1].startswith("No simulator is running")
    assert waits.down_s == waits.held_back_s == 12.5


def test_a_player_that_never_came_is_named(said):
    waits = WaitReports(EnvSettings(num_envs=2), now=0)
    for now in range(20):
        waits.note(
            [WorkerProgress(0, STEPPING, 10, 0), WorkerProgress(1, NOT_CONNECTED, 0, 0, 5006)], now
        )
    waits.name_players_that_never_came()
    assert [("worker 1 (port 5006)" in text, "worker 0" in text) for text in said.messages] == [
        (True, False)
    ] * 2


def test_the_closing_advice_counts_downtime():
    spent = TimeSpent(60, 2, 2, 12, spare_cores=1, failures=3, down=56, held_back=52)
    advice = describe_time(spent)
    assert "failed 3 times, and were down for 88% of the time" in advice
    assert "--restarts-rate-limit-n" in advice
    assert "--num-envs" not in advice


@pytest.mark.parametrize("spent", [TimeSpent(9, 1, 1, 1, 1), TimeSpent(1, 9, 1, 1, 0)])
def test_the_closing_advice_names_only_flags_that_suit_the_environment(spent):
    advice = {
        kind: describe_time(spent._replace(kind=kind))
        for kind in ("build", "editor", "gymnasium", "python", "in process")
    }
    assert not any("--num-areas" in advice[kind] for kind in ("gymnasium", "python", "in process"))
    assert not any("--envs-per-worker" in advice[kind] for kind in ("build", "editor"))
    assert "(--num-envs)" not in advice["editor"]
