import pytest
import torch

from tests.training.runs import Project


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
