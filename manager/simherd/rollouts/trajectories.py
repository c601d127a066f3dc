"""Turns the steps of many agents, which come and go as they like, into trajectories.

Every decision has a row in the pool of `OpenEpisodes`. A trajectory is known by its first row, and
is only put in order when it is handed over. All of it works on whole arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from simherd.rollouts.groups import GroupTracker, group_keys
from simherd.rollouts.open_episodes import (
    GROUP,
    LESSON,
    OWN,
    STEPS,
    WORKER_SHIFT,
    AgentSteps,
    OpenEpisodes,
    agent_keys,
)
from simherd.rollouts.policy import Actions
from simherd.rollouts.rollout import PARTIAL, Episodes, Rollout
from simherd.rollouts.row_pool import NO_ROW
from simherd.rollouts.vanished_agents import VanishedAgents, drop_oldest
from simherd.specs import Array

__all__ = ["AgentSteps", "TrajectoryAssembler", "agent_keys"]


@dataclass(slots=True)
class _Closed:
    """Trajectories that were closed together, and wait to be handed over."""

    first_rows: Array
    lengths: Array
    agents: Array
    terminated: Array
    final_observations: list[Array]
    episode_totals: Array | None
    """Of shape [trajectories, 4] if they end their episodes, and otherwise None."""
    continues: bool
    final_memory: Array | None


class TrajectoryAssembler:
    """Keeps the open trajectories of the agents that act with one policy.

    For each step, call `end_episodes`, `recall` if there is memory, `record` and `end_step`.
    """

    def __init__(
        self,
        time_horizon: int,
        tracks_groups: bool = False,
        lessons: Mapping[int, int] | None = None,
    ) -> None:
        """The caller keeps in `lessons` the stamp of the parameters that each worker has."""
        self.ready_steps = 0
        """The number of steps that `take` would hand over."""
        self._time_horizon = time_horizon
        self._tracks_groups = tracks_groups
        self._groups: GroupTracker | None = None
        self._episodes = OpenEpisodes()
        self._pool = self._episodes.pool
        self._last_row = self._episodes.last_row
        self._has_columns = False
        """The first decision shows their shapes and types."""
        self._sensors: list[str] = []
        self._closed: list[_Closed] = []
        self._lessons = {} if lessons is None else lessons
        self._next_lesson: dict[int, int] = {}
        """The lesson of each agent's next episode, which Unity may begin long before it decides."""
        self._vanished = VanishedAgents()
        self._abandoned: set[int] = set()

    def end_episodes(self, ended: AgentSteps, interrupted: Array) -> None:
        """Closes the trajectories of agents with a terminal step, if they have an open decision."""
        for key in ended.keys.tolist():
            self._next_lesson[key] = self._lessons.get(key >> WORKER_SHIFT, 0)
            self._vanished.note_return(key >> WORKER_SHIFT, key)
        drop_oldest(self._next_lesson)
        known, last, totals = self._episodes.end(ended)
        if len(last):
            ended = ended.only(known)
            self._close(last, ended.keys, ended.observations, ~interrupted[known], totals)
            if self._groups:
                self._groups.note_endings(last, ended.reward, ended.observations)

    def recall(self, keys: Array, memory_size: int) -> Array:
        """Returns these agents' memory, which is zeros at the start of an episode."""
        if not self._has_columns:
            return np.zeros((len(keys), memory_size), np.float32)
        return self._episodes.latest("next_memory", keys)

    def record(
        self,
        deciding: AgentSteps,
        action_mask: Array,
        actions: Actions,
        team: Array,
        group: Array,
        policy_version: int,
    ) -> None:
        """Stores decisions with their actions, and closes trajectories at the time horizon."""
        given = {
            "action_mask": action_mask,
            "continuous": actions.continuous,
            "discrete": actions.discrete,
            "log_probs": actions.log_probs,
            "entropy": actions.entropy,
            "team": team,
            "group": group,
        }
        if actions.memory is not None and actions.next_memory is not None:
            given |= {"memory": actions.memory, "next_memory": actions.next_memory}
        if not self._has_columns:
            self._add_columns(given, deciding.observations)
        given.update(zip(self._sensors, deciding.observations, strict=True))
        last, rows, beginning = self._episodes.decide(deciding)
        columns = self._pool.columns
        for name, values in given.items():
            if values.size:
                columns[name][rows] = values
        columns["policy_version"][rows] = policy_version
        for index in beginning:
            key = int(deciding.keys[index])
            lesson = self._next_lesson.pop(key, None)
            if lesson is None:
                lesson = self._lessons.get(key >> WORKER_SHIFT, 0)
            columns["totals"][rows[index], LESSON] = lesson

        position = columns["position"][last] + 1
        if self._time_horizon in position.tolist():  # Quicker than asking NumPy.
            full = position == self._time_horizon
            final = [values[full] for values in deciding.observations]
            self._close(last[full], deciding.keys[full], final)
            position[full] = 0
        columns["position"][rows] = position
        columns["first_row"][rows] = np.where(position, columns["first_row"][last], rows)
        if self._groups:
            members = group_keys(deciding.keys >> WORKER_SHIFT, team, group)
            self._groups.note_decisions(last, deciding.reward, rows, members)

    def end_step(self) -> None:
        if self._groups:
            self._groups.settle()

    def cut_off(self, worker_id: int) -> None:
        """Keeps what a worker's open episodes have completed, as if a time limit had struck."""
        self._cut_off(self._episodes.agents_of(worker_id)[0])
        self._vanished.forget(worker_id)
        self._next_lesson = {
            key: lesson
            for key, lesson in self._next_lesson.items()
            if key >> WORKER_SHIFT != worker_id
        }

    def cut_off_vanished(self, worker_id: int) -> int:
        """Cuts off a worker's vanished agents, and counts them. Call it every `SWEEP_STEPS`."""
        if not self._has_columns:
            return 0
        columns = self._pool.columns
        keys, rows, silence = self._episodes.sweep(worker_id)
        size = (columns["position"][rows] + 1) * (self._pool.row_bytes if silence.any() else 0)
        grouped = (columns["group"][rows] != 0) & self._tracks_groups
        vanished = keys[self._vanished.sweep(worker_id, keys, silence, size, grouped)]
        self._cut_off(vanished)
        self._next_lesson.update(dict.fromkeys(vanished.tolist(), PARTIAL))
        drop_oldest(self._next_lesson)
        return len(vanished)

    def discard(self, key: int) -> None:
        """Drops an agent's open trajectory. What is left of its episode is `PARTIAL`."""
        if (last := self._last_row.pop(key, NO_ROW)) != NO_ROW:
            first_rows = self._pool.columns["first_row"]
            self._abandoned.add(key)
            self._next_lesson[key] = PARTIAL
            self._release(np.flatnonzero(first_rows == first_rows[last]))

    def add_to_totals(self, keys: Array, rewards: Array) -> None:
        """Adds own and group rewards, [agents, 2], that count for episodes but are not learned."""
        self._episodes.add_to_totals(keys, rewards)

    def take(self) -> Rollout:
        """Hands over all closed trajectories as one rollout. There must be some."""
        closed, self._closed, self.ready_steps = self._closed, [], 0
        columns = self._pool.columns
        lengths = np.concatenate([part.lengths for part in closed])
        ends = lengths.cumsum()

        start_by_first_row = np.full(self._pool.capacity, -1)
        start_by_first_row[np.concatenate([part.first_rows for part in closed])] = ends - lengths
        starts = start_by_first_row[columns["first_row"]]
        unordered = np.flatnonzero(starts >= 0)
        rows = np.empty_like(unordered)
        rows[starts[unordered] + columns["position"][unordered]] = unordered

        finals = zip(*(part.final_observations for part in closed), strict=True)
        plain = ("action_mask", "continuous", "discrete", "log_probs", "entropy", "team", "group")
        counts = [len(part.lengths) for part in closed]
        after = [part.final_memory for part in closed if part.final_memory is not None]
        rollout = Rollout(
            observations=[columns[sensor][rows] for sensor in self._sensors],
            reward=columns["outcome"][rows, OWN],
            group_reward=columns["outcome"][rows, GROUP],
            policy_version=columns["policy_version"][rows],
            lengths=lengths,
            terminated=np.concatenate([part.terminated for part in closed]),
            final_observations=[np.concatenate(sensor) for sensor in finals],
            agent=np.concatenate([part.agents for part in closed]),
            begins=columns["totals"][rows[ends - lengths], STEPS] == 0,
            continues=np.repeat([part.continues for part in closed], counts),
            episodes=_finished_episodes(closed, ends),
            memory=columns["memory"][rows] if after else None,
            final_memory=np.concatenate(after) if after else None,
            mates=self._groups.mates_of(rows, rows[ends - 1]) if self._groups else None,
            abandoned=self._take_abandoned(),
            **{name: columns[name][rows] for name in plain},
        )
        self._release(rows)
        return rollout

    def _cut_off(self, keys: Array) -> None:
        if not len(keys):
            return
        columns = self._pool.columns
        unanswered = self._episodes.drop(keys)
        if (is_begun := columns["position"][unanswered] > 0).any():
            ends = unanswered[is_begun]
            final = [columns[sensor][ends] for sensor in self._sensors]
            self._close(ends, keys[is_begun], final, includes_last=False)
        is_at_horizon = ~is_begun & (columns["totals"][unanswered, STEPS] > 0)
        self._abandoned.update(keys[is_at_horizon].tolist())
        self._release(unanswered)

    def _take_abandoned(self) -> tuple[int, ...]:
        """Leaves out agents whose id is in use again, in an episode that has reached a horizon."""
        steps = self._pool.columns["totals"][:, STEPS]
        keys, self._abandoned = sorted(self._abandoned), set()
        rows = [self._last_row.get(key, NO_ROW) for key in keys]
        return tuple(itertools.compress(keys, steps[rows] < self._time_horizon))

    def _add_columns(self, given: dict[str, Array], observations: list[Array]) -> None:
        self._has_columns = True
        self._sensors = [f"sensor {index}" for index in range(len(observations))]
        for name, sample in (given | dict(zip(self._sensors, observations, strict=True))).items():
            self._pool.add_column(name, sample)
        for name in ("position", "first_row", "policy_version"):
            self._pool.add_column(name, np.zeros(1, np.intp))
        self._pool.columns["position"][NO_ROW] = -1
        if self._tracks_groups:
            self._groups = GroupTracker(self._pool, self._sensors)

    def _close(
        self,
        last: Array,
        agents: Array,
        final_observations: list[Array],
        terminated: Array | None = None,
        episode_totals: Array | None = None,
        includes_last: bool = True,
    ) -> None:
        columns = self._pool.columns
        lengths = columns["position"][last] + includes_last
        memory = columns.get("next_memory" if includes_last else "memory")
        self._closed.append(
            _Closed(
                columns["first_row"][last],
                lengths,
                agents,
                np.zeros(len(last), np.bool_) if terminated is None else terminated,
                final_observations,
                episode_totals,
                continues=includes_last and episode_totals is None,
                final_memory=None if memory is None else memory[last],
            )
        )
        self.ready_steps += int(lengths.sum())

    def _release(self, rows: Array) -> None:
        first_rows = self._pool.columns["first_row"]
        first_rows[rows] = NO_ROW
        if self._groups:
            rows = self._groups.retire(rows, in_use=np.flatnonzero(first_rows))
        self._pool.release(rows)


def _finished_episodes(closed: list[_Closed], ends: Array) -> Episodes:
    finished = [part.episode_totals for part in closed if part.episode_totals is not None]
    totals = np.concatenate(finished) if finished else np.zeros((0, 4))
    ends_episode = np.repeat(
        [part.episode_totals is not None for part in closed], [len(part.lengths) for part in closed]
    )
    return Episodes(
        ended_at=ends[ends_episode],
        reward=totals[:, OWN],
        group_reward=totals[:, GROUP],
        length=totals[:, STEPS],
        lesson=totals[:, LESSON].astype(np.int64),
    )
