"""The processes of a local Ray are started like this one. No Ray is started."""

import contextlib
import signal
import subprocess
import sys

import pytest

from simherd.cluster.shielded_process import ShieldedProcess
from tests.support import is_gone, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux uses it")

WITH_A_CHILD = """
import subprocess, sys
child = subprocess.Popen(["cat"])
print(child.pid, flush=True)
child.wait()
"""


@contextlib.contextmanager
def shielded(handlers):
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        words = [sys.executable, "-c", WITH_A_CHILD]
        with ShieldedProcess(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield process, int(process.stdout.readline())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def test_it_survives_just_the_signals_that_its_parent_does():
    with shielded({signal.SIGHUP: print, signal.SIGTERM: signal.SIG_DFL}) as (process, _):
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


def test_terminate_ends_it_and_its_children_though_sigterm_is_blocked():
    with shielded({signal.SIGTERM: print}) as (process, child):
        process.terminate()
        assert process.wait(60) == -signal.SIGKILL
        wait_until(lambda: is_gone(child), "its child is gone")
        process.terminate()
