"""The collector for a herd on this machine: one forward pass a policy over all ready workers."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps
from torch import Tensor

from simherd.diagnosis.evidence import Finding
from simherd.herd.events import Event, EventKind
from simherd.herd.manager import EnvManager
from simherd.learning.policy import Choices, Policy
from simherd.learning.rollout import Rollout
from simherd.learning.silent_agents import SWEEP_STEPS
from simherd.learning.trajectories import Arrivals, TrajectoryAssembler, agent_keys
from simherd.reporting.progress import WorkerProgress
from simherd.reporting.stats import Aggregation
from simherd.settings.parameters import Sampler
from simherd.side_channels import StatsAggregationMethod, StatsSideChannel
from simherd.specs import Array, action_difference, observation_difference, split_behavior_key
from simherd.training.collector import Harvest, Newcomer, Seat, SeatPlan
from simherd.training.explosions import Explosion, ExplosionGuard
from simherd.training.parameters import Parameters

_STATES = {
    None: "waiting to start",
    "launch": "not connected yet",
    "handshake": "connecting",
    "reset": "resetting",
    "step": "stepping",
    "close": "closing",
}
_AGGREGATIONS: dict[StatsAggregationMethod, Aggregation] = {
    StatsAggregationMethod.AVERAGE: "mean",
    StatsAggregationMethod.MOST_RECENT: "latest",
    StatsAggregationMethod.SUM: "sum",
    StatsAggregationMethod.HISTOGRAM: "histogram",
}
_BEFORE_FIRST_RESET = (None, "launch", "handshake")
_log = logging.getLogger(__name__)


class _Part(NamedTuple):
    """One team of one behavior in one event."""

    event: Event
    key: str
    team: int
    decisions: DecisionSteps
    terminals: TerminalSteps


class _Half(NamedTuple):
    """The decisions or the terminal steps of one seat, from any number of workers."""

    parts: list[_Part]
    arrivals: Arrivals


class LocalCollector:
    """Steps a herd with the acting policies, and assembles what it sends into rollouts."""

    def __init__(
        self,
        herd: EnvManager,
        stats_channels: Sequence[StatsSideChannel],
        parameters: Parameters,
        longest_collect_s: float = 1.0,
    ) -> None:
        self._longest_collect_s = longest_collect_s
        self._herd = herd
        self._stats_channels = stats_channels
        self._parameters = parameters
        self._policies: dict[Seat, Policy] = {}
        self._assemblers: dict[Seat, TrajectoryAssembler] = {}
        self._specs: dict[str, BehaviorSpec] = {}
        self._behavior_and_team: dict[str, tuple[str, int]] = {}
        self._held: list[Event] = []
        self._agent_steps: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self._lessons = {info.worker_id: parameters.stamp for info in herd.workers}
        """For each worker, the parameters under which its next step will have been played."""
        self._guards: dict[str, ExplosionGuard] = {}
        self._warned_of_vanishing: set[str] = set()
        self._woken = False

    def hold(self, events: list[Event]) -> None:
        """Those that were polled before there was a collector."""
        self._held += events

    def add_seat(self, seat: Seat, plan: SeatPlan) -> None:
        self._policies[seat] = Policy(seat.behavior, plan.actor, plan.seed, plan.deterministic)
        self._policies[seat].version = plan.version
        self._assemblers[seat] = TrajectoryAssembler(
            plan.time_horizon, plan.tracks_groups, self._lessons
        )
        if seat.behavior not in self._guards:
            self._guards[seat.behavior] = ExplosionGuard(seat.behavior, plan.actor, self._steps)

    def has_seat(self, newcomer: Newcomer) -> bool:
        return any(Seat(newcomer.behavior, t) in self._policies for t in (None, newcomer.team))

    def load_weights(self, seat: Seat, weights: Mapping[str, Tensor], version: int) -> None:
        self._policies[seat].load(weights, version)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._parameters.send(samplers)
        for info in self._herd.workers:  # The others get them with their next actions.
            if info.phase in _BEFORE_FIRST_RESET:
                self._lessons[info.worker_id] = self._parameters.stamp

    def restart_episodes(self) -> dict[Seat, Rollout]:
        self._herd.reset()
        for worker in self._herd.workers:
            self._cut_off(worker.worker_id)
            self._lessons[worker.worker_id] = self._parameters.stamp
        return self.take_rollouts()

    def take_rollouts(self) -> dict[Seat, Rollout]:
        """All closed trajectories, however few."""
        return {seat: each.take() for seat, each in self._assemblers.items() if each.ready_steps}

    def workers(self) -> list[WorkerProgress]:
        return [
            WorkerProgress(
                info.worker_id,
                "retired" if info.retired else _STATES[info.phase],
                self._agent_steps[info.worker_id],
                info.restarts,
            )
            for info in self._herd.workers
        ]

    def wake(self) -> None:
        self._woken = True
        self._herd.wake()

    def collect(self, wanted: Mapping[Seat, int]) -> Harvest:
        harvest = Harvest()
        now = time.perf_counter()
        deadline = now + self._longest_collect_s
        ready: list[Seat] = []
        # Only counts decide when a rollout is handed over, never the clock: a seed repeats a run.
        while now < deadline and not (ready or harvest.exits or self._woken):
            events, self._held = self._held or self._herd.poll(deadline - now), []
            polled = time.perf_counter()
            harvest.waiting_s += polled - now
            if newcomers := self._find_newcomers(events):
                harvest.newcomers, self._held = newcomers, events
                break
            self._serve(events, harvest)
            ready = [
                seat
                for seat, assembler in self._assemblers.items()
                if assembler.ready_steps >= (1 if harvest.exits else wanted[seat])
            ]
            now = time.perf_counter()
            harvest.acting_s += now - polled
        self._woken = False
        is_any_team_ready = any(seat.team is not None for seat in ready)
        harvest.rollouts = {
            seat: assembler.take()
            for seat, assembler in self._assemblers.items()
            if seat in ready or (is_any_team_ready and seat.team is not None)
            if assembler.ready_steps
        }
        harvest.simulator_stats = list(self._take_simulator_stats())
        return harvest

    def _find_newcomers(self, events: list[Event]) -> list[Newcomer]:
        newcomers = []
        for event in events:
            for key, (decisions, _) in event.steps.items():
                if key not in self._behavior_and_team:
                    name, team = self._behavior_and_team[key] = split_behavior_key(key)
                    spec, package = event.specs[key], self._herd.versions.get("package")
                    _check_other_team(key, name, self._specs.setdefault(name, spec), spec)
                    newcomers.append(Newcomer(name, team, spec, decisions.obs, package))
        return sorted(newcomers, key=lambda newcomer: newcomer.team)

    def _serve(self, events: list[Event], harvest: Harvest) -> None:
        steps = [event for event in events if event.kind is EventKind.STEP]
        harvest.simulator_steps += len(steps)
        for event in steps:
            if event.first:
                self._cut_off(event.worker_id)
            self._steps[event.worker_id] += 1
            for decisions, _ in event.steps.values():
                harvest.decisions += len(decisions)
                self._agent_steps[event.worker_id] += len(decisions)
        halves = self._by_seat(steps)
        if not self._is_usual(halves):
            steps = [event for event in steps if self._cap_or_reject(event)]
            halves = self._by_seat(steps)

        # The simulators get their actions first, and step while the books are kept.
        answers: dict[Event, dict[str, ActionTuple]] = {event: {} for event in steps}
        chosen = {}
        for seat, (decided, ended) in halves.items():
            if ended and self._policies[seat].memory_size:  # It must forget before it acts anew.
                self._end_episodes(seat, ended)
            if decided:
                chosen[seat] = self._choose(seat, decided, answers)
        for event, actions in answers.items():
            self._herd.act(event, actions)
        for seat, (decided, ended) in halves.items():
            if ended and not self._policies[seat].memory_size:
                self._end_episodes(seat, ended)
            if decided:
                forbidden, choices = chosen[seat]
                self._record(seat, decided, forbidden, choices)
            self._assemblers[seat].end_step()

        for event in events:
            worker_id = event.worker_id
            self._lessons[worker_id] = self._parameters.stamp
            if event.kind is EventKind.ENV_EXITED:
                if event.env_index is None:  # Else its worker sends a terminal step.
                    self._cut_off(worker_id)
                for guard in self._guards.values():
                    guard.forget(worker_id)
                harvest.exits.append(event)
            elif self._steps[worker_id] % SWEEP_STEPS == 0:
                self._cut_off_vanished(worker_id)

    def _parts_of(self, event: Event) -> Iterator[tuple[Seat, _Part]]:
        for key, (decisions, terminals) in event.steps.items():
            name, team = self._behavior_and_team[key]
            seat = Seat(name) if (name, None) in self._policies else Seat(name, team)
            yield seat, _Part(event, key, team, decisions, terminals)

    def _by_seat(self, steps: list[Event]) -> dict[Seat, tuple[_Half | None, _Half | None]]:
        """Each seat's decisions and terminal steps."""
        parts: defaultdict[Seat, list[_Part]] = defaultdict(list)
        for event in steps:
            for seat, part in self._parts_of(event):
                parts[seat].append(part)
        halves = {}
        for seat, group in parts.items():
            decided = [part for part in group if len(part.decisions.agent_id)]
            ended = [part for part in group if len(part.terminals.agent_id)]
            halves[seat] = (
                _half(decided, [part.decisions for part in decided]) if decided else None,
                _half(ended, [part.terminals for part in ended]) if ended else None,
            )
        return halves

    def _is_usual(self, halves: Mapping[Seat, tuple[_Half | None, _Half | None]]) -> bool:
        for seat, both in halves.items():
            guard = self._guards[seat.behavior]
            for _, sent in filter(None, both):
                if not guard.is_usual(sent.observations, sent.reward, sent.group_reward):
                    return False
        return True

    def _cap_or_reject(self, event: Event) -> bool:
        """Caps the outliers in a step. Returns False if it has ended the simulator instead."""
        worker_id, withheld = event.worker_id, []
        for seat, part in self._parts_of(event):
            guard, assembler = self._guards[seat.behavior], self._assemblers[seat]
            for steps in (part.terminals, part.decisions):
                if not len(steps) or guard.is_usual(steps.obs, steps.reward, steps.group_reward):
                    continue
                keys = agent_keys(worker_id, steps.agent_id)
                try:
                    capped = guard.cap(worker_id, steps)
                except Explosion as explosion:
                    assembler.discard(int(keys[explosion.row]))
                    self._herd._reject(event, Finding("nan-data", explosion.summary))
                    return False
                for key in keys[capped.is_exploding].tolist():
                    assembler.discard(key)
                counts = capped.withheld.any(1)
                if steps is part.decisions:  # One that begins an episode has earned nothing yet.
                    counts &= ~np.isin(steps.agent_id, part.terminals.agent_id)
                withheld.append((assembler, keys[counts], capped.withheld[counts]))
        for assembler, keys, rewards in withheld:  # Statistics show what was really paid.
            assembler.add_to_totals(keys, rewards)
        return True

    def _choose(
        self, seat: Seat, decided: _Half, answers: dict[Event, dict[str, ActionTuple]]
    ) -> tuple[Array, Choices]:
        policy, memory = self._policies[seat], None
        parts, arrivals = decided
        forbidden = np.zeros((len(arrivals.keys), 0), np.bool_)
        if masks := [part.decisions.action_mask for part in parts if part.decisions.action_mask]:
            forbidden = np.concatenate(_joined_sensors(masks), axis=1)
        if policy.memory_size:
            memory = self._assemblers[seat].recall(arrivals.keys, policy.memory_size)
        choices = policy.choose(arrivals.observations, forbidden, memory)
        continuous, discrete = choices.scaled, choices.discrete.astype(np.int32)
        start = 0
        for part in parts:
            rows = slice(start, start := start + len(part.decisions))
            answers[part.event][part.key] = ActionTuple(continuous[rows], discrete[rows])
        return forbidden, choices

    def _end_episodes(self, seat: Seat, ended: _Half) -> None:
        parts, arrivals = ended
        if any(part.event.superseded for part in parts):
            for part in parts:
                _pass_on_superseded_rewards(part)
            arrivals = _half(parts, [part.terminals for part in parts]).arrivals
        interrupted = _joined([part.terminals.interrupted for part in parts])
        self._assemblers[seat].end_episodes(arrivals, interrupted)

    def _record(self, seat: Seat, decided: _Half, forbidden: Array, choices: Choices) -> None:
        parts, arrivals = decided
        team = np.repeat([part.team for part in parts], [len(part.decisions) for part in parts])
        group = _joined([part.decisions.group_id for part in parts])
        if any(part.event.superseded for part in parts):
            live = _joined([_live_rows(part) for part in parts])
            arrivals, choices = arrivals.only(live), choices.only(live)
            forbidden, team, group = forbidden[live], team[live], group[live]
        version = self._policies[seat].version
        self._assemblers[seat].record(arrivals, forbidden, choices, team, group, version)

    def _cut_off_vanished(self, worker_id: int) -> None:
        for seat, assembler in self._assemblers.items():
            count = assembler.cut_off_vanished(worker_id)
            if count and seat.behavior not in self._warned_of_vanishing:
                self._warned_of_vanishing.add(seat.behavior)
                _log.warning(
                    "%d agents of behavior %s have stopped deciding without ending their episodes. "
                    "Their steps are kept as if a time limit had struck, but rewards since their "
                    "last decisions are lost. Call EndEpisode on an agent that is done, or disable "
                    "it. If they decide again, such agents are waited for longer.",
                    count,
                    seat.behavior,
                )

    def _cut_off(self, worker_id: int) -> None:
        for assembler in self._assemblers.values():
            assembler.cut_off(worker_id)

    def _take_simulator_stats(self) -> Iterator[tuple[str, list[float], Aggregation]]:
        first_alive = next((i for i, info in enumerate(self._herd.workers) if not info.retired), 0)
        for index, channel in enumerate(self._stats_channels):
            for key, samples in channel.get_and_reset_stats().items():
                aggregation = _AGGREGATIONS[samples[-1][1]]
                if aggregation != "latest" or index == first_alive:
                    yield key, [value for value, _ in samples], aggregation


def _check_other_team(key: str, name: str, known: BehaviorSpec, spec: BehaviorSpec) -> None:
    if difference := observation_difference(known, spec) or action_difference(known, spec):
        raise Finding(
            "bad-behavior",
            f"{key} differs from the other team of behavior {name}: {difference}.",
            "Give agents with different sensors or actions different Behavior Names.",
        )


def _half(parts: list[_Part], halves: Sequence[DecisionSteps | TerminalSteps]) -> _Half:
    keys = [agent_keys(p.event.worker_id, h.agent_id) for p, h in zip(parts, halves, strict=True)]
    arrivals = Arrivals(
        _joined(keys),
        _joined_sensors([half.obs for half in halves]),
        _joined([half.reward for half in halves]),
        _joined([half.group_reward for half in halves]),
    )
    return _Half(parts, arrivals)


def _pass_on_superseded_rewards(part: _Part) -> None:
    """A decision that its own terminal entry follows starts nothing, but has earned a reward."""
    for row in part.event.superseded.get(part.key, ()):
        # With two terminal entries, the decision lay between them, and belongs to the second.
        ending = np.flatnonzero(part.terminals.agent_id == part.decisions.agent_id[row])[-1:]
        part.terminals.reward[ending] += part.decisions.reward[row]
        part.terminals.group_reward[ending] += part.decisions.group_reward[row]


def _live_rows(part: _Part) -> Array:
    live = np.ones(len(part.decisions), np.bool_)
    live[part.event.superseded.get(part.key, [])] = False
    return live


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _joined_sensors(lists: Sequence[list[Array]]) -> list[Array]:
    return [_joined(arrays) for arrays in zip(*lists, strict=True)]
