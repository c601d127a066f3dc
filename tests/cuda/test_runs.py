"""Whole runs on a card, as users start them."""

import subprocess
import sys

import onnxruntime
import pytest

from tests.support import free_ports
from tests.training import runs
from tests.training.runs import Project, same_weights

CAMERA = ["--agents", "4", "--camera", "84x84", "--branches", "3", "--continuous", "2"]
MEMORY = {"memory": {"sequence_length": 4, "memory_size": 8}}
NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def no_device_is_named(monkeypatch):
    monkeypatch.setattr(runs, "ON_DEVICE", [])


def learn(project, *flags, environment=None, status=0):
    stub = [*CAMERA, "--group-size", "2"]
    with project.command(*flags, scene="load", stub=stub, environment=environment) as command:
        assert command.finish() == status, command.stdout + command.stderr
    return command.stdout + command.stderr


def with_a_camera(folder, max_steps=500, **settings):
    folder.mkdir(exist_ok=True)
    project = Project(folder)
    network = {"hidden_units": 64} | settings.pop("network_settings", {})
    project.configure(name=None, max_steps=max_steps, network_settings=network, **settings)
    return project


def test_a_run_moves_between_a_card_and_a_machine_without_one(tmp_path):
    steps = []
    for max_steps, environment in ((500, None), (1000, NO_CARD), (1500, None)):
        project = with_a_camera(tmp_path, max_steps, network_settings=MEMORY)
        said = learn(project, "--resume-if-exists", environment=environment)
        assert ("Load is on cuda" in said) == (environment is None)
        assert "UserWarning" not in said
        assert "afresh" not in said
        steps.append(project.checkpoint("Load")["optimizers"]["main"]["steps"])
    assert 0 < steps[0] < steps[1] < steps[2]
    onnxruntime.InferenceSession(project.run / "Load.onnx")


@pytest.mark.parametrize(
    "settings",
    [
        {"network_settings": MEMORY},
        {"network_settings": {"vis_encode_type": "resnet"}},
        {"trainer_type": "poca"},
        {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 20}},
    ],
    ids=["memory", "resnet", "poca", "sac"],
)
def test_a_seed_repeats_a_run(settings, tmp_path):
    weights = []
    for name in ("first", "second"):
        project = with_a_camera(tmp_path / name, **settings)
        assert "UserWarning" not in learn(project, "--seed", 3, "--torch-device", "cuda")
        weights.append(project.checkpoint("Load")["weights"])
    assert same_weights(*weights)


def test_a_small_network_never_starts_cuda(tmp_path):
    script = "import simherd, sys, torch; simherd.train(sys.argv[1], env='stub:balance', "
    script += "base_port=int(sys.argv[2])); sys.exit(torch.cuda.is_initialized())"
    command = [sys.executable, "-c", script, Project(tmp_path).config, str(free_ports(1))]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


def test_a_card_that_is_hidden_or_not_there_is_refused_with_the_fix(tmp_path):
    project = with_a_camera(tmp_path)
    said = learn(project, "--torch-device", "cuda", environment=NO_CARD, status=2)
    assert "CUDA_VISIBLE_DEVICES" in said
    said = learn(project, "--torch-device", "cuda:99", status=2)
    assert "--torch-device cuda:99 cannot be used" in said
    assert "Devices count from cuda:0" in said


FAILING_ENCODER = """
import torch

class Encoder(torch.nn.Module):
    def __init__(self, specs, units):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(specs[0].shape[0], units), 0

    def forward(self, observations):
        values = observations[0]
        self.calls += self.training
        if self.calls > 40:
            {}
        return self.layer(values)
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "values = values[values.new_full((len(values),), 10**6).long()]",
            "CUDA_LAUNCH_BLOCKING=1, or",
        ),
        ("values.new_empty(1 << 42)", "ran out of memory on the GPU"),
    ],
    ids=["CUDA is lost for good", "out of memory"],
)
def test_a_failure_on_the_card_is_named_and_the_run_resumes(fault, words, project):
    (module := project.folder / "failing.py").write_text(FAILING_ENCODER.format(fault))
    project.configure(max_steps=3000, network_settings={"encoder": "failing:Encoder"})
    with project.command("--torch-device", "cuda") as command:
        assert command.finish() == 1, command.stderr
    assert words in command.stderr, command.stderr
    assert project.checkpoint()["step"] >= 600
    onnxruntime.InferenceSession(project.run / "3DBall.onnx")
    module.write_text(FAILING_ENCODER.format("pass"))
    with project.command("--torch-device", "cuda", "--resume") as command:
        assert command.finish() == 0, command.stderr
