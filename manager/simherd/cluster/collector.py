"""The collector for `--ray`, which spreads the work over many collectors on the nodes."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import ray
from torch import Tensor

from simherd.cluster.broadcast import WeightBroadcast
from simherd.cluster.fleet import Fleet
from simherd.cluster.handle import PendingCall
from simherd.cluster.messages import Assignment
from simherd.cluster.plan import Share, plan_shares, share_of_node
from simherd.cluster.session import joined_to_ray, run_with_deadline
from simherd.reporting.progress import WorkerProgress
from simherd.rollouts.rollout import Rollout, join
from simherd.settings import RunSettings
from simherd.settings.parameters import Sampler
from simherd.training.collector import CollectResult, PolicyId, PolicyPlan

MOST_LAG = 1
"""The most updates between the weights that a collector acts with and those that learn."""
_CALLS_IN_FLIGHT = 2
"""With the next request already there, simulators never wait for the network."""
_SMALLEST_REQUEST = 32
_TAPER = 4
_LONGEST_COLLECT_S = 1.0
_PATIENCE_S = 3.0
_WAKE_S = 0.05
"""Waits are this short, since nothing can interrupt one in Ray."""
_LONGEST_COUNTED_WAIT_S = 0.5
"""A longer wait means that the trainer was suspended, for which no collector is to blame."""
_log = logging.getLogger(__name__)


class RayCollector:
    """Makes the collectors on Ray look like one: keeps them busy, and drops stale steps."""

    def __init__(self, fleet: Fleet, patience_s: float = _PATIENCE_S) -> None:
        """`patience_s` is how long one slow collector may hold up the others."""
        self._patience_s = patience_s
        self._fleet = fleet
        self._broadcast = WeightBroadcast()
        self._result = CollectResult()
        self._rollouts: defaultdict[PolicyId, list[Rollout]] = defaultdict(list)
        self._steps: Counter[PolicyId] = Counter()
        self._teams: set[tuple[str, int]] = set()
        self._acting_s = self._waiting_s = 0.0
        """These two add up the times that the collectors have reported."""
        self._held_up_s = 0.0
        self._dropped_steps = 0
        self._woken = False

    def add_policy(self, policy_id: PolicyId, plan: PolicyPlan) -> None:
        with self._transporting():
            self._broadcast.add_policy(policy_id, plan)

    def load_weights(
        self, policy_id: PolicyId, weights: Mapping[str, Tensor], version: int
    ) -> None:
        with self._transporting():
            self._broadcast.set_weights(policy_id, weights, version)

    def set_parameters(self, samplers: Mapping[str, Sampler], lesson: str | None = None) -> None:
        self._broadcast.set_parameters(samplers, lesson)

    def workers(self) -> list[WorkerProgress]:
        return list(self._fleet.workers())

    def wake(self) -> None:
        self._woken = True

    def collect(self, wanted: Mapping[PolicyId, int]) -> CollectResult:
        result, deadline = self._result, time.monotonic() + _LONGEST_COLLECT_S
        while True:
            is_over = time.monotonic() > deadline or self._woken
            is_over |= bool(result.new_behaviors or self._fleet.exits)
            is_enough = any(self._steps[policy_id] >= steps for policy_id, steps in wanted.items())
            # What is handed over may set off an update, and so make these too old.
            behind = self._calls_behind()
            if is_enough and behind and not is_over:
                self._wait_for(behind)
                continue
            if not (result.new_behaviors or self._woken):
                self._send_requests(wanted)
            if is_over or is_enough:
                break
            self._listen()
        if not behind:
            result.rollouts, self._held_up_s = self._take_rollouts(), 0.0
        result.exits, self._fleet.exits = self._fleet.exits, []
        if result.simulator_steps:
            acting = self._acting_s / (self._acting_s + self._waiting_s)
            result.acting_s = result.waiting_s * acting
            result.waiting_s -= result.acting_s
        self._result, self._acting_s, self._waiting_s = CollectResult(), 0.0, 0.0
        self._woken = False
        return result

    def restart_episodes(self) -> dict[PolicyId, Rollout]:
        for handle in self._fleet.running:
            handle.request(self._broadcast, None)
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

    def _calls(self) -> list[PendingCall]:
        return [call for handle in self._fleet.handles for call in handle.calls]

    def _calls_behind(self) -> list[PendingCall]:
        """Returns the calls that are still waited for, and act with outdated weights."""
        latest = self._broadcast.learning_versions
        return [
            call
            for call in self._calls()
            if not call.is_late and any(v < latest.get(s, v) for s, v in call.versions.items())
        ]

    def _wait_for(self, calls: list[PendingCall]) -> None:
        """Waits a moment for these calls, and marks them late if they hold others up too long."""
        self._held_up_s += min(self._listen(), _LONGEST_COUNTED_WAIT_S)
        if self._held_up_s > self._patience_s:
            for call in calls:
                call.is_late = True

    def _send_requests(self, wanted: Mapping[PolicyId, int]) -> None:
        """Keeps two calls in flight for each. They shrink near `wanted`, to overfill little."""
        with self._transporting():
            running = self._fleet.running
            expected = self._steps.copy()
            for call in self._calls():
                expected.update(call.wanted or {})
            for handle in running:
                while len(handle.calls) < _CALLS_IN_FLIGHT:
                    request = {}
                    for policy_id, steps in wanted.items():
                        even = steps // (_CALLS_IN_FLIGHT * len(running))
                        left = steps - expected[policy_id]
                        request[policy_id] = max(_SMALLEST_REQUEST, even // _TAPER, min(even, left))
                    handle.request(self._broadcast, request)
                    expected.update(request)

    def _listen(self) -> float:
        """Takes in the replies that arrive within a moment, and returns how long it waited."""
        started = time.perf_counter()
        ready = self._fleet.wait(_WAKE_S)
        waited = time.perf_counter() - started
        self._result.waiting_s += waited
        with self._transporting():
            for handle, call, reply in self._fleet.receive(ready):
                self._add_rollouts(handle.share.number, call, reply.result.rollouts)
                self._add_figures(reply.result, is_first=[handle] == self._fleet.running[:1])
        return waited

    def _add_rollouts(
        self, collector: int, call: PendingCall, rollouts: Mapping[PolicyId, Rollout]
    ) -> None:
        latest = self._broadcast.learning_versions
        for policy_id, rollout in rollouts.items():
            version = call.versions.get(policy_id)
            is_stale = version is not None and latest.get(policy_id, version) - version > MOST_LAG
            if not (call.is_void or is_stale):
                self._rollouts[policy_id].append(rollout)
                self._steps[policy_id] += len(rollout)
                continue
            if not self._dropped_steps:
                _log.warning(
                    "Collector %d was over %g s behind the others, so %d stale steps are dropped. "
                    "If that recurs, check its node's load and network.",
                    collector,
                    self._patience_s,
                    len(rollout),
                )
            self._dropped_steps += len(rollout)

    def _add_figures(self, part: CollectResult, is_first: bool) -> None:
        result = self._result
        for new_behavior in part.new_behaviors:
            if (team := (new_behavior.behavior, new_behavior.team)) not in self._teams:
                self._teams.add(team)
                result.new_behaviors.append(new_behavior)
        result.simulator_stats += [s for s in part.simulator_stats if is_first or s[2] != "latest"]
        result.simulator_steps += part.simulator_steps
        result.decisions += part.decisions
        self._acting_s += part.acting_s
        self._waiting_s += part.waiting_s

    def _take_rollouts(self) -> dict[PolicyId, Rollout]:
        with self._transporting():
            joined = {policy_id: join(parts) for policy_id, parts in self._rollouts.items()}
        self._rollouts.clear()
        self._steps.clear()
        return joined

    @contextlib.contextmanager
    def _transporting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._result.transport_s += time.perf_counter() - started


def _shares(settings: RunSettings) -> list[Share]:
    env, own = settings.env_settings, settings.simherd
    nodes = {
        each["NodeID"]: each["Resources"].get("CPU", 0) for each in ray.nodes() if each["Alive"]
    }
    if env.is_auto:
        # With no CPUs yet, one collector waits, which makes an autoscaler bring a node.
        usable = [node for node in nodes.items() if node[1]] or [(next(iter(nodes)), 1)]
        return [share_of_node(number, *node) for number, node in enumerate(usable)]
    shares = plan_shares(env.first_count, own.envs_per_worker, own.collectors, [*nodes.values()])
    if own.collectors and len(shares) < own.collectors:
        _log.warning("--collectors is cut to %d, one for each worker (--num-envs).", len(shares))
    return shares


@contextlib.contextmanager
def ray_collector(settings: RunSettings, seed: int, log_dir: Path | None) -> Iterator[RayCollector]:
    """Joins Ray and starts the run's collectors there. Ends them afterwards."""
    own = settings.simherd
    assert own.ray
    with joined_to_ray(own.ray):
        shares = _shares(settings)
        assignments = [
            Assignment(
                # The behaviors' settings may be of a plug-in's class, and no collector reads them.
                settings=settings.model_copy(update={"behaviors": {}, "default_settings": None}),
                share=share,
                run_seed=seed,
                seed_offset=0,
                working_folder=os.getcwd(),
                log_dir=str(log_dir.absolute()) if log_dir else None,
                log_level=_log.getEffectiveLevel(),
            )
            for share in shares
        ]
        fleet = Fleet(assignments)
        try:
            collector = RayCollector(fleet)
            yield collector
            collector.report_dropped()
        finally:
            run_with_deadline(fleet.close)
