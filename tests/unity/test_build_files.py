"""What is read from a build's files before it is launched."""

import shutil
import struct
import sys
from pathlib import Path

import pytest

from simherd.unity.build_files import is_cut_short, script_facts, scripting_backend
from simherd.unity.preflight import resolve_command
from tests.unity.session import raises_failure

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 15000\n"
MAC = "Game.app/Contents"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's programs")


def write(path, content=b"#!/bin/sh\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("executable", "files", "backend"),
    [
        ("Game.x86_64", ["Game_Data/il2cpp_data/x"], "il2cpp"),
        ("Game.exe", ["Game_Data/level0", "GameAssembly.dll"], "il2cpp"),
        ("run.sh", ["Game_Data/level0", "GameAssembly.so"], "il2cpp"),
        (
            f"{MAC}/MacOS/Product",
            [f"{MAC}/Resources/Data/level0", f"{MAC}/Frameworks/GameAssembly.dylib"],
            "il2cpp",
        ),
        (f"{MAC}/MacOS/Product", [f"{MAC}/Resources/Data/Managed/mscorlib.dll"], "mono"),
        ("Game.x86_64", ["Game_Data/Managed/mscorlib.dll", "GameAssembly.so"], "mono"),
        ("run.sh", ["A_Data/il2cpp_data/x", "B_Data/level0"], None),
    ],
)
def test_the_scripting_backend(tmp_path, executable, files, backend):
    for file in files:
        write(tmp_path / file)
    assert scripting_backend(write(tmp_path / executable)) == backend


@pytest.mark.parametrize(
    ("executable", "pointer"),
    [
        ("Game", "Game"),
        ("Game", "UnityPlayer.so"),
        ("Game", "Game_Data/globalgamemanagers"),
        ("Game", "Game_Data/Plugins/libgrpc_csharp_ext.x64.so"),
        ("Game.exe", "MonoBleedingEdge/EmbedRuntime/mono-2.0-bdwgc.dll"),
        (f"{MAC}/MacOS/Game", f"{MAC}/Frameworks/UnityPlayer.dylib"),
    ],
)
def test_an_lfs_pointer_in_place_of_a_needed_file_is_refused(tmp_path, executable, pointer):
    write(tmp_path / executable)
    write(tmp_path / pointer, POINTER)
    with raises_failure("build-damaged", Path(pointer).name, "Git LFS pointer"):
        resolve_command(tmp_path / executable)


def test_any_other_lfs_pointer_is_warned_about(tmp_path):
    write(tmp_path / "Game_Data/StreamingAssets/intro.mp4", POINTER)
    (warning,) = resolve_command(write(tmp_path / "Game")).warnings
    assert "intro.mp4 is only a Git LFS pointer" in warning


@linux_only
@pytest.mark.parametrize("name", ["Game", "UnityPlayer.so"])
@pytest.mark.parametrize("size", [30, 5000])
def test_a_program_that_is_cut_short(tmp_path, name, size):
    whole = Path(shutil.which("sh")).read_bytes()
    game = write(tmp_path / "Game", whole)
    assert resolve_command(game) == ((str(game),), ())
    write(tmp_path / name, whole[:size])
    with raises_failure("build-damaged", f"{name} is cut short"):
        resolve_command(game)


def test_an_empty_program(tmp_path):
    with raises_failure("build-damaged", "empty"):
        resolve_command(write(tmp_path / "Game", b""))


def test_a_windows_program_is_measured_by_its_sections(tmp_path):
    header = b"MZ".ljust(60) + struct.pack("<I4sHH12xH2x", 64, b"PE", 0x8664, 1, 0)
    program = (header + struct.pack("<16xII16x", 512, 1024)).ljust(1536)
    assert not is_cut_short(write(tmp_path / "Game.exe", program))
    assert is_cut_short(write(tmp_path / "Game.exe", program[:-1]))
    assert not is_cut_short(Path(sys.executable))


@linux_only
@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"#!/bin/sh\r\n", "CRLF"),
        (b"#!/bin/sh -e\r\n", "CRLF"),
        (b"#!/usr/bin/env bash\r\n", "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"#!/bin/nosuchsh\n", "interpreter /bin/nosuchsh"),
        (b"#! /usr/bin/env nosuchsh\n", "interpreter nosuchsh"),
    ],
)
def test_a_script_that_cannot_start(tmp_path, start, words):
    with raises_failure("missing-lib", words):
        resolve_command(write(tmp_path / "run.sh", start))


@pytest.mark.parametrize(
    ("name", "text", "drops"),
    [
        ("run.sh", b"#!/bin/bash\n./Game\n", True),
        ("run.sh", b'#!/bin/bash\n./Game "${@}"\n', False),
        ("run.py", b"#!/usr/bin/python3\nmain()\n", False),
        ("run.bat", b"%~dp0Game.exe\r\n", True),
        ("run.bat", b"%~dp0Game.exe %*\r\n", False),
    ],
)
def test_whether_a_script_drops_its_arguments(tmp_path, name, text, drops):
    assert ("drops_arguments" in script_facts(write(tmp_path / name, text))) == drops
