"""Nothing outlives its owner, and closing is bounded, silent and complete."""

import gc
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from simherd import EnvManager
from simherd.errors import UsageError
from tests.herd import internals
from tests.herd.driving import (
    STUB,
    Driver,
    faults,
    linux_only,
    owned_processes,
    posix_only,
    running,
    shell_script,
    stub,
    suspend,
    wait_until_gone,
)
from tests.support import is_gone, stub_reports, wait_until

pytestmark = posix_only


@pytest.fixture
def wrapper(tmp_path):
    """Unlike with `exec`, the stub is a grandchild of the worker."""
    return shell_script(tmp_path / "Game", f'{shlex.join(STUB)} "$@"\nexit $?')


@pytest.mark.parametrize("how", ["plain", "thread", "fork"])
def test_killed_owner(tmp_path, wrapper, how):
    with owned_processes(tmp_path, wrapper, how) as processes:
        processes.owner.kill()
        wait_until_gone(processes.below_owner)
    assert not list(tmp_path.glob("logs/worker-*.log")), "the worker did not leave in silence"


def test_killed_worker_while_the_owner_does_not_poll(tmp_path, wrapper):
    with owned_processes(tmp_path, wrapper) as processes:
        processes.worker.kill()
        wait_until_gone(processes.below_owner)


@linux_only
def test_killed_owner_of_a_stopped_worker(tmp_path, wrapper):
    with owned_processes(tmp_path, wrapper) as processes:
        suspend(processes.worker.pid)
        processes.owner.kill()
        wait_until_gone(processes.below_owner)


@linux_only
@pytest.mark.parametrize("wrapped", [True, False])
def test_owner_and_worker_killed_together(tmp_path, wrapper, wrapped):
    with owned_processes(tmp_path, wrapper if wrapped else "stub:balance") as processes:
        suspend(processes.owner.pid)  # So that neither can clean up after the other.
        processes.worker.kill()
        processes.owner.kill()
        wait_until_gone(processes.below_owner)


_LAUNCHER = """
import fcntl, os, socket, stat, sys
from simherd.herd.system import ProcessGroup
start_child = "import subprocess as s; c = s.Popen(['sleep', '600']); print(c.pid); c.wait()"
group = ProcessGroup([sys.executable, "-Suc", start_child], None, watches_lifeline=False)
child = group.popen.stdout.readline()
pipes = [fd for fd in range(3, 64) if os.path.exists(f"/dev/fd/{fd}")]
pipes = [fd for fd in pipes if stat.S_ISFIFO(os.fstat(fd).st_mode)]
late = [fd for fd in pipes if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == int(sys.argv[1])]
socket.send_fds(socket.socket(fileno=os.dup(1)), [child], late)
sys.stdin.read()
"""


@linux_only
@pytest.mark.parametrize("late_ends", [os.O_WRONLY, os.O_RDONLY])
def test_killed_launcher_whose_pipes_close_in_either_order(late_ends):
    """A busy kernel may close some of a dead process's files late. Holding copies does the same."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", _LAUNCHER, late_ends]
    with ours, theirs, running(*command, stdin=subprocess.PIPE, stdout=theirs) as launcher:
        pid, held, _, _ = socket.recv_fds(ours, 64, 8)
        simulators_child = psutil.Process(int(pid))
        simulator = simulators_child.parent()
        try:
            launcher.kill()
            wait_until_gone([simulator])
        finally:
            for descriptor in held:
                os.close(descriptor)
        try:
            assert held
            wait_until_gone([simulators_child])
        finally:
            if not is_gone(simulators_child.pid):
                simulators_child.kill()


def test_children_of_a_dead_simulator_end_with_it(tmp_path):
    source = stub("--report", tmp_path, *faults("child@1", "exit:1@2"))
    with Driver([source], tmp_path / "logs") as run:
        run.next_exit()
        (child,) = stub_reports(tmp_path, "child")
        wait_until(lambda: is_gone(child["pid"]), "the child is gone")


class TestClosing:
    def test_lets_simulators_quit_in_silence(self, tmp_path, capfd):
        with Driver([stub("--report", tmp_path)] * 2, tmp_path / "logs") as run:
            run.held_step(0)
            run.step(1)
            run.answer(1)
            workers = run.herd.workers
        run.herd.close()
        assert all(is_gone(w.pid) and is_gone(w.simulator_pid) for w in workers)
        assert [record["code"] for record in stub_reports(tmp_path, "exit")] == [0, 0]
        assert capfd.readouterr() == ("", "")
        assert run.journal("ENV_EXITED") == []
        assert not list(run.herd.log_dir.glob("worker-*.log"))
        with pytest.raises(UsageError, match="closed"):
            run.poll()

    def test_ends_those_that_will_not_go(self, tmp_path, monkeypatch):
        internals.shorten_the_wait_on_closing(monkeypatch, 0.5)
        stubborn = stub(*faults("ignore-sigterm@launch", "hang@close"))
        with Driver([stubborn, stub(), stub(*faults("signal:SIGSEGV@close"))], tmp_path) as run:
            run.until(lambda: len(run.unanswered) == 3)
            workers = run.herd.workers
            os.kill(workers[1].pid, signal.SIGSTOP)
        pids = [pid for worker in workers for pid in (worker.pid, worker.simulator_pid)]
        wait_until(lambda: all(map(is_gone, pids)), "all are gone")
        assert run.journal("ENV_EXITED") == []

    def test_forgotten_herd_closes_itself_and_removes_its_temporary_logs(self):
        herd = EnvManager([stub()])
        worker, log_dir = herd.workers[0].pid, herd.log_dir
        del herd
        gc.collect()
        assert is_gone(worker)
        assert not log_dir.exists()

    @pytest.mark.slow
    def test_leaks_no_descriptor_or_thread(self, tmp_path, monkeypatch):
        def in_use():
            return psutil.Process().num_fds(), threading.active_count()

        gc.collect()
        before = in_use()
        with Driver([stub(*faults("exit:1@2"))], tmp_path) as run:
            run.next_exit()
            run.held_step()
        internals.shorten_the_wait_on_closing(monkeypatch, 0)
        herds = []  # Kept, so that the garbage collector cannot do the closing.
        for _ in range(100):
            herds.append(EnvManager([stub()], log_dir=tmp_path))
            herds[-1].close()
        wait_until(lambda: all(map(int.__le__, in_use(), before)), "all are released", timeout=10)
