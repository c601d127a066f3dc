import pytest

from tests.cluster.network import two_machines, why_no_namespaces
from tests.training.runs import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def machines():
    pytest.importorskip("ray")
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with two_machines() as both:
        yield both
