import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from rich.console import Console
from rich.live import Live

from simherd.reporting.live import LiveView
from simherd.reporting.progress import BehaviorProgress, Progress, WorkerProgress
from tests.support import wait_until
from tests.training.runs import FOREVER, Project


def drawn(width, encoding="utf-8", workers=2, **more):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=width)
    view = LiveView(Live(console=console))
    for second in range(4):
        behavior = BehaviorProgress("[red]é\x1b[2J", 500 * second, 6000, second / 2, 1234.5, True)
        each = [WorkerProgress(n, "stepping", 100 * second, 0) for n in range(workers - 1)]
        each.append(WorkerProgress(workers - 1, "retired", 10 * second, 3))
        progress = Progress([behavior], each, {"wall": "High (2 of 3)"}, "It crashed.", **more)
        shown = view.render(progress, now=second)
    console.print(shown)
    file.seek(0)
    return file.read()


def test_a_time_limit_shortens_the_time_left():
    assert "0:04 left" in drawn(120, seconds_left=4)


def test_it_shows_progress_speed_trend_lesson_rating_workers_and_the_failure():
    text = drawn(120)
    assert re.search(
        r"\[red\]é .*━.* 25%  500 steps/s  0:09 left  reward 1.500 ▁▃▆█  ELO 1234", text
    )
    assert text.splitlines()[2:] == [
        "Lessons  wall: High (2 of 3)",
        "Worker 0  stepping  100 steps/s  ",
        "Worker 1  retired  0 steps/s  3 restarts",
        "Latest failure  It crashed.",
    ]


def test_many_workers_are_folded_but_for_the_odd_ones():
    lines = [line for line in drawn(120, workers=64).splitlines() if "orker" in line]
    assert lines == [
        "64 workers  63 stepping, 1 retired  0 to 100 steps/s each  3 restarts",
        "Worker 63  retired  0 steps/s  3 restarts",
    ]


@pytest.mark.parametrize("width", [30, 50, 70, 80])
def test_it_fits_a_narrow_ascii_console_and_cuts_off_no_figure(width):
    text = drawn(width, "ascii")
    assert max(map(len, text.splitlines())) <= width
    assert {"25%", "500", "0:09", "1.500", "rising", "1234", "restarts"} <= set(text.split())


@pytest.mark.slow
def test_on_a_terminal_it_is_drawn_under_the_log_and_honours_no_color(tmp_path):
    project, (ours, theirs), seen = Project(tmp_path), pty.openpty(), bytearray()
    project.configure(max_steps=FOREVER, summary_freq=2000)
    fault = ["--fault", "exit:3@50", "--fault-once", tmp_path / "once"]
    command = [sys.executable, "-m", "simherd", "learn", *project.arguments(stub=fault)]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "110"}

    def shows(*texts):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return all(text.encode() in seen for text in texts)

    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs) as learn:
        try:
            wait_until(lambda: shows("Step: 2000.", "Latest failure", "1 restart"), "it is drawn")
            learn.send_signal(signal.SIGINT)
            wait_until(lambda: shows("Stopped by Ctrl-C."), "it has stopped")
            assert learn.wait(60) == 0
        finally:
            learn.kill()
            os.close(ours)
            os.close(theirs)
    assert b"[WARNING] Worker 0" in seen
    assert not re.search(rb"\x1b\[(\d+;)*[39][0-8](;\d+)*m", seen)
