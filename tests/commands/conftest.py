import logging

import pytest

from simherd.cli.main import main
from tests.training.runs import Project

HOSTILE = "<img src=x onerror=alert(1)> [red]$\\frac$"


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """A finished run in which a simulator exited, after printing markup."""
    project = Project(tmp_path_factory.mktemp("troubled"))
    project.configure(max_steps=4000, checkpoint_interval=1000)
    faults = ["--fault", f"log:{HOSTILE}@100", "--fault", "exit:3@100"]
    project.train("--seed", 3, stub=[*faults, "--fault-once", project.folder / "once"])
    return project


@pytest.fixture
def simherd(capsys, monkeypatch):
    """Runs a command in this process. Returns its exit code, stdout and stderr."""
    logger = logging.getLogger("simherd")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
