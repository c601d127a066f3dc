import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.commands.mock_hub import REPOSITORY, mock_hub
from tests.support import free_ports
from tests.training.runs import Project, snapshot


def command(name, *words, folder, **environment):
    program = Path(sysconfig.get_path("scripts"), name)
    return subprocess.run(
        [program, *map(str, words)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def hub(tmp_path):
    with mock_hub() as server:

        def run(name, *words, token="made-up"):
            return command(
                f"mlagents-{name}-hf",
                *words,
                folder=tmp_path,
                HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
                HF_HOME=str(tmp_path / "hf"),
                HF_TOKEN=token,
                HF_HUB_OFFLINE="0",
                HF_HUB_DISABLE_TELEMETRY="1",
                NO_PROXY="127.0.0.1",
            )

        server.run = run
        yield server


@pytest.mark.slow
def test_ml_agents_commands_train_and_say_that_they_are_simherd(tmp_path):
    project = Project(tmp_path)
    learned = command("mlagents-learn", *project.arguments(), folder=tmp_path)
    assert (learned.returncode, project.checkpoint()["step"] >= 1000) == (0, True)
    experiment = {
        "env_settings": {"env_path": "stub:balance", "base_port": free_ports(1)},
        "checkpoint_settings": {"run_id": "second"},
    }
    project.configure(experiment)
    repeated = command("mlagents-run-experiment", project.config, folder=tmp_path)
    assert (tmp_path / "results" / "second" / "3DBall.onnx").exists()
    assert "This mlagents-learn is simherd" in learned.stdout.splitlines()[0]
    assert "This mlagents-run-experiment is simherd" in repeated.stdout.splitlines()[0]


def test_a_run_goes_to_the_hub_and_comes_back(hub, troubled, tmp_path):
    run = shutil.copytree(troubled.run, tmp_path / "results" / "first")
    (tmp_path / "private.txt").write_text("not for the Hub")
    (run / "link.txt").symlink_to(tmp_path / "private.txt")
    (run / "run_logs" / "wandb").mkdir()
    for name in ("wandb/debug.log", "wandb_id.txt"):
        (run / "run_logs" / name).write_text("ada")
    before = snapshot(run)
    flags = ["--run-id=first", f"--local-dir={run}", f"--repo-id={REPOSITORY}"]
    pushed = hub.run("push-to", *flags, "--commit-message=First")
    assert (pushed.returncode, hub.messages) == (0, ["First"]), pushed.stderr
    assert snapshot(run) == before
    assert yaml.safe_load(hub.files["README.md"].split(b"---")[1]) == {
        "library_name": "ml-agents",
        "tags": [
            "3DBall",
            "deep-reinforcement-learning",
            "reinforcement-learning",
            "ML-Agents-3DBall",
        ],
    }
    assert json.loads(hub.files["config.json"])["behaviors"]["3DBall"]["trainer_type"] == "ppo"
    assert any((run / "run_logs" / "recordings").iterdir())
    assert [name for name in hub.files if "recordings" in name or "link" in name] == []
    assert [name for name in hub.files if "wandb" in name] == []

    loaded = hub.run("load-from", f"--repo-id={REPOSITORY}", "--local-dir=downloads")
    assert loaded.returncode == 0, loaded.stderr
    for name in ("3DBall.onnx", "3DBall/checkpoint.pt", "configuration.yaml"):
        assert (tmp_path / "downloads" / "ppo-Ball" / name).read_bytes() == (
            run / name
        ).read_bytes()
    again = ["load-from", f"--repo-id={REPOSITORY}", "--local-dir=downloads"]
    assert hub.run(*again).returncode == 0
    (tmp_path / "downloads" / "ppo-Ball" / "3DBall" / "checkpoint.pt").write_text("trained further")
    assert "would write over it" in hub.run(*again).stderr


def test_mistakes_with_the_hub_are_explained(hub, troubled, tmp_path):
    shutil.copytree(troubled.run, tmp_path / "results" / "ppo-Ball")
    right = f"--repo-id={REPOSITORY}"
    for result, code, words in (
        (hub.run("push-to", right, "--run-id=ppo-Ball", token="wrong"), 1, "hf auth login"),
        (hub.run("push-to", right, "--local-dir=results"), 2, "the run's own folder"),
        (hub.run("load-from", "--repo-id=ada/other"), 1, "Check --repo-id"),
        (hub.run("load-from", "--repo-id=ada/.."), 2, "takes USER/NAME"),
        (hub.run("load-from", right, "--local-dir=results"), 2, "would write over it"),
    ):
        assert (result.returncode, words in result.stderr) == (code, True), result.stderr
        assert "Traceback" not in result.stderr
    assert hub.files == {}
