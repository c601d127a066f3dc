"""Keeps torch's threads from spinning for long while they wait for each other.

A seeded run takes all its threads even on a busy machine, so that it repeats. A thread that spins
there takes the core from the one that it waits for. OpenMP reads its variables only as torch loads,
so this module must not import torch.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_BRIEF = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


@contextlib.contextmanager
def brief_spinning(is_needed: bool = True) -> Iterator[None]:
    """Takes effect if torch is first imported within the block. The user's own values stay."""
    added = [name for name in _BRIEF if is_needed and name not in os.environ]
    os.environ.update({name: _BRIEF[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
