"""Inspects a build's files: its scripting backend, damaged files, and wrapper scripts."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from simherd.diagnosis.evidence import KnownFailure

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://git-lfs\.github\.com/spec/")
_LARGEST_LFS_POINTER = 1024
_MOST_FILES = 20_000
ENGINE_LIBRARIES = ("UnityPlayer.so", "UnityPlayer.dll")
_BESIDE_THE_PLAYER = (*ENGINE_LIBRARIES, "GameAssembly.so", "GameAssembly.dll", "MonoBleedingEdge")
_ESSENTIAL = re.compile(
    r"(UnityPlayer|GameAssembly|(lib)?mono(bdwgc)?-2\.0.*)\.(so|dll|dylib)"
    r"|(lib)?grpc_csharp_ext(\.x64)?\.(so|dll|dylib|bundle)"
    r"|globalgamemanagers(\.assets)?|data\.unity3d|level0|sharedassets0\.assets|global-metadata\.dat"
    r"|(mscorlib|Assembly-CSharp|UnityEngine\.CoreModule|Unity\.ML-Agents|Grpc\.Core)\.dll"
)
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"

_LONGEST_READ = 64 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_SHELL = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
_USES_ARGUMENTS = re.compile(rb"\$\{?[@*1-9]|%~?\w*[*1-9]|\bgetopts\b|(?m:^\s*(source|\.) )")


def data_folder(executable: Path) -> Path:
    if bundle := _bundle_contents(executable):
        return bundle / "Resources" / "Data"
    return executable.with_name(f"{executable.stem}_Data")


def scripting_backend(executable: Path) -> str | None:
    """`mono` or `il2cpp`, or None if the files do not tell."""
    data = _found_data_folder(executable)
    if data and os.path.exists(data / "Managed" / "mscorlib.dll"):
        return "mono"
    libraries = [executable.with_name(f"GameAssembly.{suffix}") for suffix in ("so", "dll")]
    if bundle := _bundle_contents(executable):
        libraries = [bundle / "Frameworks" / "GameAssembly.dylib"]
    if data and any(map(os.path.exists, [data / "il2cpp_data", *libraries])):
        return "il2cpp"
    return None


def lfs_pointers(executable: Path) -> list[Path]:
    """The build's files that Git LFS has left as pointers."""
    files = itertools.islice(_files_of(executable), _MOST_FILES)
    return [file for file in files if _is_lfs_pointer_file(file)]


def is_lfs_pointer(content: bytes) -> bool:
    return bool(_LFS_POINTER.match(content))


def is_essential(file: Path) -> bool:
    """Whether a player needs this file in order to start and connect."""
    return bool(_ESSENTIAL.fullmatch(file.name)) and "StreamingAssets" not in file.parts


def is_cut_short(program: Path) -> bool:
    """Whether a Linux or Windows program ends before the parts that its header lists."""
    try:
        with program.open("rb") as file:
            return _declared_size(file) > os.fstat(file.fileno()).st_size
    except struct.error:
        return True
    except (OSError, ValueError):
        return False


def _declared_size(file: BinaryIO) -> int:
    def read(offset: int, layout: str) -> tuple[int, ...]:
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    magic = file.read(len(_ELF_64_LITTLE_ENDIAN))
    if magic == _ELF_64_LITTLE_ENDIAN:
        table, entry_size, count = read(32, "<Q14xHH")
        parts = [read(table + index * entry_size, "<8xQ16xQ") for index in range(count)]
    elif magic.startswith(b"MZ"):
        (header,) = read(60, "<I")
        count, optional_size = read(header, "<6xH12xH")
        table = header + 24 + optional_size
        parts = [read(table + index * 40, "<16xII") for index in range(count)]
    else:
        return 0
    # Each part is an offset and a size, in either order. An empty one is not in the file.
    return max((sum(part) for part in parts if all(part)), default=0)


def _bundle_contents(executable: Path) -> Path | None:
    folder = executable.parent
    return folder.parent if folder.parts[-2:] == ("Contents", "MacOS") else None


def _found_data_folder(executable: Path) -> Path | None:
    """Finds the data folder. A wrapper script is assumed to start the only build beside it."""
    if os.path.isdir(named := data_folder(executable)):
        return named
    others = list(itertools.islice(executable.parent.glob("*_Data"), 2))
    return others[0] if len(others) == 1 else None


def _files_of(executable: Path) -> Iterator[Path]:
    yield executable
    if bundle := _bundle_contents(executable):
        places = [bundle]
    else:
        places = [executable.with_name(name) for name in _BESIDE_THE_PLAYER]
        places += filter(None, [_found_data_folder(executable)])
    for place in places:
        yield place
        for folder, _, names in os.walk(place):
            yield from (
                file for name in sorted(names) if (file := Path(folder, name)) != executable
            )


def _is_lfs_pointer_file(file: Path) -> bool:
    try:
        is_small = file.is_file() and file.stat().st_size <= _LARGEST_LFS_POINTER
        return is_small and is_lfs_pointer(file.read_bytes())
    except OSError:
        return False


def check_script(executable: Path) -> None:
    """Raises a `KnownFailure` for a script that the system cannot start."""
    first_line = _start_of(executable).partition(b"\n")[0]
    if sys.platform == "win32":
        return
    if first_line.startswith(_BYTE_ORDER_MARK + b"#!"):
        raise KnownFailure(
            "missing-lib",
            f"The script {executable} begins with a byte order mark, which hides its #! line.",
            "Save it as UTF-8 without BOM.",
        )
    words = os.fsdecode(first_line).removeprefix("#!").split()
    if not first_line.startswith(b"#!") or not words:
        return
    through_env = Path(words[0]).name == "env" and len(words) == 2
    # Some interpreters overlook a carriage return after an option. No shell does.
    if first_line.endswith(b"\r") and (len(words) == 1 or through_env or _SHELL.match(first_line)):
        raise KnownFailure(
            "missing-lib",
            f"The script {executable} has Windows line endings (CRLF), so its #! line names no "
            "interpreter.",
            f"Save it with LF line endings, or run: dos2unix {shlex.quote(str(executable))}",
        )
    interpreter = words[1] if through_env and not words[1].startswith("-") else words[0]
    if not (shutil.which(interpreter) or os.path.exists(interpreter)):
        raise KnownFailure(
            "missing-lib",
            f"The script {executable} needs the interpreter {interpreter}, which is not installed.",
            "Install it, or correct the script's #! line.",
        )


def script_facts(executable: Path) -> dict[str, str]:
    """Returns facts for the diagnosis: whether this is a `wrapper`, and `drops_arguments`."""
    text = _start_of(executable)
    is_batch_file = executable.suffix.lower() in (".bat", ".cmd")
    if not (is_batch_file or text.startswith(b"#!")):
        return {}
    facts = {"wrapper": str(executable)}
    if (is_batch_file or _SHELL.match(text)) and not _USES_ARGUMENTS.search(text):
        facts["drops_arguments"] = "yes"
    return facts


def _start_of(executable: Path) -> bytes:
    try:
        with executable.open("rb") as file:
            return file.read(_LONGEST_READ)
    except OSError:
        return b""
