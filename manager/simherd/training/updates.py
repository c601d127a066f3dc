"""Runs an algorithm's updates, and decides how many of torch's threads they get."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import psutil
import torch

from simherd.algorithms.base import Algorithm, RolloutStats
from simherd.algorithms.fast.parallel import ParallelUpdate, use_threads
from simherd.algorithms.plugin_checks import describe, plugin_failure
from simherd.algorithms.stats import UpdateStats
from simherd.checkpoints.format import detached
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.system.limits import allowed_cores, usable_cpus
from simherd.networks.layers import seeded
from simherd.reporting.timers import Timers
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.specs import Array
from simherd.training.heap import HeapTrimmer
from simherd.training.stop import Stop

_GRADIENT_STEP_TO_VALUE_COST = 8
"""How many times more a row costs in a gradient step than in computing its value."""
_SHORTEST_SAMPLE_S = 0.1
_WORK_PER_THREAD = 8_000_000
"""In multiplications. With less work, threads cost more to coordinate than they save."""
_Stats = TypeVar("_Stats", RolloutStats, UpdateStats)


class Updater:
    """Hands rollouts to an algorithm and runs its updates, on as many threads as pay.

    With `threaded: true`, an update runs on its own thread while the next steps are collected.
    That gains nothing if the simulators already keep every core busy.
    """

    def __init__(
        self,
        *,
        algorithm: Algorithm,
        settings: BehaviorSettings,
        threads: ThreadBudget,
        timers: Timers,
        stop: Stop,
    ) -> None:
        self._algorithm = algorithm
        self._batch_size = settings.hyperparameters.batch_size
        self._is_threaded = settings.threaded
        self._has_plugins = settings.has_plugins
        self._threads = threads
        self._timers = timers
        self._stop = stop
        self._heap = HeapTrimmer()
        self._is_abandoned = False
        self._update: Future[UpdateStats] | None = None
        self._weights_before_update: Mapping[str, torch.Tensor] = {}

    @property
    def is_updating(self) -> bool:
        """Whether an update was started on a thread, and `finish` has not yet collected it."""
        return self._update is not None

    @property
    def has_result(self) -> bool:
        """Whether the update on the thread is done, so that `finish` would not wait."""
        return self._update is not None and self._update.done()

    @property
    def acting_weights(self) -> Mapping[str, torch.Tensor]:
        """The actor's weights as of the last finished update."""
        if self.is_updating:
            return self._weights_before_update
        return self._algorithm.actor.state_dict()

    def add(self, rollout: Rollout) -> RolloutStats:
        """Lets the algorithm compute a rollout's values and store it. No update may be running."""
        work = self._algorithm.work_per_row * len(rollout) // _GRADIENT_STEP_TO_VALUE_COST
        with self._timers.timing("advantages"), self._threads.for_work(work), self._seeded():
            stats = self._returned("add", self._algorithm.add(rollout), RolloutStats)
        if not self._has_plugins:
            return stats
        return RolloutStats._make(self._by_row(each, len(rollout)) for each in stats)

    def start(self, step: int) -> UpdateStats | None:
        """Runs an update and returns its statistics, or starts it on a thread and returns None."""
        if not self._is_threaded:
            with self._timers.timing("learning"):
                return self._gradient_steps(step)
        self._weights_before_update = detached(self._algorithm.actor.state_dict())
        thread = ThreadPoolExecutor(1, "simherd-learner")
        self._update = thread.submit(self._gradient_steps, step)
        self._update.add_done_callback(lambda _: self._stop.wake())
        thread.shutdown(wait=False)
        return None

    def finish(self) -> UpdateStats | None:
        """Waits for the update on the thread, if there is one, and raises what it raised."""
        if self._update is None:
            return None
        with self._timers.timing("learning"):
            try:
                return self._update.result()
            finally:
                if self._update.done():
                    self._update = None

    def abandon(self) -> None:
        """Makes a running update end after its current gradient step."""
        self._is_abandoned = True

    def _gradient_steps(self, step: int) -> UpdateStats:
        work = self._algorithm.work_per_row * self._batch_size
        with self._threads.for_work(
            work, self._is_threaded, self._algorithm.parallel
        ) as adapt_threads:

            def should_stop() -> bool:
                adapt_threads()
                self._heap.trim_if_grown()
                return self._is_abandoned or self._stop.is_requested()

            with self._seeded():
                stats = self._algorithm.update(step, should_stop)
        return self._returned("update", stats, UpdateStats)

    def _returned(self, method: str, stats: object, kind: type[_Stats]) -> _Stats:
        if not isinstance(stats, kind):
            raise KnownFailure(
                "plugin-error",
                f"The method `{method}` of your algorithm {self._algorithm.settings.trainer_type} "
                f"returned a {type(stats).__name__}.",
                f"Return a simherd.plugins.{kind.__name__}, which may be empty.",
            )
        return stats

    def _by_row(self, by_tag: object, rows: int) -> dict[str, Array]:
        """Returns a plug-in's statistics of a rollout as arrays, if each has one value a row."""
        found = describe(by_tag)
        if isinstance(by_tag, Mapping):
            arrays = {
                tag: each.numpy(force=True) if isinstance(each, torch.Tensor) else np.asarray(each)
                for tag, each in by_tag.items()
            }
            if not (misfits := [tag for tag, each in arrays.items() if each.shape != (rows,)]):
                return arrays
            found = f"`{misfits[0]}` with shape {list(arrays[misfits[0]].shape)} for {rows} steps"
        raise plugin_failure(
            f"algorithm {self._algorithm.settings.trainer_type}",
            f"returned {found} in its RolloutStats",
            "Give it two dicts, with one value for each step under each tag.",
        )

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        """A plug-in may draw from torch's global generator, as dropout does."""
        is_needed = self._has_plugins and not self._is_threaded
        generator, device = self._algorithm.generator, self._algorithm.device
        return seeded(generator, device) if is_needed else contextlib.nullcontext()


class ThreadBudget:
    """Gives torch one thread for acting beside the simulators, and more for a large update.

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
        self,
        multiplications: int,
        beside_acting: bool = False,
        parallel: ParallelUpdate | None = None,
    ) -> Iterator[Callable[[], None]]:
        """Sets the number of threads that suits this much work, for the duration of the block.

        Yields a function to call between gradient steps, which adapts that number to the load.
        """
        before = torch.get_num_threads()
        wanted = max(1, min(self._most - beside_acting, multiplications // _WORK_PER_THREAD))
        idle = IdleCores() if wanted > 1 and (beside_acting or not self._is_repeatable) else None

        def share_out() -> None:
            cores = min(wanted, self._free)
            if parallel:
                parallel.cores = cores
            if not (parallel and parallel.is_running):
                use_threads(cores)

        def adapt() -> None:
            if idle and (free := idle.left_by_others()) is not None:
                self._free = max(1, round(free) - beside_acting)
                share_out()

        share_out()
        try:
            yield adapt
        finally:
            use_threads(before)


class IdleCores:
    """Measures how busy other programs keep the cores that this process may run on."""

    def __init__(self) -> None:
        self._cores = allowed_cores()
        self._since, self._others_s = time.monotonic(), self._seconds_of_others()

    def left_by_others(self) -> float | None:
        """Returns the cores left free since the last answer, or None if it is too soon to tell."""
        if (elapsed := time.monotonic() - self._since) < _SHORTEST_SAMPLE_S:
            return None
        before, self._others_s = self._others_s, self._seconds_of_others()
        self._since += elapsed
        return len(self._cores) - (self._others_s - before) / elapsed

    def spare_within(self, seconds: float) -> float:
        """Returns the cores left free, if other programs have run only during `seconds`."""
        return usable_cpus() - (self._seconds_of_others() - self._others_s) / seconds

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        busy = sum(
            times[core].user + times[core].system for core in self._cores if core < len(times)
        )
        return float(busy - time.process_time())
