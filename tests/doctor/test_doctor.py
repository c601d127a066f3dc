import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from simherd.cli.doctor_checks.build import check_build
from simherd.cli.doctor_checks.libraries import check_computation
from simherd.cli.doctor_checks.machine import check_machine
from tests.training.runs import Project, settings_of

OPENMP = Path(sys.prefix, "lib", "libiomp5.so")


def doctor(*arguments, **environment):
    command = [sys.executable, "-m", "simherd", "doctor", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def by_name(checks):
    return {check.name: check for check in checks}


@pytest.mark.slow
def test_a_healthy_build_is_described_and_timed(tmp_path):
    project = Project(tmp_path)
    project.configure(name=None)
    result = doctor("--json", *project.arguments(scene="harbor"))
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], result.stderr) == (0, True, "")
    data = {
        check["data"].get("behavior", check["name"]): check["data"] for check in report["checks"]
    }
    assert data["build"]["agent_steps_per_s"] > 0
    assert data["num-envs"]["num_envs"] >= 1
    assert [sensor["shape"] for sensor in data["Tug?team=0"]["sensors"]] == [[3], [4]]
    assert {"versions", "cpu", "openmp", "torch", "memory", "ports", "display"} <= data.keys()
    assert data["device"]["device"] in ("cpu", "cuda")
    assert not project.results.exists()


def test_a_numpy_that_kills_its_process_does_not_kill_the_doctor(tmp_path):
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGILL)")
    result = doctor("--env", "stub:balance", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "[sigill]" in result.stdout
    assert "Problems found: 1." in result.stdout


@pytest.mark.skipif(not OPENMP.exists(), reason="needs the intel-openmp package")
@pytest.mark.slow
def test_two_openmp_runtimes_are_listed(tmp_path, monkeypatch):
    copies = [str(shutil.copy(OPENMP, tmp_path / f"libiomp5-{n}.so")) for n in (1, 2)]
    (tmp_path / "sitecustomize.py").write_text(f"import ctypes; [*map(ctypes.CDLL, {copies})]")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check = by_name(check_computation())["openmp"]
    assert check.status == "problem"
    assert set(copies) <= set(check.data["runtimes"])


def test_the_config_is_held_against_the_build(tmp_path):
    project = Project(tmp_path)
    project.configure(name="3dball")
    checks = by_name(check_build(settings_of(project.arguments())))
    assert (checks["build"].status, checks["behavior"].status) == ("ok", "problem")
    assert "rename that entry to '3DBall'" in checks["behavior"].detail


def test_a_build_that_crashes_gets_its_diagnosis(tmp_path):
    arguments = Project(tmp_path).arguments(stub=["--fault", "signal:SIGSEGV@5"])
    check = by_name(check_build(settings_of(arguments)))["build"]
    assert (check.status, check.data["cause"]["code"]) == ("problem", "sim-crash")


def test_a_taken_editor_port_and_a_proxy_are_reported(free_port, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://user:secret@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    with socket.create_server(("127.0.0.1", free_port)):
        checks = by_name(check_machine(settings_of(["--editor-port", str(free_port)])))
    assert checks["ports"].status == "problem"
    assert f"process {os.getpid()}" in checks["ports"].detail
    assert checks["proxies"].status == "warning"
    assert "secret" not in repr(checks)
