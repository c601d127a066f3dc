"""The collector for a herd on this machine: one forward pass a policy over all ready workers."""

from __future__ import annotations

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
from simherd.learning.trajectories import Arrivals, TrajectoryAssembler, agent_keys
from simherd.reporting.progress import WorkerProgress
from simherd.reporting.stats import Aggregation
from simherd.settings.parameters import Sampler
from simherd.side_channels import StatsAggregationMethod, StatsSideChannel
from simherd.specs import Array, action_difference, observation_difference, split_behavior_key
from simherd.training.collector import Harvest, Newcomer, Seat, SeatPlan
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


class _Part(NamedTuple):
    """One team of one behavior in one event."""

    event: Event
    key: str
    team: int
    decisions: DecisionSteps
    terminals: TerminalSteps


class LocalCollector:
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
        self._woken = False

    def hold(self, events: list[Event]) -> None:
        """Those that were polled before there was a collector."""
        self._held += events

    def add_seat(self, seat: Seat, plan: SeatPlan) -> None:
        self._policies[seat] = Policy(seat.behavior, plan.actor, plan.seed, plan.deterministic)
        self._policies[seat].version = plan.version
        self._assemblers[seat] = TrajectoryAssembler(plan.time_horizon, plan.tracks_groups)

    def has_seat(self, newcomer: Newcomer) -> bool:
        return any(Seat(newcomer.behavior, t) in self._policies for t in (None, newcomer.team))

    def load_weights(self, seat: Seat, weights: Mapping[str, Tensor], version: int) -> None:
        self._policies[seat].load(weights, version)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._parameters.send(samplers)

    def restart_episodes(self) -> dict[Seat, Rollout]:
        self._herd.reset()
        for worker in self._herd.workers:
            self._cut_off(worker.worker_id)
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
        parts: defaultdict[Seat, list[_Part]] = defaultdict(list)
        for event in steps:
            if event.first:
                self._cut_off(event.worker_id)
            for key, (decisions, terminals) in event.steps.items():
                name, team = self._behavior_and_team[key]
                harvest.decisions += len(decisions)
                self._agent_steps[event.worker_id] += len(decisions)
                seat = Seat(name) if (name, None) in self._policies else Seat(name, team)
                parts[seat].append(_Part(event, key, team, decisions, terminals))

        # The simulators get their actions first, and step while the books are kept.
        answers: dict[Event, dict[str, ActionTuple]] = {event: {} for event in steps}
        chosen = {seat: self._choose(seat, group, answers) for seat, group in parts.items()}
        for event, actions in answers.items():
            self._herd.act(event, actions)
        for seat, group in parts.items():
            if not self._policies[seat].memory_size:
                self._end_episodes(seat, group)
            if decided := chosen[seat]:
                self._record(seat, group, *decided)
            self._assemblers[seat].end_step()

        for event in events:
            if event.kind is EventKind.ENV_EXITED:
                if event.env_index is None:  # Else its worker sends a terminal step.
                    self._cut_off(event.worker_id)
                harvest.exits.append(event)

    def _choose(
        self, seat: Seat, parts: list[_Part], answers: dict[Event, dict[str, ActionTuple]]
    ) -> tuple[list[Array], Array, Choices] | None:
        policy, memory = self._policies[seat], None
        if policy.memory_size:  # It must forget an episode before it acts in the next.
            self._end_episodes(seat, parts)
        parts = [part for part in parts if len(part.decisions)]
        if not parts:
            return None
        observations = _joined_sensors([part.decisions.obs for part in parts])
        forbidden = np.zeros((len(observations[0]), 0), np.bool_)
        if masks := [part.decisions.action_mask for part in parts if part.decisions.action_mask]:
            forbidden = np.concatenate(_joined_sensors(masks), axis=1)
        if policy.memory_size:
            keys = [agent_keys(part.event.worker_id, part.decisions.agent_id) for part in parts]
            memory = self._assemblers[seat].recall(_joined(keys), policy.memory_size)
        choices = policy.choose(observations, forbidden, memory)
        continuous, discrete = choices.scaled, choices.discrete.astype(np.int32)
        start = 0
        for part in parts:
            rows = slice(start, start := start + len(part.decisions))
            answers[part.event][part.key] = ActionTuple(continuous[rows], discrete[rows])
        return observations, forbidden, choices

    def _end_episodes(self, seat: Seat, parts: list[_Part]) -> None:
        if ended := [part for part in parts if len(part.terminals)]:
            for part in ended:
                _pass_on_superseded_rewards(part)
            halves = [part.terminals for part in ended]
            self._assemblers[seat].end_episodes(
                _arrivals(ended, halves, _joined_sensors([half.obs for half in halves])),
                _joined([half.interrupted for half in halves]),
            )

    def _record(
        self,
        seat: Seat,
        parts: list[_Part],
        observations: list[Array],
        forbidden: Array,
        choices: Choices,
    ) -> None:
        parts = [part for part in parts if len(part.decisions)]
        arrivals = _arrivals(parts, [part.decisions for part in parts], observations)
        team = np.repeat([part.team for part in parts], [len(part.decisions) for part in parts])
        group = _joined([part.decisions.group_id for part in parts])
        if any(part.event.superseded for part in parts):
            live = _joined([_live_rows(part) for part in parts])
            arrivals, choices = arrivals.only(live), choices.only(live)
            forbidden, team, group = forbidden[live], team[live], group[live]
        version = self._policies[seat].version
        self._assemblers[seat].record(arrivals, forbidden, choices, team, group, version)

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


def _arrivals(
    parts: list[_Part], halves: Sequence[DecisionSteps | TerminalSteps], observations: list[Array]
) -> Arrivals:
    keys = [agent_keys(p.event.worker_id, h.agent_id) for p, h in zip(parts, halves, strict=True)]
    return Arrivals(
        _joined(keys),
        observations,
        _joined([half.reward for half in halves]),
        _joined([half.group_reward for half in halves]),
    )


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
