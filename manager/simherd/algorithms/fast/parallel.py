"""The backward passes of two independent networks, each on its own share of the cores.

Small convolutions gain little from a second thread within each, as the threads meet after every
one. Two whole networks meet only once. Sharing one first convolution between the two networks, and
higher `malloc` thresholds, gained nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor


class ParallelBackward:
    """Runs two functions in parallel threads if `has_two_cores`, and else one after the other."""

    def __init__(self) -> None:
        self.has_two_cores = False
        self._second = ThreadPoolExecutor(1, "simherd-backward")

    def run(
        self, first: Callable[[], Tensor], second: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each gets as many of torch's threads as the caller has."""
        if not self.has_two_cores:
            return in_turn(first, second)
        other = self._second.submit(_with_threads, torch.get_num_threads(), second)
        try:
            return first(), other.result()
        finally:
            wait([other])


def in_turn(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    return first(), second()


def _with_threads(count: int, compute: Callable[[], Tensor]) -> Tensor:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
    return compute()
