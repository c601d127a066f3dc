import json
import shutil

import pytest
import torch

from simherd.cli.main import main
from tests.commands.hostile import HOSTILE
from tests.training.curricula import lessons
from tests.training.runs import Project


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """A finished run in which a simulator exited, after printing markup."""
    project = Project(tmp_path_factory.mktemp("troubled"))
    project.configure(max_steps=4000, checkpoint_interval=1000)
    faults = ["--fault", f"log:{HOSTILE}@100", "--fault", "exit:3@100"]
    project.train("--seed", 3, stub=[*faults, "--fault-once", project.folder / "once"])
    return project


@pytest.fixture
def imported(troubled, tmp_path):
    """The folder of a run as mlagents-learn leaves it, at step 77 and in its second lesson."""
    project = Project(tmp_path)
    (project.run / "3DBall").mkdir(parents=True)
    (project.run / "run_logs").mkdir()
    for name in ("3DBall.onnx", "3DBall/3DBall-77.onnx"):
        shutil.copy(troubled.run / "3DBall.onnx", project.run / name)
    checkpoint = {"Policy": {}, "global_step": {"_GlobalSteps__global_step": torch.tensor(77)}}
    torch.save(checkpoint, project.run / "3DBall" / "checkpoint.pt")
    status = {"3DBall": {"final_checkpoint": {"steps": 77}}, "gravity": {"lesson_num": 1}}
    (project.run / "run_logs" / "training_status.json").write_text(json.dumps(status))
    project.configure({"environment_parameters": {"gravity": lessons({"threshold": 1})}})
    project.config.rename(project.run / "configuration.yaml")
    return project.run


@pytest.fixture
def simherd(capsys, log_put_back):
    """Runs a command in this process. Returns its exit code, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
