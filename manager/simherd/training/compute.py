"""The device and the threads that torch works with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from simherd.errors import SettingsError
from simherd.herd.system.limits import usable_cpus

_WORK_PER_THREAD = 8_000_000
"""Multiplications in a minibatch. With less, threads cost more to coordinate than they save."""


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise SettingsError(
            f"--torch-device {name} cannot be used with torch {torch.__version__}: {reason}. "
            "Use cpu, or install a build of torch for that device."
        ) from error
    return device


class Threads:
    """One thread for acting, which runs beside the simulators, and more for a large update."""

    def __init__(self) -> None:
        # torch's own count follows OMP_NUM_THREADS, but knows nothing of a container's quota.
        self._most = min(torch.get_num_threads(), usable_cpus())

    @contextlib.contextmanager
    def for_work(self, multiplications: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(max(1, min(self._most, multiplications // _WORK_PER_THREAD)))
        try:
            yield
        finally:
            torch.set_num_threads(before)
