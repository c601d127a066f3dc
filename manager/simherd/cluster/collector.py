"""Many collectors behind the seam of one: keeps them busy, and bounds how stale their steps get."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from simherd.cluster.briefing import Briefing
from simherd.cluster.fleet import Fleet
from simherd.cluster.link import Call
from simherd.learning.rollout import Rollout, join
from simherd.reporting.progress import WorkerProgress
from simherd.settings.parameters import Sampler
from simherd.training.collector import Harvest, Seat, SeatPlan

MOST_LAG = 1
"""Updates between the weights that a collector was told to act with and those that learn."""
_CALLS_IN_FLIGHT = 2
"""With the next orders already there, simulators never wait for the network."""
_SMALLEST_ORDER = 32
_TAPER = 4
_LONGEST_COLLECT_S = 1.0
_PATIENCE_S = 3.0
_WAKE_S = 0.05
"""Nothing interrupts a wait in Ray."""
_LONGEST_COUNTED_WAIT_S = 0.5
"""A longer wait means that the trainer was suspended, for which no collector is to blame."""
_log = logging.getLogger(__name__)


class RayCollector:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._briefing = Briefing()
        self._harvest = Harvest()
        self._rollouts: defaultdict[Seat, list[Rollout]] = defaultdict(list)
        self._steps: Counter[Seat] = Counter()
        self._teams: set[tuple[str, int]] = set()
        self._acting_s = self._waiting_s = 0.0
        """The collectors' own."""
        self._held_up_s = 0.0
        self._dropped_steps = 0
        self._woken = False

    def add_seat(self, seat: Seat, plan: SeatPlan) -> None:
        with self._transporting():
            self._briefing.add_seat(seat, plan)

    def load_weights(self, seat: Seat, weights: Mapping[str, Tensor], version: int) -> None:
        with self._transporting():
            self._briefing.set_weights(seat, weights, version)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._briefing.set_parameters(samplers)

    def workers(self) -> list[WorkerProgress]:
        return list(self._fleet.workers())

    def wake(self) -> None:
        self._woken = True

    def collect(self, wanted: Mapping[Seat, int]) -> Harvest:
        harvest, deadline = self._harvest, time.monotonic() + _LONGEST_COLLECT_S
        while True:
            is_over = time.monotonic() > deadline or self._woken
            is_over |= bool(harvest.newcomers or self._fleet.exits)
            is_enough = any(self._steps[seat] >= steps for seat, steps in wanted.items())
            # What is handed over may set off an update, and so make these too old.
            behind = self._calls_behind()
            if is_enough and behind and not is_over:
                self._wait_for(behind)
                continue
            if not (harvest.newcomers or self._woken):
                self._give_orders(wanted)
            if is_over or is_enough:
                break
            self._listen()
        if not behind:
            harvest.rollouts, self._held_up_s = self._take_rollouts(), 0.0
        harvest.exits, self._fleet.exits = self._fleet.exits, []
        if harvest.simulator_steps:
            acting = self._acting_s / (self._acting_s + self._waiting_s)
            harvest.acting_s = harvest.waiting_s * acting
            harvest.waiting_s -= harvest.acting_s
        self._harvest, self._acting_s, self._waiting_s = Harvest(), 0.0, 0.0
        self._woken = False
        return harvest

    def restart_episodes(self) -> dict[Seat, Rollout]:
        for link in self._fleet.running:
            link.order(self._briefing, None)
        self._held_up_s = 0.0
        while due := [call for call in self._calls() if not call.is_late]:
            self._wait_for(due)
        for call in self._calls():
            call.is_void = True
        self._held_up_s = 0.0
        return self._take_rollouts()

    def report_dropped(self) -> None:
        if self._dropped_steps:
            _log.info("In all, %s steps came too late to be used.", f"{self._dropped_steps:,}")

    def _calls(self) -> list[Call]:
        return [call for link in self._fleet.links for call in link.calls]

    def _calls_behind(self) -> list[Call]:
        latest = self._briefing.learning_versions
        return [
            call
            for call in self._calls()
            if not call.is_late and any(v < latest.get(s, v) for s, v in call.versions.items())
        ]

    def _wait_for(self, calls: list[Call]) -> None:
        """One slow node must not stop the others for long."""
        self._held_up_s += min(self._listen(), _LONGEST_COUNTED_WAIT_S)
        if self._held_up_s > _PATIENCE_S:
            for call in calls:
                call.is_late = True

    def _give_orders(self, wanted: Mapping[Seat, int]) -> None:
        """Orders shrink as `wanted` comes near, so that a buffer is not overfilled by much."""
        with self._transporting():
            running = self._fleet.running
            expected = self._steps.copy()
            for call in self._calls():
                expected.update(call.wanted or {})
            for link in running:
                while len(link.calls) < _CALLS_IN_FLIGHT:
                    order = {}
                    for seat, steps in wanted.items():
                        even, left = (
                            steps // (_CALLS_IN_FLIGHT * len(running)),
                            steps - expected[seat],
                        )
                        order[seat] = max(_SMALLEST_ORDER, even // _TAPER, min(even, left))
                    link.order(self._briefing, order)
                    expected.update(order)

    def _listen(self) -> float:
        """Returns how long it waited."""
        started = time.perf_counter()
        ready = self._fleet.wait(_WAKE_S)
        waited = time.perf_counter() - started
        self._harvest.waiting_s += waited
        with self._transporting():
            for link, call, delivery in self._fleet.receive(ready):
                self._add_rollouts(link.share.number, call, delivery.harvest.rollouts)
                self._add_figures(delivery.harvest, is_first=[link] == self._fleet.running[:1])
        return waited

    def _add_rollouts(self, collector: int, call: Call, rollouts: Mapping[Seat, Rollout]) -> None:
        latest = self._briefing.learning_versions
        for seat, rollout in rollouts.items():
            version = call.versions.get(seat)
            is_stale = version is not None and latest.get(seat, version) - version > MOST_LAG
            if not (call.is_void or is_stale):
                self._rollouts[seat].append(rollout)
                self._steps[seat] += len(rollout)
                continue
            if not self._dropped_steps:
                _log.warning(
                    "Collector %d was over %g s behind the others, so %d stale steps are dropped. "
                    "If that recurs, check its node's load and network.",
                    *(collector, _PATIENCE_S, len(rollout)),
                )
            self._dropped_steps += len(rollout)

    def _add_figures(self, part: Harvest, is_first: bool) -> None:
        harvest = self._harvest
        for newcomer in part.newcomers:
            if (team := (newcomer.behavior, newcomer.team)) not in self._teams:
                self._teams.add(team)
                harvest.newcomers.append(newcomer)
        harvest.simulator_stats += [s for s in part.simulator_stats if is_first or s[2] != "latest"]
        harvest.simulator_steps += part.simulator_steps
        harvest.decisions += part.decisions
        self._acting_s += part.acting_s
        self._waiting_s += part.waiting_s

    def _take_rollouts(self) -> dict[Seat, Rollout]:
        with self._transporting():
            joined = {seat: join(parts) for seat, parts in self._rollouts.items()}
        self._rollouts.clear()
        self._steps.clear()
        return joined

    @contextlib.contextmanager
    def _transporting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._harvest.transport_s += time.perf_counter() - started
