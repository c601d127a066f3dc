import shutil

import pytest

from tests.training.runs import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("first"))
    project.configure(checkpoint_interval=300, keep_checkpoints=3)
    project.train("--seed", "7")
    return project


@pytest.fixture
def trained(first_run, tmp_path):
    """A copy of a finished run, whose status file still names the original's paths."""
    shutil.copytree(first_run.results, tmp_path / "results")
    return Project(tmp_path)
