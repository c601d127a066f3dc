"""Keeps the log that a living player writes from filling the disk.

Unity opens its -logFile itself, so the file is shortened under it: the newest lines are copied to
just behind the start, and the rest is cut off. A player that appends goes on from there. One that
keeps its own position leaves a hole, which takes no space on a disk that has sparse files, and is
closed once the player has ended.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
from pathlib import Path
from typing import BinaryIO

from simherd.diagnosis import logs
from simherd.diagnosis.evidence import KnownFailure
from simherd.diagnosis.logs import GAP_NOTE, HEAD_BYTES, TAIL_BYTES, LogFollower

LARGEST_LOG = 16 << 20
_SMALLEST_LIMIT = 512 << 10
_SHARE_OF_FREE_SPACE = 32
_SMALL_HOLE = 64 << 20
"""APFS fills in holes of some megabytes, and leaves larger ones open."""
_COPY_ATTEMPTS = 3
_FSCTL_SET_SPARSE = 0x900C4


class PlayerLogFollower(LogFollower):
    """Follows a player's -logFile and keeps it small. One that the user named is never cut."""

    def __init__(self, path: Path, is_ours: bool) -> None:
        super().__init__(path)
        self._is_ours = is_ours
        self._checked_size = 0
        self._kept_end = 0
        """Where the last cut left the end of the file."""
        self._cut_size = 0
        """The file's size before that cut, which is as far as a hole reaches."""
        self._has_warned = False

    def keep_small(self) -> str | None:
        """Shortens the log if it has grown too large, and returns a warning the first time.

        Call it often. It raises a `KnownFailure` if the player must be ended.
        """
        size = self.size()
        if abs(size - self._checked_size) < _SMALLEST_LIMIT:
            return None
        self._checked_size = size
        try:
            free = shutil.disk_usage(self.path.parent).free
            hole = self._hole(size)
        except OSError:
            return None  # The folder was moved, which the run reports.
        if size - hole <= max(_SMALLEST_LIMIT, min(LARGEST_LOG, free // _SHARE_OF_FREE_SPACE)):
            return None

        line = None if self._has_warned else self._flooding_line(size)
        filled_hole = hole if hole and not self._is_sparse(hole) else 0
        # Where a hole is filled with zeros, each cut would only make the player write them again.
        was_cut = self._is_ours and filled_hole <= _SMALL_HOLE and self._cut()
        if self._is_ours and (filled_hole if was_cut else size) > free // 2:
            raise KnownFailure(
                "log-flood",
                f"The player's log, {self.path}, had grown to {size >> 20} MiB with {free >> 20} "
                "MiB free, and cannot be shortened while the player runs, so simherd ended the "
                f"player. Its commonest line is: {self._flooding_line(self.size())}",
            )
        if line is None:
            return None
        self._has_warned = True
        if was_cut:
            outcome = "simherd keeps only its start and its newest lines"
        elif self._is_ours:
            outcome = "simherd cannot shorten it, and restarts the player before the disk is full"
        else:
            outcome = (
                "It is your own -logFile, so simherd leaves it whole, and it may fill the disk"
            )
        return (
            f"The player's log, {self.path}, is growing large. {outcome}. Its commonest line is:\n"
            f"    | {line}"
        )

    def close(self) -> None:
        """Once the player has ended, leaves a small file without a hole."""
        size = self.size()
        with contextlib.suppress(OSError):
            hole = self._hole(size)
            limit = _SMALLEST_LIMIT if self._has_warned else LARGEST_LOG
            if self._is_ours and size - hole > limit:
                self._cut()
            elif hole:
                with self.path.open("r+b", buffering=0) as file:
                    self._move_end(file, self._kept_end, size - self._cut_size, b"")
        super().close()

    def _flooding_line(self, size: int) -> str:
        return logs.commonest_line(logs.read_log(self.path, max(0, size - HEAD_BYTES), size))

    def _hole(self, size: int) -> int:
        """How many bytes the player has skipped by writing on at its old position."""
        if not self._file or not 0 < self._cut_size < size:
            return 0
        self._file.seek(self._kept_end)
        return self._cut_size - self._kept_end if self._file.read(1) == b"\0" else 0

    def _is_sparse(self, hole: int) -> bool:
        assert self._file
        status = os.fstat(self._file.fileno())
        if sys.platform == "win32":
            return bool(status.st_file_attributes & stat.FILE_ATTRIBUTE_SPARSE_FILE)
        return status.st_blocks * 512 < status.st_size - hole // 2

    def _cut(self) -> bool:
        try:
            with self.path.open("r+b", buffering=0) as file:
                _allow_holes(file)
                self._move_end(file, HEAD_BYTES, TAIL_BYTES, GAP_NOTE)
        except OSError:  # On Windows the player may share its file for reading only.
            return False
        return True

    def _move_end(self, file: BinaryIO, position: int, count: int, note: bytes) -> None:
        """Makes the file end with `note` and its last `count` bytes, from `position` on."""
        # What the player writes between the copy and the cut is lost, so copy again if it did.
        for _ in range(_COPY_ATTEMPTS):
            size = file.seek(0, os.SEEK_END)
            file.seek(size - count)
            newest = file.read(count).lstrip(b"\0")
            file.seek(position)
            file.write(note + newest)
            if file.seek(0, os.SEEK_END) == size:
                break
        start = position + len(note)
        end = file.truncate(start + len(newest))
        self._kept_end = self._checked_size = end
        self._cut_size = size

        def moved(offset: int) -> int:
            return offset if offset <= position else max(start, end - (size - offset))

        self.offset, self.healthy_offset = moved(self.offset), moved(self.healthy_offset)


def _allow_holes(file: BinaryIO) -> None:
    """NTFS fills a hole with zeros unless the file is marked as sparse."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt
        from ctypes import wintypes

        handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
        returned = ctypes.byref(wintypes.DWORD())
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, returned, None
        )
