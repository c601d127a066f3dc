"""The official mlagents-envs drives the installed executable."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture
def run_check(peers, free_port, tmp_path):
    """Runs one function of official_checks.py, and returns the stub's report."""

    def run(check):
        executable = shutil.which("unity-stub", path=sysconfig.get_path("scripts"))
        script = Path(__file__).with_name("official_checks.py")
        python = peers / "mlagents" / "bin" / "python"
        command = [python, script, check, executable, str(free_port), tmp_path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        (report,) = tmp_path.glob("*.jsonl")
        return [json.loads(line) for line in report.read_text().splitlines()]

    return run


@pytest.mark.parametrize("check", ["corridor", "harbor", "probe", "old_balance", "old_corridor"])
@pytest.mark.slow
def test_the_official_client_plays_and_closes_it(run_check, check):
    *_, progress, end = run_check(check)
    assert progress["forbidden_actions"] == 0
    assert (end["event"], end["code"]) == ("exit", 0)


def test_the_official_side_channels_arrive(run_check):
    events = run_check("balance")
    engine = {event["setting"]: event["value"] for event in events if event["event"] == "engine"}
    assert engine == {
        "resolution": [84, 60],
        "quality_level": 2,
        "time_scale": 1,
        "target_frame_rate": -1,
        "capture_frame_rate": 30,
    }
    constant, sampled = (event for event in events if event["event"] == "parameter")
    assert (constant["key"], constant["value"]) == ("gravity", 0)
    assert sampled["sampler"] == {"kind": "uniform", "seed": 3, "values": [9, 11]}
    assert sum(event["event"] == "reset" for event in events) == 1
