"""The collector for a herd on this machine: one forward pass a policy over all ready workers."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps
from torch import Tensor

from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.elastic_herd import ElasticHerd
from simherd.herd.events import Event, EventKind
from simherd.reporting.progress import NOT_CONNECTED, RETIRED, STEPPING, WorkerProgress
from simherd.reporting.stats import Aggregation
from simherd.rollouts.open_episodes import AgentSteps, agent_keys
from simherd.rollouts.policy import Actions, Policy
from simherd.rollouts.rollout import Rollout
from simherd.rollouts.trajectories import TrajectoryAssembler
from simherd.rollouts.vanished_agents import SWEEP_STEPS
from simherd.settings.parameters import Sampler
from simherd.side_channels import StatsAggregationMethod
from simherd.specs import Array, action_difference, observation_difference, split_behavior_key
from simherd.training.collector import CollectResult, NewBehavior, PolicyId, PolicyPlan
from simherd.training.explosions import Explosion, ExplosionGuard
from simherd.training.scaling.scaler import Scaler
from simherd.training.simulators import Simulators

_STATES = {
    None: "waiting to start",
    "launch": NOT_CONNECTED,
    "handshake": "connecting",
    "reset": "resetting",
    "step": STEPPING,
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
    """The steps of one team of one behavior in one event."""

    event: Event
    key: str
    team: int
    decisions: DecisionSteps
    terminals: TerminalSteps


class _JoinedSteps(NamedTuple):
    """Either the decisions or the terminal steps of one policy, from any number of workers."""

    parts: list[_Part]
    sent: AgentSteps


class LocalCollector:
    """Steps a herd with the acting policies, and assembles what it sends into rollouts."""

    def __init__(self, simulators: Simulators, longest_collect_s: float = 1.0) -> None:
        self._longest_collect_s = longest_collect_s
        self._herd = simulators.herd
        self._stats_channels = simulators.stats_channels
        self._parameters = simulators.parameters
        self._policies: dict[PolicyId, Policy] = {}
        self._assemblers: dict[PolicyId, TrajectoryAssembler] = {}
        self._specs: dict[str, BehaviorSpec] = {}
        self._behavior_and_team: dict[str, tuple[str, int]] = {}
        self._held: list[Event] = []
        self._agent_steps: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self._first_id = self._herd.workers[0].worker_id
        ids = range(self._first_id, self._first_id + len(self._stats_channels))
        self._lessons = dict.fromkeys(ids, self._parameters.stamp)
        """For each worker, the stamp of the parameters under which its next step is played."""
        self._guards: dict[str, ExplosionGuard] = {}
        self._warned_of_vanishing: set[str] = set()
        self._scaler = Scaler(self._herd) if isinstance(self._herd, ElasticHerd) else None
        self._woken = False

    def hold(self, events: list[Event]) -> None:
        """Takes the events that were polled before this collector existed, to answer them first."""
        self._held += events

    def add_policy(self, policy_id: PolicyId, plan: PolicyPlan) -> None:
        self._policies[policy_id] = Policy(
            policy_id.behavior, plan.actor, plan.seed, plan.deterministic
        )
        self._policies[policy_id].version = plan.version
        if self._scaler and policy_id.behavior not in self._guards:
            self._scaler.keep_free(plan.learning_bytes)
        self._assemblers[policy_id] = TrajectoryAssembler(
            plan.time_horizon, plan.tracks_groups, self._lessons
        )
        if policy_id.behavior not in self._guards:
            self._guards[policy_id.behavior] = ExplosionGuard(
                policy_id.behavior, plan.actor, self._steps
            )

    def has_policy_for(self, new_behavior: NewBehavior) -> bool:
        return any(
            PolicyId(new_behavior.behavior, t) in self._policies for t in (None, new_behavior.team)
        )

    def load_weights(
        self, policy_id: PolicyId, weights: Mapping[str, Tensor], version: int
    ) -> None:
        self._policies[policy_id].load(weights, version)

    def set_parameters(self, samplers: Mapping[str, Sampler], lesson: str | None = None) -> None:
        self._parameters.send(samplers)
        self._herd._name_lesson(lesson)
        phases = {info.worker_id: info.phase for info in self._herd.workers}
        for worker_id in self._lessons:  # The others get them with their next actions.
            if phases.get(worker_id) in _BEFORE_FIRST_RESET:
                self._lessons[worker_id] = self._parameters.stamp

    def restart_episodes(self) -> dict[PolicyId, Rollout]:
        self._herd.reset()
        for worker in self._herd.workers:
            self._cut_off(worker.worker_id)
            self._lessons[worker.worker_id] = self._parameters.stamp
        return self.take_rollouts()

    def take_rollouts(self) -> dict[PolicyId, Rollout]:
        """Returns all closed trajectories, however few."""
        return {
            policy_id: each.take()
            for policy_id, each in self._assemblers.items()
            if each.ready_steps
        }

    def workers(self) -> list[WorkerProgress]:
        return [
            WorkerProgress(
                info.worker_id,
                RETIRED if info.retired else _STATES[info.phase],
                self._agent_steps[info.worker_id],
                info.restarts,
                info.port,
                info.restart_in,
            )
            for info in self._herd.workers
        ]

    def wake(self) -> None:
        self._woken = True
        self._herd.wake()

    def collect(self, wanted: Mapping[PolicyId, int]) -> CollectResult:
        result = CollectResult()
        now = time.perf_counter()
        deadline = now + self._longest_collect_s
        ready: list[PolicyId] = []
        # Only counts decide when a rollout is handed over, never the clock: a seed repeats a run.
        while now < deadline and not (ready or result.exits or self._woken):
            events, self._held = self._held or self._herd.poll(deadline - now), []
            polled = time.perf_counter()
            result.waiting_s += (waited := polled - now)
            if new_behaviors := self._find_new_behaviors(events):
                result.new_behaviors, self._held = new_behaviors, events
                break
            self._serve(events, result)
            if self._scaler:
                for worker_id in self._scaler.note(events, waited, time.perf_counter() - polled):
                    self._forget_worker(worker_id)
            ready = [
                policy_id
                for policy_id, assembler in self._assemblers.items()
                if assembler.ready_steps >= (1 if result.exits else wanted[policy_id])
            ]
            now = time.perf_counter()
            result.acting_s += now - polled
        self._woken = False
        is_any_team_ready = any(policy_id.team is not None for policy_id in ready)
        result.rollouts = {
            policy_id: assembler.take()
            for policy_id, assembler in self._assemblers.items()
            if policy_id in ready or (is_any_team_ready and policy_id.team is not None)
            if assembler.ready_steps
        }
        result.simulator_stats = list(self._take_simulator_stats())
        return result

    def _find_new_behaviors(self, events: list[Event]) -> list[NewBehavior]:
        new_behaviors = []
        for event in events:
            for key, (decisions, _) in event.steps.items():
                if key not in self._behavior_and_team:
                    name, team = self._behavior_and_team[key] = split_behavior_key(key)
                    spec, package = event.specs[key], self._herd.versions.get("package")
                    _check_other_team(key, name, self._specs.setdefault(name, spec), spec)
                    new_behaviors.append(NewBehavior(name, team, spec, decisions.obs, package))
        return sorted(new_behaviors, key=lambda new_behavior: new_behavior.team)

    def _serve(self, events: list[Event], result: CollectResult) -> None:
        """Answers the steps among `events` with actions, records them, and notes the exits."""
        steps = [event for event in events if event.kind is EventKind.STEP]
        result.simulator_steps += len(steps)
        for event in steps:
            if event.first:
                self._cut_off(event.worker_id)
            self._steps[event.worker_id] += 1
            for decisions, _ in event.steps.values():
                result.decisions += len(decisions)
                self._agent_steps[event.worker_id] += len(decisions)
        by_policy = self._by_policy(steps)
        if not self._is_usual(by_policy):
            steps = [event for event in steps if self._cap_or_reject(event)]
            by_policy = self._by_policy(steps)

        # The simulators get their actions first, and step while the trajectories are recorded.
        answers: dict[Event, dict[str, ActionTuple]] = {event: {} for event in steps}
        chosen = {}
        for policy_id, (decided, ended) in by_policy.items():
            if (
                ended and self._policies[policy_id].memory_size
            ):  # It must forget before it acts anew.
                self._end_episodes(policy_id, ended)
            if decided:
                chosen[policy_id] = self._choose(policy_id, decided, answers)
        for event, answer in answers.items():
            self._herd.act(event, answer)
        for policy_id, (decided, ended) in by_policy.items():
            if ended and not self._policies[policy_id].memory_size:
                self._end_episodes(policy_id, ended)
            if decided:
                action_mask, actions = chosen[policy_id]
                self._record(policy_id, decided, action_mask, actions)
            self._assemblers[policy_id].end_step()

        for event in events:
            worker_id = event.worker_id
            self._lessons[worker_id] = self._parameters.stamp
            if event.kind is EventKind.ENV_EXITED:
                if event.env_index is None:  # Else its worker sends a terminal step.
                    self._cut_off(worker_id)
                for guard in self._guards.values():
                    guard.forget(worker_id)
                result.exits.append(event)
            elif self._steps[worker_id] % SWEEP_STEPS == 0:
                self._cut_off_vanished(worker_id)

    def _parts_of(self, event: Event) -> Iterator[tuple[PolicyId, _Part]]:
        for key, (decisions, terminals) in event.steps.items():
            name, team = self._behavior_and_team[key]
            policy_id = PolicyId(name) if (name, None) in self._policies else PolicyId(name, team)
            yield policy_id, _Part(event, key, team, decisions, terminals)

    def _by_policy(
        self, steps: list[Event]
    ) -> dict[PolicyId, tuple[_JoinedSteps | None, _JoinedSteps | None]]:
        """Joins the events into each policy's decisions and its terminal steps."""
        parts: defaultdict[PolicyId, list[_Part]] = defaultdict(list)
        for event in steps:
            for policy_id, part in self._parts_of(event):
                parts[policy_id].append(part)
        by_policy = {}
        for policy_id, group in parts.items():
            decided = [part for part in group if len(part.decisions.agent_id)]
            ended = [part for part in group if len(part.terminals.agent_id)]
            by_policy[policy_id] = (
                _join_steps(decided, [part.decisions for part in decided]) if decided else None,
                _join_steps(ended, [part.terminals for part in ended]) if ended else None,
            )
        return by_policy

    def _is_usual(
        self, by_policy: Mapping[PolicyId, tuple[_JoinedSteps | None, _JoinedSteps | None]]
    ) -> bool:
        for policy_id, both in by_policy.items():
            guard = self._guards[policy_id.behavior]
            for _, sent in filter(None, both):
                if not guard.is_usual(sent.observations, sent.reward, sent.group_reward):
                    return False
        return True

    def _cap_or_reject(self, event: Event) -> bool:
        """Caps the outliers in a step. Returns False if it has ended the simulator instead."""
        worker_id, withheld = event.worker_id, []
        for policy_id, part in self._parts_of(event):
            guard, assembler = self._guards[policy_id.behavior], self._assemblers[policy_id]
            for steps in (part.terminals, part.decisions):
                if not len(steps) or guard.is_usual(steps.obs, steps.reward, steps.group_reward):
                    continue
                keys = agent_keys(worker_id, steps.agent_id)
                try:
                    capped = guard.cap(worker_id, steps)
                except Explosion as explosion:
                    assembler.discard(int(keys[explosion.row]))
                    self._herd._reject(event, KnownFailure("nan-data", explosion.summary))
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
        self,
        policy_id: PolicyId,
        decided: _JoinedSteps,
        answers: dict[Event, dict[str, ActionTuple]],
    ) -> tuple[Array, Actions]:
        policy, memory = self._policies[policy_id], None
        parts, sent = decided
        action_mask = np.zeros((len(sent.keys), 0), np.bool_)
        if masks := [part.decisions.action_mask for part in parts if part.decisions.action_mask]:
            action_mask = np.concatenate(_joined_sensors(masks), axis=1)
        if policy.memory_size:
            memory = self._assemblers[policy_id].recall(sent.keys, policy.memory_size)
        actions = policy.choose(sent.observations, action_mask, memory)
        continuous, discrete = actions.scaled, actions.discrete.astype(np.int32)
        start = 0
        for part in parts:
            rows = slice(start, start := start + len(part.decisions))
            answers[part.event][part.key] = ActionTuple(continuous[rows], discrete[rows])
        return action_mask, actions

    def _end_episodes(self, policy_id: PolicyId, ended: _JoinedSteps) -> None:
        parts, sent = ended
        if any(part.event.superseded for part in parts):
            for part in parts:
                _pass_on_superseded_rewards(part)
            sent = _join_steps(parts, [part.terminals for part in parts]).sent
        interrupted = _joined([part.terminals.interrupted for part in parts])
        self._assemblers[policy_id].end_episodes(sent, interrupted)

    def _record(
        self, policy_id: PolicyId, decided: _JoinedSteps, action_mask: Array, actions: Actions
    ) -> None:
        parts, sent = decided
        team = _teams_of(tuple([(part.team, len(part.decisions.agent_id)) for part in parts]))
        group = _joined([part.decisions.group_id for part in parts])
        if any(part.event.superseded for part in parts):
            live = _joined([_live_rows(part) for part in parts])
            sent, actions = sent.only(live), actions.only(live)
            action_mask, team, group = action_mask[live], team[live], group[live]
        version = self._policies[policy_id].version
        self._assemblers[policy_id].record(sent, action_mask, actions, team, group, version)

    def _cut_off_vanished(self, worker_id: int) -> None:
        for policy_id, assembler in self._assemblers.items():
            count = assembler.cut_off_vanished(worker_id)
            if count and policy_id.behavior not in self._warned_of_vanishing:
                self._warned_of_vanishing.add(policy_id.behavior)
                _log.warning(
                    "%d agents of behavior %s have stopped deciding without ending their episodes. "
                    "Their steps are kept as if a time limit had struck, but rewards since their "
                    "last decisions are lost. Call EndEpisode on an agent that is done, or disable "
                    "it. If they decide again, such agents are waited for longer.",
                    count,
                    policy_id.behavior,
                )

    def _forget_worker(self, worker_id: int) -> None:
        self._cut_off(worker_id)
        for guard in self._guards.values():
            guard.forget(worker_id)

    def _cut_off(self, worker_id: int) -> None:
        for assembler in self._assemblers.values():
            assembler.cut_off(worker_id)

    def _take_simulator_stats(self) -> Iterator[tuple[str, list[float], Aggregation]]:
        first_alive = next((info.worker_id for info in self._herd.workers if not info.retired), 0)
        for worker_id, channel in enumerate(self._stats_channels, self._first_id):
            for key, samples in channel.get_and_reset_stats().items():
                aggregation = _AGGREGATIONS[samples[-1][1]]
                if aggregation != "latest" or worker_id == first_alive:
                    yield key, [value for value, _ in samples], aggregation


def _check_other_team(key: str, name: str, known: BehaviorSpec, spec: BehaviorSpec) -> None:
    if difference := observation_difference(known, spec) or action_difference(known, spec):
        raise KnownFailure(
            "bad-behavior",
            f"{key} differs from the other team of behavior {name}: {difference}.",
            "Give agents with different sensors or actions different Behavior Names.",
        )


@functools.lru_cache(64)
def _teams_of(teams_and_rows: tuple[tuple[int, int], ...]) -> Array:
    teams, rows = zip(*teams_and_rows, strict=True)
    team: Array = np.repeat(teams, rows)
    team.flags.writeable = False
    return team


def _join_steps(
    parts: list[_Part], per_part: Sequence[DecisionSteps | TerminalSteps]
) -> _JoinedSteps:
    keys = [agent_keys(p.event.worker_id, h.agent_id) for p, h in zip(parts, per_part, strict=True)]
    sent = AgentSteps(
        _joined(keys),
        _joined_sensors([steps.obs for steps in per_part]),
        _joined([steps.reward for steps in per_part]),
        _joined([steps.group_reward for steps in per_part]),
    )
    return _JoinedSteps(parts, sent)


def _pass_on_superseded_rewards(part: _Part) -> None:
    """Moves the reward of a decision just before its agent's terminal step to that step."""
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
