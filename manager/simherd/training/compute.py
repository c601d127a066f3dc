"""The device and the threads that torch works with."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import psutil
import torch

from simherd.errors import SettingsError
from simherd.herd.system.limits import allowed_cores, usable_cpus

_SHORTEST_SAMPLE_S = 0.1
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
    """One thread for acting, which runs beside the simulators, and more for a large update.

    Threads that wait for each other on a busy core are ten times slower than one. So an update
    takes only the cores that other programs leave free, unless the run is to repeat exactly: the
    number of threads changes how sums are rounded.
    """

    def __init__(self, is_repeatable: bool) -> None:
        # torch's own count follows OMP_NUM_THREADS, but knows nothing of a container's quota.
        self._most = self._free = min(torch.get_num_threads(), usable_cpus())
        self._is_repeatable = is_repeatable
        self._wanted = 1
        self._idle: IdleCores | None = None

    @contextlib.contextmanager
    def for_work(self, multiplications: int) -> Iterator[None]:
        before = torch.get_num_threads()
        self._wanted = max(1, min(self._most, multiplications // _WORK_PER_THREAD))
        if self._wanted > 1 and not self._is_repeatable:
            self._idle = IdleCores()
        torch.set_num_threads(min(self._wanted, self._free))
        try:
            yield
        finally:
            self._idle = None
            torch.set_num_threads(before)

    def adapt(self) -> None:
        """Call between gradient steps."""
        if self._idle and (free := self._idle.left_by_others()) is not None:
            self._free = max(1, min(self._most, round(free)))
            torch.set_num_threads(min(self._wanted, self._free))


class IdleCores:
    """Of those that this process may run on."""

    def __init__(self) -> None:
        self._cores = allowed_cores()
        self._since, self._others_s = time.monotonic(), self._seconds_of_others()

    def left_by_others(self) -> float | None:
        """Since the last answer. None until enough time has passed to tell."""
        if (elapsed := time.monotonic() - self._since) < _SHORTEST_SAMPLE_S:
            return None
        before, self._others_s = self._others_s, self._seconds_of_others()
        self._since += elapsed
        return len(self._cores) - (self._others_s - before) / elapsed

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        busy = sum(
            times[core].user + times[core].system for core in self._cores if core < len(times)
        )
        return float(busy - time.process_time())
