"""The updates of two independent networks, each on its own share of the cores.

Small products and convolutions gain little from a second thread within each, as the threads meet
after every one. Meeting after each minibatch still took 1.4x as long as meeting once, at the end.
Sharing the two networks' first convolution, and higher `malloc` thresholds, gained nothing.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

_LOOK_S = 0.05
_Training = Callable[[Callable[[], bool]], None]
"""Takes gradient steps, and ends early if the function that it is given returns True."""


class ParallelUpdate:
    """Trains two networks in parallel threads, which share out `cores`."""

    def __init__(self) -> None:
        self.cores = 1
        """It may change between gradient steps."""
        self.is_running = False

    @functools.cached_property
    def _second(self) -> ThreadPoolExecutor:
        """It lasts from one update to the next, as oneDNN caches its kernels by thread."""
        return ThreadPoolExecutor(1, "simherd-critic")

    def run(self, first: _Training, second: _Training, should_stop: Callable[[], bool]) -> None:
        """Only this thread calls `should_stop`. An error in either training ends both."""
        stopping = threading.Event()

        def between_steps() -> bool:
            use_threads(max(1, self.cores // 2))
            return stopping.is_set()

        def between_own_steps() -> bool:
            if should_stop():
                stopping.set()
            return between_steps()

        def train(training: _Training, between: Callable[[], bool]) -> None:
            try:
                between_steps()
                training(between)
            except BaseException:
                stopping.set()
                raise

        self.is_running = True
        other = self._second.submit(train, second, between_steps)
        try:
            train(first, between_own_steps)
            while not wait([other], _LOOK_S).done:
                between_own_steps()
            other.result()
        finally:
            stopping.set()
            wait([other])
            self.is_running = False
            use_threads(self.cores)


def use_threads(count: int) -> None:
    """Sets torch's threads for the calling thread. Each change drops oneDNN's cached kernels."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
