"""Ray's token authentication, on machines whose home folders are empty at first."""

import json
import re
import secrets
import shlex
import sys
import sysconfig

import pytest
from packaging.version import Version

from tests.cluster.network import RAY_ADDRESS

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

TOKEN, OTHER_TOKEN = secrets.token_hex(32), secrets.token_hex(32)
WITH_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
WITHOUT = {"RAY_AUTH_MODE": "disabled"}

# Joins as a run does, but spares the seconds that torch takes to load.
JOIN = """
import json, sys
from simherd.cluster.session import joined_to_ray
from simherd.diagnosis.evidence import KnownFailure
try:
    with joined_to_ray(sys.argv[1]):
        print(json.dumps(None))
except KnownFailure as finding:
    print(json.dumps(vars(finding)))
"""


@pytest.fixture
def fresh(machines):
    yield machines
    for machine in machines:
        machine.wipe()


def refusal(machine, address=RAY_ADDRESS, **variables):
    assignments = (f"{name}={value}" for name, value in variables.items())
    output = machine.run(*assignments, sys.executable, "-c", JOIN, address)
    assert TOKEN not in output
    assert OTHER_TOKEN not in output
    return json.loads(output)


def player_that_logs_its_environment(folder):
    (player := folder / "Game").write_text(
        f'#!/bin/sh\nenv\nexec {shlex.quote(sys.executable)} -m unity_stub "$@"\n'
    )
    player.chmod(0o755)
    return player


def files_holding(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def test_the_set_up_of_the_manual_trains(project, fresh, pytestconfig):
    head, second = fresh
    page = (pytestconfig.rootpath / "docs" / "cluster.md").read_text()
    page = page.replace("10.0.0.1", head.address).replace("--num-envs 64", "--num-envs 2")
    start_head, start_node, train = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    (project.folder / "Build").mkdir()
    player_that_logs_its_environment(project.folder / "Build")

    def shell(machine, script):
        path = f"PATH={shlex.quote(sysconfig.get_path('scripts'))}:$PATH"
        folder = shlex.quote(str(project.folder))
        machine.run(
            "sh", "-ec", f"{path}; cd {folder}; exec >>terminal 2>&1\n{script}", timeout=150
        )

    shell(head, start_head)
    second.run("cp", "-rp", head.home / ".ray", second.home)
    shell(second, start_node)
    shell(head, train)
    assert project.checkpoint()["step"] >= 1000
    assert second.host in (project.folder / "terminal").read_text()
    assert not files_holding((head.home / ".ray" / "auth_token").read_text(), project.folder)


def test_each_way_of_lacking_the_heads_token_is_named(fresh, tmp_path):
    head, _ = fresh
    no_ray = refusal(head, "auto", RAY_AUTH_MODE="token")
    assert no_ray["summary"] == "No Ray is running on this machine."
    assert "ray get-auth-token --generate" in no_ray["fix"]

    head.start_ray(cpus=0, environment=WITH_TOKEN)
    (windows_file := tmp_path / "token").write_text(TOKEN, "utf-16")
    for address, variables, words in [
        ("auto", {}, f"there is none: {head.home}/.ray/auth_token cannot be read"),
        (RAY_ADDRESS, {"RAY_AUTH_TOKEN": OTHER_TOKEN}, "refuses the token in the variable"),
        (RAY_ADDRESS, {"RAY_AUTH_TOKEN_PATH": windows_file}, "is not one line of plain ASCII"),
    ]:
        finding = refusal(head, address, RAY_AUTH_MODE="token", **variables)
        assert words in finding["summary"]
        assert "Put the token with which the head was started" in finding["fix"]
    finding = refusal(head, **WITH_TOKEN | WITHOUT)
    assert "simherd runs with token authentication turned off" in finding["summary"]
    assert "Set RAY_AUTH_MODE=token" in finding["fix"]


def test_a_head_without_a_token_is_named_to_those_who_have_one(fresh):
    head, second = fresh
    head.start_ray(cpus=0, environment=WITHOUT)
    finding = refusal(head, **WITH_TOKEN)
    assert "has token authentication turned off, but simherd" in finding["summary"]
    assert "Set RAY_AUTH_MODE=disabled" in finding["fix"]
    assert refusal(head, **WITHOUT) is None

    if Version(ray.__version__) < Version("2.53"):  # Ray 2.61 turns such a node away itself.
        second.start_ray(cpus=1, environment=WITH_TOKEN)
        finding = refusal(head, **WITHOUT)
        assert finding["code"] == "node-unfit"
        assert f"Node {second.host} requires a token" in finding["summary"]


def test_a_local_ray_needs_no_home_and_its_token_reaches_no_log(project, fresh):
    machine, _ = fresh
    flags = ["--ray", "--no-graphics", "--env", player_that_logs_its_environment(project.folder)]
    prefix = machine.prefix_in(project.folder, RAY_AUTH_MODE="token")
    with (
        machine.without(machine.home, read_only=True),
        project.command(*flags, scene=None, prefix=prefix) as command,
    ):
        assert command.finish() == 0, command.stderr
    assert not command.stderr
    assert files_holding("RAY_AUTH_MODE=token", project.run)
    assert not files_holding("RAY_AUTH_TOKEN", project.folder)
