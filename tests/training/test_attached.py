"""Runs whose simulators the user starts."""

import contextlib
import subprocess
import sys

from tests.support import free_ports
from tests.training.runs import FOREVER


@contextlib.contextmanager
def stub(*arguments):
    words = [sys.executable, "-m", "unity_stub", *map(str, arguments)]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, text=True, bufsize=1, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_stop_in_the_editor_saves_and_each_play_continues(project, free_port):
    project.configure(max_steps=FOREVER)
    flags = ["--editor-port", free_port, "--max-lifetime-restarts", 0]
    with project.command(*flags, scene=None) as learn:
        learn.wait_for("Press Play in the Unity Editor")
        steps = [0]
        with stub("--editor", "--editor-port", free_port) as editor:
            for play in (1, 2, 3):
                summaries = learn.stdout.count(". Step: ")
                editor.stdin.write("play\n")
                learn.wait_for(". Step: ", summaries + 1)
                editor.stdin.write("stop\n")
                learn.wait_for("Press Play to continue", play)
                steps.append(project.checkpoint()["step"])
        assert steps == sorted(set(steps))
        assert (project.run / "3DBall.onnx").exists()
        learn.process.terminate()
        assert learn.finish() == 143
        assert learn.stderr == ""


def test_a_batch_job_does_not_wait_for_play_forever(project, free_port):
    with project.command("--editor-port", free_port, "--timeout-wait", 1, scene=None) as learn:
        assert learn.finish() == 1
        assert f"Editor did not connect to port {free_port} within 1 s" in learn.stderr


def test_players_started_by_hand_are_served_on_consecutive_ports(project):
    first = free_ports(2)
    flags = ["--num-envs", 2, "--base-port", first, "--listen", "127.0.0.1"]
    project.configure(max_steps=FOREVER)
    with project.command(*flags, scene=None) as learn:
        learn.wait_for(f"ports {first} to {first + 1}")
        with stub("--mlagents-port", first + 1) as player:
            learn.wait_for(". Step: ")
            learn.process.terminate()
            assert (learn.finish(), player.wait(60)) == (143, 0)
