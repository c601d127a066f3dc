import logging

import pytest
import torch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "Policy.onnx"


@pytest.fixture(autouse=True)
def _seeded_and_with_the_log_put_back(monkeypatch):
    torch.manual_seed(0)
    logger = logging.getLogger("simherd")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
