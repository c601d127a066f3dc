"""Unchanged scripts print the same under mlagents-envs 1.1.0 and under `simherd run`."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import free_ports

HERE = Path(__file__).parent
STUB = Path(sysconfig.get_path("scripts"), "unity-stub")
SIMHERD_RUN = (sys.executable, "-m", "simherd", "run")


def seen_by(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if line.startswith("seen")]


@pytest.mark.parametrize("scene", ["balance", "corridor", "harbor", "probe"])
@pytest.mark.slow
def test_the_low_level_api(peers, scene):
    script = HERE / "low_level_script.py"
    official = seen_by(peers / "mlagents/bin/python", script, STUB, str(free_ports(1)), scene)
    assert official[-3:] == ["seen [true]"] * 3
    assert any("step 7" in line for line in official) == (scene == "probe")  # It echoes.
    assert seen_by(*SIMHERD_RUN, script, STUB, str(free_ports(1)), scene) == official


@pytest.mark.slow
def test_the_demo_loader(official_trainer, corpus, tmp_path):
    every = sorted((corpus / "demos").glob("*.demo"))
    demos = [
        each for each in every if "rejected" not in each.with_suffix(".expected.json").read_text()
    ]
    arguments = [HERE / "demo_script.py", tmp_path / "copy.demo", *demos]
    official = seen_by(official_trainer.with_name("python"), *arguments)
    assert len(official) == 8 * len(demos) > 0
    assert seen_by(*SIMHERD_RUN, *arguments) == official
