"""Shared memory for large observations, where it saves several copies a step.

It is anonymous memory, so a small /dev/shm does not matter. Only Linux can open that from another
process by name; elsewhere, and if anything fails, observations travel through the socket.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from typing import Any, NamedTuple

import numpy as np

from simherd.specs import Array

SMALLEST_SHARED = 4096
"""In bytes."""
# Two for each environment, used in turn: a worker that dies while writing one leaves the other,
# which is its episode's last observation.
_PLACES = 2


class Invitation(NamedTuple):
    path: str
    first_env: int


class FrameStore:
    """The owner's side."""

    def __init__(self, descriptor: int, envs: int, frame_size: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, envs * _PLACES * frame_size)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        memory = memoryview(mmap.mmap(descriptor, 0))
        frames = [memory[at : at + frame_size] for at in range(0, len(memory), frame_size)]
        self.places = [frames[env * _PLACES : (env + 1) * _PLACES] for env in range(envs)]

    @classmethod
    def create(cls, envs: int, frame_size: int) -> FrameStore | None:
        if sys.platform == "linux" and frame_size >= SMALLEST_SHARED:
            with contextlib.suppress(OSError, AttributeError):
                return cls(os.memfd_create("simherd-frames"), envs, frame_size)
        return None


def open_frames(invitation: Invitation, shape: tuple[int, ...], dtype: Any) -> Array | None:
    """The worker's side: [its first environment and those after it, place, *shape]."""
    try:
        with open(invitation.path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
    except OSError:
        return None
    frames: Array = np.frombuffer(memory, dtype).reshape(-1, _PLACES, *shape)
    return frames[invitation.first_env :]
