"""What can be known to be wrong with a player before it is launched."""

from __future__ import annotations

import errno
import os
import platform
import shlex
import stat
import sys
from pathlib import Path
from typing import NamedTuple

from simherd.diagnosis.evidence import KnownFailure
from simherd.unity import build_files
from simherd.unity.players import find_player

_STUB_PREFIX = "stub:"
_SYSTEMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
_MACH_O_MAGICS = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_ELF_MACHINES = {0x03: "x86", 0x28: "arm", 0x3E: "x86_64", 0xB7: "aarch64", 0xF3: "riscv64"}
_ELF_MACHINE_OFFSET = 18
_BINFMT = Path("/proc/sys/fs/binfmt_misc")
_NO_PROGRAM = (errno.ENOEXEC, getattr(errno, "EBADMACHO", errno.ENOEXEC))
_WINDOWS_OTHER_CPU = 216  # ERROR_EXE_MACHINE_TYPE_MISMATCH
_LFS_FIX = "Install Git LFS, and run `git lfs pull` in the repository that holds the build."


class CheckedPlayer(NamedTuple):
    """Holds the command that starts a player, and warnings about its build."""

    command: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def resolve_command(path: str | os.PathLike[str]) -> CheckedPlayer:
    """Returns the command for a build path, or raises a `KnownFailure` if it cannot run here."""
    given = os.fspath(path)
    if given.startswith(_STUB_PREFIX) and not os.path.exists(given):
        scene = given.removeprefix(_STUB_PREFIX)
        return CheckedPlayer((sys.executable, "-P", "-m", "unity_stub", "--scene", scene))
    executable = find_player(given)
    warnings = _check_lfs_pointers(executable.resolve())
    _check_target(executable)
    _check_whole(executable.resolve())
    _check_permission(executable)
    build_files.check_script(executable)
    _check_data_folder(executable)
    return CheckedPlayer((str(executable),), warnings)


def launch_failure(executable: Path, error: OSError) -> KnownFailure:
    """Explains an error from the system call that starts the player."""
    reason = error.strerror or str(error)
    if isinstance(error, PermissionError):
        return KnownFailure("no-exec-bit", f"{executable} may not be executed: {reason}.")
    if isinstance(error, FileNotFoundError) and executable.exists():
        return KnownFailure(
            "missing-lib",
            f"{executable} exists, but the loader that it names does not.",
            "Use a system with glibc (not Alpine). A 32-bit build needs the 32-bit libraries.",
        )
    if isinstance(error, FileNotFoundError):
        return KnownFailure("exe-not-found", f"{executable} is gone.")
    cannot_run = f"This system cannot run {executable}: {reason}."
    if sys.platform == "darwin" and error.errno == errno.EBADARCH:
        fix = "On Apple silicon, an Intel build needs Rosetta: softwareupdate --install-rosetta"
        return KnownFailure("wrong-arch", cannot_run, fix)
    if getattr(error, "winerror", None) == _WINDOWS_OTHER_CPU:
        return KnownFailure("wrong-arch", cannot_run)
    if error.errno not in _NO_PROGRAM:
        return KnownFailure(
            "sim-exit", cannot_run, "Start it by hand, to see what the system says."
        )
    system, _ = _target(_head(executable))
    if system == "Linux":  # Its header is whole, yet names a CPU that is unknown here.
        return KnownFailure("wrong-arch", cannot_run)
    return KnownFailure(
        "build-damaged",
        f"{executable} is no program that this system can run: {reason}.",
        "Copy or download the whole build again, and unpack it. A script must begin with #!.",
    )


def _check_lfs_pointers(executable: Path) -> tuple[str, ...]:
    pointers = build_files.lfs_pointers(executable)
    if not pointers:
        return ()
    needed = [file for file in pointers if file == executable or build_files.is_essential(file)]
    summary = f"{(needed or pointers)[0]} is only a Git LFS pointer, not the file itself."
    if len(pointers) > 1:
        summary += f" The build has {len(pointers)} such files."
    if needed:
        raise KnownFailure("build-damaged", summary, _LFS_FIX)
    return (f"{summary} {_LFS_FIX}",)


def _check_whole(executable: Path) -> None:
    fix = "Copy or download the whole build again, and check that the disk is not full."
    if executable.stat().st_size == 0:
        raise KnownFailure("build-damaged", f"{executable} is an empty file.", fix)
    for program in (executable, *map(executable.with_name, build_files.ENGINE_LIBRARIES)):
        if build_files.is_cut_short(program):
            size = program.stat().st_size
            raise KnownFailure("build-damaged", f"{program} is cut short, at {size:,} bytes.", fix)


def _head(executable: Path) -> bytes:
    try:
        with executable.open("rb") as file:
            return file.read(_ELF_MACHINE_OFFSET + 2)
    except OSError:
        return b""  # A program may be executable without being readable.


def _check_target(executable: Path) -> None:
    head = _head(executable)
    system, cpu = _target(head)
    host_system, host_cpu = _SYSTEMS.get(sys.platform), platform.machine()
    if system is None or host_system is None:
        return
    runs_natively = cpu in (None, host_cpu) or (cpu, host_cpu) == ("x86", "x86_64")
    if (system == host_system and runs_natively) or _has_emulator(head):
        return
    target = f"{system} on {cpu}" if cpu else system
    raise KnownFailure(
        "wrong-arch",
        f"{executable} is a build for {target}; this machine is {host_system} on {host_cpu}.",
        f"Build the player for {host_system} on {host_cpu}.",
    )


def _target(head: bytes) -> tuple[str | None, str | None]:
    if head.startswith(b"\x7fELF"):
        machine = int.from_bytes(head[_ELF_MACHINE_OFFSET:], "little")
        return "Linux", _ELF_MACHINES.get(machine)
    if head.startswith(b"MZ"):
        return "Windows", None
    return ("macOS" if head.startswith(_MACH_O_MAGICS) else None), None


def _has_emulator(head: bytes) -> bool:
    """Whether Linux has a handler for this foreign program, such as WSL, QEMU or Rosetta."""
    for handler in _BINFMT.glob("*"):
        try:
            lines = handler.read_text().splitlines()
            fields = dict(line.split(" ", 1) for line in lines if " " in line)
            magic = bytes.fromhex(fields["magic"])
            mask = bytes.fromhex(fields.get("mask", "ff" * len(magic)))
        except (OSError, KeyError, ValueError):
            continue
        same = all(not (a ^ b) & keep for a, b, keep in zip(head, magic, mask, strict=False))
        if same and lines[0] == "enabled" and fields.get("offset") == "0":
            return True
    return False


def _check_permission(executable: Path) -> None:
    if sys.platform != "win32" and not os.access(executable, os.X_OK):
        if executable.stat().st_mode & stat.S_IXUSR and _is_mounted_noexec(executable):
            raise KnownFailure(
                "no-exec-bit",
                f"{executable} is on a disk that is mounted noexec.",
                "Copy the build folder to a disk that allows programs.",
            )
        raise KnownFailure(
            "no-exec-bit",
            f"{executable} is not executable; zip files and uploads lose that permission.",
            f"Run: chmod +x {shlex.quote(str(executable))}",
        )


def _is_mounted_noexec(path: Path) -> bool:
    if sys.platform == "linux":
        return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)
    return False


def _check_data_folder(executable: Path) -> None:
    """Requires the data folder of a native player. A wrapper script needs none."""
    folder = executable.resolve().parent
    if not any((folder / engine).exists() for engine in build_files.ENGINE_LIBRARIES):
        return
    expected = build_files.data_folder(executable.resolve())
    if executable.suffix not in (".x86_64", ".x86", ".exe"):
        return
    if expected.is_dir() or (folder / "Data").is_dir():
        return
    fix = None
    if others := [path.name for path in folder.glob("*_Data")]:
        fix = f"Rename {others[0]} to {expected.name}, or give the executable its old name back."
    raise KnownFailure("missing-data", f"The player's data folder, {expected}, is missing.", fix)
