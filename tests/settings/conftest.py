from collections.abc import Callable
from pathlib import Path

import pytest

from simherd.errors import SettingsError
from simherd.settings import LoadedSettings, load_settings


@pytest.fixture
def write(tmp_path: Path) -> Callable[[str | bytes], Path]:
    def write(content: str | bytes) -> Path:
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write) -> Callable[..., LoadedSettings]:
    return lambda content, overrides={}: load_settings(write(content), overrides)


@pytest.fixture
def refusal(load) -> Callable[..., str]:
    """The message with which a config is refused."""

    def refusal(*arguments) -> str:
        with pytest.raises(SettingsError) as raised:
            load(*arguments)
        return str(raised.value)

    return refusal
