"""Which .demo files a behavior's settings name. Loads no torch, so it can be checked first."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings
from simherd.settings.behavior import GAILSettings


def demo_paths(settings: BehaviorSettings) -> Iterator[tuple[str, str]]:
    """Each key that names demonstrations, with its value."""
    if isinstance(gail := settings.reward_signals.get("gail"), GAILSettings):
        yield "reward_signals.gail.demo_path", gail.demo_path
    if settings.behavioral_cloning:
        yield "behavioral_cloning.demo_path", settings.behavioral_cloning.demo_path


def demo_files(key: str, demo_path: str) -> list[Path]:
    path = Path(demo_path).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise SettingsError(
            f"{key}: there is no {path.absolute()}. Give a .demo file or a folder of them; a "
            "relative path starts from the working folder."
        )
    # macOS puts a hidden `._NAME.demo` beside each file that it zips or copies to another disk.
    found = (file for file in path.glob("*.demo") if not file.name.startswith("._"))
    if files := sorted(file for file in found if file.is_file()):
        return files
    raise SettingsError(f"{key}: {path} holds no .demo file. Folders inside it are not searched.")
