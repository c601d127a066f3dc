"""How many collectors a run gets, and what each asks of Ray."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_SIMULATORS_A_COLLECTOR = 16
_CPUS_A_COLLECTOR = 8
"""A node is split only where both are exceeded: acting is cheaper on more rows at once."""
_CPUS_OF_AN_UNSEEN_NODE = 4
_IDS_FOR_A_NODE = 250


class Share(NamedTuple):
    """The part of a run's workers that one collector runs, and the CPUs that it asks Ray for."""

    number: int
    worker_ids: range
    environments: int
    """The number of environments, which is that of the workers unless they hold several each."""
    cpus: float
    node_id: str | None = None
    """Set with `--num-envs auto`, where each node has one collector that sizes its own herd."""

    @property
    def workers_in_words(self) -> str:
        first, last = self.worker_ids[0], self.worker_ids[-1]
        if self.node_id:
            return f"workers from {first} on"
        return f"worker {first}" if first == last else f"workers {first} to {last}"


def share_of_node(number: int, node_id: str, cpus: float) -> Share:
    """It asks Ray for little, since it measures for itself what the node has to spare."""
    first = number * _IDS_FOR_A_NODE
    return Share(number, range(first, first + 1), 1, min(1.0, cpus), node_id)


def plan_shares(
    environments: int, envs_per_worker: int, collectors: int | None, node_cpus: Sequence[float]
) -> list[Share]:
    """Divides the workers among the collectors. Each collector gets at least one."""
    workers = math.ceil(environments / envs_per_worker)
    node_cpus = [cpus for cpus in node_cpus if cpus > 0]
    if collectors is None and not node_cpus:
        collectors = math.ceil(workers / _CPUS_OF_AN_UNSEEN_NODE)
    elif collectors is None:
        wanted = math.ceil(workers / _SIMULATORS_A_COLLECTOR)
        collectors = max(len(node_cpus), min(wanted, int(sum(node_cpus)) // _CPUS_A_COLLECTOR))
    collectors = min(collectors, workers)
    fitting = _most_cpus_that_all_fit(collectors, node_cpus)
    shares = []
    for number in range(collectors):
        first, end = (math.ceil(workers * n / collectors) for n in (number, number + 1))
        own = min(end * envs_per_worker, environments) - first * envs_per_worker
        shares.append(Share(number, range(first, end), own, min(end - first, fitting)))
    return shares


def _most_cpus_that_all_fit(collectors: int, node_cpus: Sequence[float]) -> float:
    if not node_cpus:  # An autoscaler may yet bring nodes.
        return math.inf
    slices = [cpus / parts for cpus in node_cpus for parts in range(1, collectors + 1)]
    cpus = sorted(slices, reverse=True)[collectors - 1]
    # Ray takes fractions only below one.
    return math.floor(cpus) if cpus >= 1 else math.floor(cpus * 1000) / 1000
