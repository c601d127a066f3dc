"""Refuses, before training, buffers and minibatches that the memory cannot hold."""

from __future__ import annotations

import bisect
from collections.abc import Callable

import torch

from simherd.errors import SettingsError
from simherd.herd.system.limits import describe_bytes, memory_limit
from simherd.learning.footprint import footprint
from simherd.settings import BehaviorSettings
from simherd.training.collector import Newcomer

_MOST_OF_MEMORY = 0.75
"""A buffer is not alone: there are open trajectories, networks and simulators too."""
_CPU = torch.device("cpu")


class MemoryBudget:
    """Adds up what a run's behaviors need, in main memory and on a CUDA device."""

    def __init__(self, device: torch.device = _CPU, host_bytes: int = 0) -> None:
        self.host_bytes = host_bytes
        self._device_bytes = 0
        self._device = device

    def reserve(self, behavior: Newcomer, settings: BehaviorSettings) -> None:
        """Raises a `SettingsError` that names sizes which would fit."""
        device, hyper = self._device, settings.hyperparameters

        def needs(buffer_size: int, batch_size: int) -> tuple[int, int]:
            spec, sample = behavior.spec, behavior.sample
            host, on_device = footprint(spec, sample, settings, device, buffer_size, batch_size)
            # Apple's GPUs, like other devices that torch cannot ask, count as main memory.
            return (host, on_device) if device.type == "cuda" else (host + on_device, 0)

        memories = [("memory", memory_limit(), self.host_bytes)]
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            memories.append((f"memory on {device}", total, self._device_bytes))

        def fits_in(share: float, buffer_size: int, batch_size: int) -> bool:
            pairs = zip(needs(buffer_size, batch_size), memories, strict=False)
            return all(
                size <= min(share * (limit - taken), _MOST_OF_MEMORY * limit - taken)
                for size, (_, limit, taken) in pairs
            )

        needed = needs(hyper.buffer_size, hyper.batch_size)
        for size, (name, limit, taken) in zip(needed, memories, strict=False):
            if size + taken > _MOST_OF_MEMORY * limit:
                others = f", beside {describe_bytes(taken)} for other behaviors" if taken else ""
                raise SettingsError(
                    f"Behavior {behavior.behavior}: {_describe_need(settings, size)}{others}, "
                    f"which is over {_MOST_OF_MEMORY:.0%} of the "
                    f"{describe_bytes(limit)} of {name}. {_advice(settings, fits_in)}"
                )
        self.host_bytes += needed[0]
        self._device_bytes += needed[1]


def _describe_need(settings: BehaviorSettings, size: int) -> str:
    hyper, is_replay = settings.hyperparameters, settings.trainer_type == "sac"
    second = (
        " and the next buffer of `threaded: true`" if settings.threaded and not is_replay else ""
    )
    return (
        f"a {'replay ' * is_replay}buffer of {hyper.buffer_size:,} steps needs "
        f"{describe_bytes(size)} with its minibatches of {hyper.batch_size:,}{second}"
    )


def _advice(settings: BehaviorSettings, fits_in: Callable[[float, int, int], bool]) -> str:
    """Names sizes that take half of what is left, as the other half is for all else."""
    hyper = settings.hyperparameters
    batch = hyper.batch_size
    if not fits_in(0.5, 1, batch):
        batch = _largest(batch, lambda size: fits_in(0.25, 1, size))
    if not batch:
        return "Lower the other behaviors' hyperparameters.buffer_size, or use smaller sensors."
    buffer = _largest(hyper.buffer_size, lambda size: fits_in(0.5, size, batch))
    changes = [
        f"hyperparameters.{key} to {fitting:,} or less"
        for key, fitting in (("buffer_size", buffer), ("batch_size", batch))
        if fitting < getattr(hyper, key)
    ]
    return f"Lower {', and '.join(changes)}."


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """Of the sizes from 1 to `most`, or 0 if none fits."""
    return bisect.bisect(range(1, min(most, 1 << 62) + 1), False, key=lambda size: not fits(size))
