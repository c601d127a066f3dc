import compileall
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import free_ports

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests load onnxruntime themselves.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The tests start hundreds of interpreters, which must not each compile the source.
    if not hasattr(config, "workerinput"):
        for package in ("manager", "unity_stub"):
            compileall.compile_dir(config.rootpath / package, quiet=1)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Tests run side by side, and threads that wait for a busy core are ten times slower."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def all_digits_on_a_card():
    """By default cuDNN multiplies with only three, which is too few to compare results."""
    if torch := sys.modules.get("torch"):
        torch.backends.cudnn.allow_tf32 = False


def _folder_from(variable, holds):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to the folder that holds {holds}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def corpus():
    return _folder_from("SIMHERD_CORPUS", "real configs, demos, models and player logs")


@pytest.fixture(scope="session")
def peers():
    return _folder_from("SIMHERD_PEERS", "the official ML-Agents and an old gRPC client")


@pytest.fixture(scope="session")
def official_trainer(peers):
    program = peers.absolute() / "mlagents" / "bin" / "mlagents-learn"
    if not program.exists():
        pytest.skip(f"the peer has no trainer; run `install-peers {peers} --trainer`")
    return program


@pytest.fixture
def free_port():
    return free_ports(1)


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("simherd"), "propagate", True)
    caplog.set_level(logging.INFO, "simherd")
    return caplog


@pytest.fixture
def log_put_back(monkeypatch):
    """For tests that run a command in this process, which sends the log to the console."""
    logger = logging.getLogger("simherd")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
