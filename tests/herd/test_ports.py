"""Which ports a herd listens on."""

import os
import socket

import psutil
import pytest

from simherd import EnvExitedError, EnvManager, UnityEditor, UnityListener
from tests.herd.driving import Driver, linux_only, stub


def listening(pid):
    connections = psutil.Process(pid).net_connections("tcp")
    addresses = (c.laddr for c in connections if c.status == psutil.CONN_LISTEN)
    return {(address.ip.removeprefix("::ffff:"), address.port) for address in addresses}


def loopback_addresses():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]


def test_two_herds_on_one_base_port_keep_apart(tmp_path, free_port):
    with (
        Driver([stub(base_port=free_port)], tmp_path / "a") as balance,
        Driver([stub(base_port=free_port, scene="corridor")], tmp_path / "b") as corridor,
    ):
        assert list(balance.step().specs) == ["3DBall?team=0"]
        assert list(corridor.step().specs) == ["Corridor?team=0"]
        assert balance.info().port != corridor.info().port


def test_taken_port_moves_and_says_so(tmp_path, free_port, caplog):
    caplog.set_level("INFO", "simherd")
    with (
        socket.create_server(("127.0.0.1", free_port)),
        Driver([stub(base_port=free_port)], tmp_path) as run,
    ):
        run.held_step()
        worker = run.info()
        assert f"Port {free_port} is taken; worker 0 uses {worker.port}." in caplog.text
        assert listening(worker.pid) == {(ip, worker.port) for ip in loopback_addresses()}


@linux_only
def test_fixed_port_names_its_holder(tmp_path, free_port):
    with socket.create_server(("127.0.0.1", free_port)), pytest.raises(EnvExitedError) as raised:
        EnvManager([UnityEditor(free_port)], log_dir=tmp_path)
    cause = raised.value.cause
    assert cause.code == "port-in-use"
    assert f"process {os.getpid()}" in cause.summary
    assert "--editor-port" in cause.fix


def test_listen_replaces_loopback(tmp_path, free_port):
    with Driver([UnityListener(free_port, listen="127.0.0.1")], tmp_path) as run:
        assert listening(run.info().pid) == {("127.0.0.1", free_port)}
