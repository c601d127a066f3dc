from pathlib import Path

import pytest

from simherd.unity.players import find_player, player_arguments, users_log_file
from tests.unity.session import raises_failure

MAC = "Game.app/Contents/MacOS"


def build(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()


@pytest.mark.parametrize(
    ("platform", "given", "found", "others"),
    [
        ("linux", "Game", "Game.x86_64", ["Game.x86", "Game"]),
        ("linux", "Game.exe", "Game.x86_64", ["Game.exe"]),
        ("linux", "Game", "Game.x86", []),
        ("linux", "Game.x86", "Game.x86", ["Game.x86_64"]),
        ("linux", "Game.x86_64", "Game", []),
        ("linux", "my.apps/Game v1.2", "my.apps/Game v1.2.x86_64", []),
        ("linux", "[a].exe/run.sh", "[a].exe/run.sh", []),
        ("darwin", "Game", f"{MAC}/Game", [f"{MAC}/Another"]),
        ("darwin", "Game.app/", f"{MAC}/Product Name", [f"{MAC}/.DS_Store"]),
        ("darwin", f"{MAC}/Product", f"{MAC}/Product", []),
        ("win32", "Game.x86_64", "Game.exe", ["Game/Other.exe"]),
        ("win32", "Game", "Game/Zoo.exe", ["Game/UnityCrashHandler64.exe", "Game/A.dll"]),
    ],
)
def test_a_build_is_found(tmp_path, platform, given, found, others):
    build(tmp_path, found, *others)
    assert find_player(f"{tmp_path}/{given}", platform) == tmp_path / found


def test_a_relative_path_becomes_absolute(tmp_path, monkeypatch):
    build(tmp_path, "Game.x86_64")
    monkeypatch.chdir(tmp_path)
    assert find_player("Game", "linux") == Path.cwd() / "Game.x86_64"


@pytest.mark.parametrize(("given", "words"), [("Build/Gaem", "no player"), ("Build", "a folder")])
def test_a_miss_lists_what_was_tried_and_what_is_near(tmp_path, given, words):
    build(tmp_path, "Build/Game.x86_64", "Build/notes.txt")
    with raises_failure("exe-not-found", words, f"{tmp_path / given}.x86_64") as caught:
        find_player(tmp_path / given, "linux")
    assert caught.value.fix.endswith(f"Nearby: {tmp_path / 'Build' / 'Game.x86_64'}")


@pytest.mark.parametrize(
    ("no_graphics", "extra", "expected"),
    [
        (False, [], "--mlagents-port 5006 -logFile ours"),
        (
            True,
            ["--level", "2"],
            "-nographics -batchmode --mlagents-port 5006 -logFile ours --level 2",
        ),
        (False, ["-LOGFILE", "mine"], "--mlagents-port 5006 -LOGFILE mine"),
    ],
)
def test_launch_arguments(no_graphics, extra, expected):
    assert player_arguments(5006, no_graphics, Path("ours"), extra) == expected.split()


def test_the_users_log_file():
    assert users_log_file(["-logfile", "mine"]) == Path.cwd() / "mine"
    assert users_log_file(["-logFile", "-"]) is None
    assert users_log_file(["-logFile"]) is None
