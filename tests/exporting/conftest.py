import pytest
import torch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "Policy.onnx"


@pytest.fixture(autouse=True)
def _seeded(log_put_back):
    torch.manual_seed(0)
