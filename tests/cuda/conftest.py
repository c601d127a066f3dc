import pytest
import torch


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")
