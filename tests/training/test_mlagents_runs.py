"""Runs that the official trainer made on the stub become ours."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from simherd.errors import RunError
from tests.support import free_ports, stub_reports
from tests.training.curricula import lessons
from tests.training.runs import Project, snapshot
from unity_stub.record import record_demo

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlagents")]

STUB = Path(sysconfig.get_path("scripts"), "unity-stub")
SHAPE = ["--continuous", "2", "--branches", "3,2", "--camera", "20x24", "--episode-length", "6"]
NAMES = ["--behavior-name", "P", "--behavior-name", "S", "--behavior-name", "G"]
FLAGS = [*SHAPE, *NAMES, "--agents", "4", "--group-size", "2", "--teams", "2"]


def write_config(project, demo, max_steps, **network):
    small = {"hidden_units": 8, "normalize": True}
    own = {"network_settings": small}
    common = {
        "max_steps": max_steps,
        "checkpoint_interval": 100,
        "keep_checkpoints": 2,
        "self_play": {"initial_elo": 900, "play_against_latest_model_ratio": 0},
        "network_settings": small | {"memory": {"sequence_length": 4, "memory_size": 6}} | network,
        "hyperparameters": {"buffer_size": 100, "batch_size": 32, "learning_rate": 0.003},
    }
    signals = {
        "extrinsic": {},
        "curiosity": own,
        "rnd": own,
        "gail": own | {"demo_path": str(demo)},
    }
    sac = common["hyperparameters"] | {"steps_per_update": 30}
    criteria = {"measure": "progress", "threshold": 0.2}, {"threshold": 1000}
    config = {
        "behaviors": {
            "P": common | {"trainer_type": "ppo", "reward_signals": signals},
            "S": common | {"trainer_type": "sac", "hyperparameters": sac},
            "G": common | {"trainer_type": "poca"},
        },
        "environment_parameters": {"level": lessons(*criteria, behavior="P")},
    }
    project.config.write_text(json.dumps(config))


@pytest.fixture(scope="module")
def original(official_trainer, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("official"))
    demo = record_demo("load", project.folder / "expert.demo", episodes=5, flags=SHAPE)
    write_config(project, demo, max_steps=300)
    command = [official_trainer, project.config, "--env", STUB, "--base-port", free_ports(1)]
    command += ["--env-args", "--scene", "load", *FLAGS]
    subprocess.run([str(word) for word in command], cwd=project.folder, check=True, timeout=170)
    return project


@pytest.fixture
def theirs(original, project):
    shutil.copytree(original.results, project.results)
    project.reconfigure = lambda *a, **k: write_config(
        project, original.folder / "expert.demo", *a, **k
    )
    return project


def deterministic_actions(model):
    """Over three steps, with memory carried along."""
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    names = ["deterministic_continuous_actions", "deterministic_discrete_actions", "recurrent_out"]
    memory, seen = np.zeros((50, 1, 6), np.float32), []
    for _ in range(3):
        feed = {
            each.name: random.random((50, *each.shape[1:]), np.float32)
            for each in session.get_inputs()
            if "obs" in each.name
        }
        feed |= {"action_masks": np.ones((50, 5), np.float32), "recurrent_in": memory}
        *actions, memory = session.run(names, feed)
        seen.append(actions)
    return [np.concatenate(kind) for kind in zip(*seen, strict=True)]


def test_weights_step_lesson_and_rating_carry_over(theirs, original, said):
    theirs.reconfigure(300)  # They are past that, so nothing is learned.
    steps = theirs.train("--resume", scene="load", stub=FLAGS).steps
    for name in "PSG":
        status = original.status()[name]
        assert steps[name] == status["final_checkpoint"]["steps"]
        assert theirs.checkpoint(name)["self_play"]["elo"] == status["elo"] != 900
        ours, official = (deterministic_actions(p.run / f"{name}.onnx") for p in (theirs, original))
        # Their SAC export forgets the tanh that it trains with.
        np.testing.assert_allclose(
            ours[0], np.tanh(official[0]) if name == "S" else official[0], atol=1e-4
        )
        np.testing.assert_array_equal(ours[1], official[1])
    assert [record["value"] for record in stub_reports(theirs.reports, "parameter")] == [11]
    afresh = [record.message for record in said.records if "afresh" in record.message]
    assert afresh == ["These parts of S start afresh: entropy (not saved)."]


def test_training_goes_on_and_every_file_of_theirs_is_kept(theirs, original):
    theirs.reconfigure(800)
    assert min(theirs.train("--resume", scene="load", stub=FLAGS).steps.values()) > 800
    now = snapshot(theirs.run)
    for path, content in snapshot(original.run).items():
        assert content in (now.get(path), now.get("from-mlagents" / path)), path
        assert path in now or path.parts[0] == "run_logs"


def test_a_missing_status_file_is_said_and_a_lesson_can_be_set(theirs, said):
    (theirs.run / "run_logs" / "training_status.json").unlink()
    theirs.reconfigure(300)
    theirs.train("--resume", "--lesson", "level=2", scene="load", stub=FLAGS)
    assert "training_status.json is missing" in said.text
    assert [record["value"] for record in stub_reports(theirs.reports, "parameter")] == [12]


def test_initialize_from_leaves_their_folder_alone(theirs, original, said):
    theirs.reconfigure(10)
    steps = theirs.train(
        "--run-id", "new", "--initialize-from", "ppo", scene="load", stub=FLAGS
    ).steps
    assert max(steps.values()) < 100
    assert said.text.count("starts from the weights in") == 3
    assert snapshot(theirs.run) == snapshot(original.run)


def test_a_network_that_does_not_fit_is_refused(theirs):
    theirs.reconfigure(300, hidden_units=12)
    with pytest.raises(RunError, match=r"network_settings have changed, since actor\.body\..* was"):
        theirs.train("--resume", scene="load", stub=FLAGS)
