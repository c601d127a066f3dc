"""Process handling that differs between systems. `.ci/windows` runs this file under Wine."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import venv

import psutil
import pytest

from simherd import EnvExitedError, EnvManager, Outcome, UnityEditor
from simherd.diagnosis.exit_status import read_exit_status
from simherd.herd import rendezvous, worker_process
from simherd.herd.child import ChildProcess
from simherd.herd.event_loop import EventLoop
from tests.herd.driving import (
    Driver,
    faults,
    owned_processes,
    refusal,
    stub,
    wait_until_gone,
)
from tests.support import free_ports, is_gone, stub_reports

WINDOWS = sys.platform == "win32"


@pytest.fixture(autouse=True)
def _workers_dial_back(monkeypatch):
    monkeypatch.setattr(worker_process, "new_rendezvous", rendezvous.DialBack)


def test_crash_is_named_restarted_and_its_log_kept(tmp_path):
    crash = [*faults("signal:SIGSEGV@3"), "--fault-once", tmp_path / "once"]
    with Driver([stub(*crash), stub("--report", tmp_path)], tmp_path / "logs") as run:
        event = run.next_exit()
        assert run.step(0, count=5).generation == 1
        assert run.step(1, count=5).generation == 0
        workers = run.herd.workers
    assert (event.cause.code, event.outcome) == ("sim-crash", Outcome.RESTARTING)
    assert ("0xC0000005 (STATUS_ACCESS_VIOLATION)" if WINDOWS else "SIGSEGV") in event.cause.summary
    assert event.cause.log_path == str(tmp_path / "logs" / "Player-0.1.log")
    assert run.exits == [event]
    assert all(is_gone(worker.pid) and is_gone(worker.simulator_pid) for worker in workers)
    assert [record["code"] for record in stub_reports(tmp_path, "exit")] == [0]


def test_illegal_instruction_is_refused(tmp_path):
    assert refusal(stub(*faults("signal:SIGILL@launch")), tmp_path).code == "sigill"


def test_real_access_violation_has_its_status_and_output(tmp_path):
    code = "import faulthandler; print('last words', flush=True); faulthandler._read_null()"
    if not WINDOWS:
        code = code.replace("_read_null", "_sigsegv")
    child = ChildProcess([sys.executable, "-c", code], tmp_path / "output.log")
    assert child.wait(60)
    child.close()
    expected = "STATUS_ACCESS_VIOLATION" if WINDOWS else "SIGSEGV"
    assert read_exit_status(child.returncode).name == expected
    assert (tmp_path / "output.log").read_text().startswith("last words")


def test_killed_worker_is_replaced_and_its_family_ends(tmp_path):
    with Driver([stub("--report", tmp_path, *faults("child@1"))], tmp_path / "logs") as run:
        run.held_step()
        pids = [run.info().simulator_pid, stub_reports(tmp_path, "child")[0]["pid"]]
        processes = [psutil.Process(pid) for pid in pids]
        psutil.Process(run.info().pid).kill()
        cause = run.next_exit().cause
        wait_until_gone(processes)
        assert run.step().generation == 1
    assert (cause.code, cause.phase, len(run.exits)) == ("worker-died", "step", 1)


def test_hung_simulator_is_ended(tmp_path):
    with Driver([stub(*faults("hang@2"))], tmp_path, timeout=1, start_timeout=60) as run:
        run.held_step()
        simulator = psutil.Process(run.info().simulator_pid)
        assert run.next_exit().cause.code == "step-hang"
        wait_until_gone([simulator])


def test_killed_owner_leaves_no_orphans(tmp_path):
    with owned_processes(tmp_path, "stub:balance") as processes:
        processes.owner.kill()
        wait_until_gone(processes.below_owner)


def test_taken_fixed_port_is_refused(tmp_path, free_port):
    with socket.create_server(("127.0.0.1", free_port)), pytest.raises(EnvExitedError) as raised:
        EnvManager([UnityEditor(free_port)], log_dir=tmp_path)
    assert raised.value.cause.code == "port-in-use"


def test_only_the_token_opens_the_dial_back(monkeypatch):
    meeting = rendezvous.DialBack()
    port, token = meeting.address.split(":")
    with socket.create_connection(("127.0.0.1", int(port)), 60) as stranger:
        stranger.sendall(b"x" * len(token))
        assert stranger.recv(1) == b""

    monkeypatch.setenv(rendezvous.ADDRESS_VARIABLE, meeting.address)
    silent = socket.create_connection(("127.0.0.1", int(port)), 60)
    with silent, rendezvous.reach_owner() as worker:
        meeting.arrived.settimeout(60)
        assert meeting.arrived.recv(1)
        with meeting.take() as owner:
            worker.sendall(b"!")
            assert owner.recv(1) == b"!"


def test_a_worker_that_is_slow_with_its_token_outlasts_other_callers():
    meeting = rendezvous.DialBack()
    port, token = meeting.address.split(":")
    with socket.create_connection(("127.0.0.1", int(port)), 60) as worker:
        worker.sendall(token[:5].encode())
        with socket.create_connection(("127.0.0.1", int(port)), 60) as stranger:
            stranger.sendall(b"x" * len(token))
            assert stranger.recv(1) == b""
        worker.sendall(token[5:].encode())
        meeting.arrived.settimeout(60)
        assert meeting.arrived.recv(1)
        with meeting.take() as owner:
            assert owner.getpeername() == worker.getsockname()


_IN_A_VENV = """
import json, os, psutil, sys
from simherd import EnvManager, UnityPlayer
from simherd.herd import system
folder, port = sys.argv[1:]
player = UnityPlayer("stub:balance", args=["--report", folder], base_port=int(port))
with EnvManager([player], log_dir=os.path.join(folder, "logs")) as herd:
    herd.poll()
    (worker,) = herd.workers
    seen = {"simulator": worker.simulator_pid}
    seen["worker is its parent"] = psutil.Process(worker.simulator_pid).ppid() == worker.pid
tell = "import os, sys; print(os.getpid(), sys.prefix, sep='|', end='', file=sys.stderr)"
with system.ward([sys.executable, "-c", tell], os.environ) as trainer:
    seen["trainer agrees"] = trainer.stderr.read().decode() == f"{trainer.pid}|{sys.prefix}"
print(json.dumps(seen))
"""


@pytest.mark.skipif(not WINDOWS, reason="only there is a venv's python a launcher")
def test_in_a_venv_the_pids_are_those_of_the_interpreters(tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "Scripts" / "python.exe"
    done = subprocess.run(
        [python, "-c", _IN_A_VENV, tmp_path, str(free_ports(1))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "simulator": stub_reports(tmp_path, "start")[0]["pid"],
        "worker is its parent": True,
        "trainer agrees": True,
    }


def test_one_wait_covers_the_sockets_of_a_hundred_workers():
    with contextlib.closing(EventLoop()) as loop, contextlib.ExitStack() as stack:
        pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(200)]
        heard = []
        for ours, _ in pairs:
            loop.watch(ours, lambda ours=ours: heard.append(ours.recv(1)[0]))
        for index in (199, 64, 0):
            pairs[index][1].send(bytes([index]))
            loop.wait(60)
        assert heard == [199, 64, 0]


@pytest.mark.skipif(not WINDOWS, reason="only Windows limits one wait")
def test_more_workers_than_one_wait_can_hold_are_refused():
    with pytest.raises(EnvExitedError, match="255 workers, not 256"):
        EnvManager([stub()] * 256)
