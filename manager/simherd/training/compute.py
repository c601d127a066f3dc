"""The device and the threads that torch works with."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import psutil
import torch

from simherd.herd.system.limits import allowed_cores, usable_cpus
from simherd.learning.pair import Pair
from simherd.training.devices import examine_device

_SHORTEST_SAMPLE_S = 0.1
_WORK_PER_THREAD = 8_000_000
"""Multiplications in a minibatch. With less, threads cost more to coordinate than they save."""
_log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """The device that the run trains on. Warns if CUDA is there but does not work."""
    choice = examine_device(name)
    if choice.warning:
        _log.warning("%s %s", choice.warning, choice.fix)
    return choice.device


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

    @contextlib.contextmanager
    def for_work(
        self, multiplications: int, beside_acting: bool = False, pair: Pair | None = None
    ) -> Iterator[Callable[[], None]]:
        """Gives a function to call between gradient steps."""
        before = torch.get_num_threads()
        wanted = max(1, min(self._most - beside_acting, multiplications // _WORK_PER_THREAD))
        idle = IdleCores() if wanted > 1 and (beside_acting or not self._is_repeatable) else None

        def share_out() -> None:
            cores = min(wanted, self._free)
            if pair:
                pair.has_two_cores = cores > 1
            torch.set_num_threads(max(1, cores // 2) if pair else cores)

        def adapt() -> None:
            if idle and (free := idle.left_by_others()) is not None:
                self._free = max(1, round(free) - beside_acting)
                share_out()

        share_out()
        try:
            yield adapt
        finally:
            torch.set_num_threads(before)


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

    def spare_within(self, seconds: float) -> float:
        """If others have run only for that part of the time so far, while we waited for them."""
        return usable_cpus() - (self._seconds_of_others() - self._others_s) / seconds

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        busy = sum(
            times[core].user + times[core].system for core in self._cores if core < len(times)
        )
        return float(busy - time.process_time())
