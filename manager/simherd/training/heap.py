"""Returns the memory that gradient steps have freed to the system."""

from __future__ import annotations

import ctypes
import math
import sys
import time

import psutil

_MOST_GROWTH, _LOOK_EVERY_S = 128 << 20, 0.05


class HeapTrimmer:
    """Trims glibc's heap whenever the process has grown by much since the last trim.

    torch aligns its tensors, and glibc often cannot reuse a freed aligned block for the next one.
    Without trimming, a run of Crawler's size holds about 250 MB that it has freed. Trimming after
    every gradient step would be slow, since each tensor would then need new pages.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim = getattr(libc, "malloc_trim", None)  # musl has none.
        self._process = psutil.Process()
        self._resident = self._process.memory_info().rss
        self._looked_at = -math.inf

    def trim_if_grown(self) -> None:
        if self._trim is None or time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return
        if self._process.memory_info().rss > self._resident + _MOST_GROWTH:
            self._trim(ctypes.c_size_t(0))
            self._resident = self._process.memory_info().rss
        self._looked_at = time.monotonic()
