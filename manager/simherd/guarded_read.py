"""The one way to read a run's files, any of which may be damaged or come from a stranger.

Each function raises `FileNotFoundError` for a missing file, and `UnreadableFile` for all else.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

MIB = 1 << 20
LARGEST_JSON = 16 * MIB
LARGEST_MODEL = 2048 * MIB  # Protobuf can hold no more.
LARGEST_EVENT_LOG = 1024 * MIB
_LONGEST_LINE = MIB
_LFS_POINTER = b"version https://git-lfs"


class UnreadableFile(Exception):
    """A file cannot be used. The text is the reason, to stand in brackets after its name."""


@contextlib.contextmanager
def reading(path: Path, limit: int) -> Iterator[BinaryIO]:
    """Opens a regular file of at most `limit` bytes.

    What wrong content makes a parser raise is open-ended, so any exception in the body counts
    as damage.
    """
    with as_damage():
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe would block, and /dev/zero never ends.
            raise UnreadableFile("it is a folder, a pipe or a device")
        if status.st_size > limit:
            raise UnreadableFile(
                f"its {status.st_size:,} bytes are over the limit of {limit // MIB:,} MiB"
            )
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UnreadableFile("it is a Git LFS pointer; run `git lfs pull`")
            file.seek(0)
            yield file


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """For code that takes a file's content apart."""
    try:
        yield
    except (FileNotFoundError, UnreadableFile):
        raise
    except Exception as error:
        raise UnreadableFile(_reason(error)) from error


def read_bytes(path: Path, limit: int) -> bytes:
    with reading(path, limit) as file:
        return file.read(os.fstat(file.fileno()).st_size)


def read_json_object(path: Path) -> dict[str, Any]:
    with reading(path, LARGEST_JSON) as file:
        content = json.load(file)
    if not isinstance(content, dict):
        raise UnreadableFile("it holds no JSON object")
    return content


def read_json_lines(path: Path) -> Iterator[dict[str, Any] | None]:
    """Yields each line's object, or None for a damaged line, such as one cut off by a kill."""
    with reading(path, LARGEST_EVENT_LOG) as file:
        while line := file.readline(_LONGEST_LINE):
            try:
                content = json.loads(line)
            except (ValueError, RecursionError):
                content = None
            if line.strip():
                yield content if isinstance(content, dict) else None


def checked_archive(file: BinaryIO) -> zipfile.ZipFile:
    """Opens an uncompressed zip file, as torch and NumPy write, and verifies its checksums.

    torch does not verify them, and would load flipped bits.
    """
    size = os.fstat(file.fileno()).st_size
    if not zipfile.is_zipfile(file):
        raise UnreadableFile(f"its {size:,} bytes are no whole archive")
    archive = zipfile.ZipFile(file)
    if (unpacked := sum(entry.file_size for entry in archive.infolist())) > size:
        raise UnreadableFile(f"its {size:,} bytes would unpack to {unpacked:,}")
    if damaged := archive.testzip():
        raise UnreadableFile(f"wrong checksum in {damaged[:60]}")
    file.seek(0)
    return archive


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError):
        return f"it lacks {str(error)[:120]}"
    return str(error).partition("\n")[0][:160] or type(error).__name__
