import shutil
import sys
from pathlib import Path

import pytest

from simherd import registries
from tests.training.runs import Project

HERE = Path(__file__).parent


@pytest.fixture
def project(tmp_path, monkeypatch, log_put_back):
    """A working folder with the examples and `mine.py`, none of which stays imported."""
    for file in (*(HERE.parents[1] / "examples").glob("*.*"), HERE / "mine.py"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for registry in (registries.ALGORITHMS, registries.REWARD_SIGNALS, registries.ENCODERS):
        monkeypatch.setattr(registry, "plugins", {})
    yield Project(tmp_path)
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in f"{vars(module).get('__file__')} {vars(module).get('__path__')}":
            del sys.modules[name]
