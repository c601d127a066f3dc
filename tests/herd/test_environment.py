"""What workers and simulators inherit, and what they load."""

import json
import socket

import pytest

from simherd.herd.environment import worker_environment
from tests.herd.driving import Driver, python_output, stub
from tests.support import read_jsonl

THREAD_VARIABLES = [
    f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")
] + ["VECLIB_MAXIMUM_THREADS"]
PROXIES = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")

# Runs in each worker before any library, and again as it leaves.
SPY = """
import json, os, sys
def write(name, value):
    with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.{name}"), "w") as file:
        json.dump(value, file)
write("environment", dict(os.environ))
def on_audit(event, arguments):
    if event == "os.killpg":
        write("modules", list(sys.modules))
sys.addaudithook(on_audit)
"""


@pytest.fixture
def proxied(monkeypatch):
    """A proxy that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in PROXIES:
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield


@pytest.mark.usefixtures("proxied")
def test_seen_from_inside_the_worker_and_the_simulator(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.setenv("NO_PROXY", "intranet")
    monkeypatch.delenv("KMP_DUPLICATE_LIB_OK", raising=False)
    sources = [stub("--report", tmp_path, scene="probe")] * 2
    with Driver(sources, tmp_path / "logs", threads_per_worker=[1, 3]) as run:
        run.step(0)
        run.step(1)
        workers = run.herd.workers

    for worker, threads in zip(workers, "13", strict=True):
        in_worker = json.loads((tmp_path / f"{worker.pid}.environment").read_text())
        in_simulator = read_jsonl(tmp_path / f"{worker.simulator_pid}.jsonl")[0]["environment"]
        for seen in (in_worker, in_simulator):
            assert {seen[name] for name in THREAD_VARIABLES} == {threads}
            assert seen["KMP_BLOCKTIME"] == "0"
            assert "KMP_DUPLICATE_LIB_OK" not in seen
            assert seen["no_proxy"] == seen["NO_PROXY"] == "intranet,localhost,127.0.0.1,::1"
        assert str(tmp_path) not in in_simulator.get("PYTHONPATH", "")
        modules = set(json.loads((tmp_path / f"{worker.pid}.modules").read_text()))
        assert "google.protobuf" in modules
        assert not modules & {"torch", "pydantic", "rich", "pytest", "grpc"}


@pytest.mark.usefixtures("proxied")
def test_no_proxy_for_any_host_holds_for_grpc_too(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Driver([stub()], tmp_path) as run:
        assert run.held_step().first


def test_grpcs_own_exemptions_are_extended(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "intranet")
    assert {"intranet", "localhost"} <= set(worker_environment(1)["no_grpc_proxy"].split(","))


def test_the_package_and_diagnosis_load_no_numeric_library_and_change_nothing():
    said = python_output("""
import os, sys
before = dict(os.environ)
import simherd, simherd.diagnosis.diagnose
print(simherd.Cause.__name__, {"numpy", "torch", "grpc"} & set(sys.modules), before == os.environ)
""")
    assert said.strip() == "Cause set() True"
