"""Turns the steps of many agents, which come and go as they like, into trajectories.

Every decision takes a row from a pool. The agent's next entry completes that row with its reward.
A trajectory is known by its first row, and is only put in order when it is handed over. All of it
works on whole arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from simherd.learning.columns import NO_ROW, RowPool
from simherd.learning.groups import GroupBook, group_keys
from simherd.learning.policy import Choices
from simherd.learning.rollout import PARTIAL, Episodes, Rollout
from simherd.learning.silent_agents import SilentAgents, drop_oldest
from simherd.specs import Array

_WORKER_SHIFT = 32
# What a row carries from its agent's previous row, and the reward that completes it.
_OWN, _GROUP, _STEPS, _LESSON = range(4)
_ONE_STEP = np.array([[0, 0, 1, 0]], np.float32)


def agent_keys(worker_id: int, agent_ids: Array) -> Array:
    return np.add(agent_ids.view(np.uint32), worker_id << _WORKER_SHIFT, dtype=np.int64)


@dataclass(slots=True)
class Arrivals:
    """Entries of one behavior, from any number of workers and teams."""

    keys: Array
    observations: list[Array]
    reward: Array
    group_reward: Array

    def only(self, rows: Array) -> Arrivals:
        observations = [values[rows] for values in self.observations]
        return Arrivals(self.keys[rows], observations, self.reward[rows], self.group_reward[rows])


@dataclass(slots=True)
class _Closed:
    first_rows: Array
    lengths: Array
    agents: Array
    terminated: Array
    final_observations: list[Array]
    episode_totals: Array | None
    """[trajectories, 4] if they end their episodes."""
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
        """In trajectories that `take` would hand over."""
        self._time_horizon = time_horizon
        self._tracks_groups = tracks_groups
        self._groups: GroupBook | None = None
        self._pool: RowPool | None = None
        self._sensors: list[str] = []
        self._last_row: dict[int, int] = {}
        self._closed: list[_Closed] = []
        self._lessons = {} if lessons is None else lessons
        self._next_lesson: dict[int, int] = {}
        """Unity begins an episode when the last one ends, which may be long before it decides."""
        self._silent = SilentAgents()
        self._abandoned: set[int] = set()

    def end_episodes(self, ended: Arrivals, interrupted: Array) -> None:
        """Terminal entries. Those of agents with no open decision are dropped."""
        keys = ended.keys.tolist()
        for key in keys:
            self._next_lesson[key] = self._lessons.get(key >> _WORKER_SHIFT, 0)
            self._silent.note_return(key >> _WORKER_SHIFT, key)
        drop_oldest(self._next_lesson)
        last = np.fromiter(map(self._last_row.pop, keys, itertools.repeat(NO_ROW)), np.intp)
        known = last != NO_ROW
        if known.any():
            last, ended = last[known], ended.only(known)
            totals = self._complete(last, ended)
            self._close(last, ended.keys, ended.observations, ~interrupted[known], totals)
            if self._groups:
                self._groups.note_endings(last, ended.reward, ended.observations)

    def recall(self, keys: Array, memory_size: int) -> Array:
        """These agents' memory: zeros at the start of an episode."""
        if not self._pool:
            return np.zeros((len(keys), memory_size), np.float32)
        last = np.fromiter(
            map(self._last_row.get, keys.tolist(), itertools.repeat(NO_ROW)), np.intp
        )
        memory: Array = self._pool.columns["next_memory"][last]
        return memory

    def record(
        self,
        deciding: Arrivals,
        forbidden: Array,
        choices: Choices,
        team: Array,
        group: Array,
        policy_version: int,
    ) -> None:
        """Decision entries with what the policy chose for them."""
        given = {
            "forbidden": forbidden,
            "continuous": choices.continuous,
            "discrete": choices.discrete,
            "log_probs": choices.log_probs,
            "entropy": choices.entropy,
            "team": team,
            "group": group,
        }
        if choices.memory is not None and choices.next_memory is not None:
            given |= {"memory": choices.memory, "next_memory": choices.next_memory}
        pool = self._pool or self._create_pool(given, deciding.observations)
        given.update(zip(self._sensors, deciding.observations, strict=True))
        keys = deciding.keys.tolist()
        rows = pool.claim(len(keys))
        columns = pool.columns
        for name, values in given.items():
            if values.size:
                columns[name][rows] = values
        columns["policy_version"][rows] = policy_version
        columns["silent_sweeps"][rows] = 0

        last = np.fromiter(map(self._last_row.get, keys, itertools.repeat(NO_ROW)), np.intp)
        self._last_row.update(zip(keys, rows.tolist(), strict=True))
        totals = self._complete(last, deciding)
        for new in (last == NO_ROW).nonzero()[0].tolist():
            lesson = self._next_lesson.pop(keys[new], None)
            if lesson is None:
                lesson = self._lessons.get(keys[new] >> _WORKER_SHIFT, 0)
            totals[new] = 0, 0, 0, lesson  # A reward before the first action belongs to no episode.
        columns["totals"][rows] = totals

        position = columns["position"][last] + 1
        if (full := position == self._time_horizon).any():
            final = [values[full] for values in deciding.observations]
            self._close(last[full], deciding.keys[full], final)
            position[full] = 0
        columns["position"][rows] = position
        columns["first_row"][rows] = np.where(position, columns["first_row"][last], rows)
        if self._groups:
            members = group_keys(deciding.keys >> _WORKER_SHIFT, team, group)
            self._groups.note_decisions(last, deciding.reward, rows, members)

    def end_step(self) -> None:
        if self._groups:
            self._groups.settle()

    def cut_off(self, worker_id: int) -> None:
        """Keeps what a worker's open episodes have completed, as if a time limit had struck."""
        self._cut_off(self._open_agents(worker_id)[0])
        self._silent.forget(worker_id)
        self._next_lesson = {
            key: lesson
            for key, lesson in self._next_lesson.items()
            if key >> _WORKER_SHIFT != worker_id
        }

    def cut_off_vanished(self, worker_id: int) -> int:
        """Call every `SWEEP_STEPS` steps of a worker. Returns how many agents it gave up on."""
        if not self._pool:
            return 0
        columns = self._pool.columns
        keys, rows = self._open_agents(worker_id)
        silence = columns["silent_sweeps"][rows]
        columns["silent_sweeps"][rows] = silence + 1
        size = (columns["position"][rows] + 1) * (self._pool.row_bytes if silence.any() else 0)
        grouped = (columns["group"][rows] != 0) & self._tracks_groups
        vanished = keys[self._silent.sweep(worker_id, keys, silence, size, grouped)]
        self._cut_off(vanished)
        self._next_lesson.update(dict.fromkeys(vanished.tolist(), PARTIAL))
        drop_oldest(self._next_lesson)
        return len(vanished)

    def discard(self, key: int) -> None:
        """Drops an agent's open trajectory. What is left of its episode is `PARTIAL`."""
        if self._pool and (last := self._last_row.pop(key, NO_ROW)) != NO_ROW:
            first_rows = self._pool.columns["first_row"]
            self._abandoned.add(key)
            self._next_lesson[key] = PARTIAL
            self._release(np.flatnonzero(first_rows == first_rows[last]))

    def add_to_totals(self, keys: Array, rewards: Array) -> None:
        """[agents, 2]: own and group rewards that count for their episodes but are not learned."""
        for key, reward in zip(keys.tolist(), rewards, strict=True):
            if self._pool and key in self._last_row:
                self._pool.columns["totals"][self._last_row[key], :_STEPS] += reward

    def take(self) -> Rollout:
        """All closed trajectories. There must be some."""
        assert self._pool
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
        plain = ("forbidden", "continuous", "discrete", "log_probs", "entropy", "team", "group")
        counts = [len(part.lengths) for part in closed]
        after = [part.final_memory for part in closed if part.final_memory is not None]
        rollout = Rollout(
            observations=[columns[sensor][rows] for sensor in self._sensors],
            reward=columns["outcome"][rows, _OWN],
            group_reward=columns["outcome"][rows, _GROUP],
            policy_version=columns["policy_version"][rows],
            lengths=lengths,
            terminated=np.concatenate([part.terminated for part in closed]),
            final_observations=[np.concatenate(sensor) for sensor in finals],
            agent=np.concatenate([part.agents for part in closed]),
            begins=columns["totals"][rows[ends - lengths], _STEPS] == 0,
            continues=np.repeat([part.continues for part in closed], counts),
            episodes=_episodes(closed, ends),
            memory=columns["memory"][rows] if after else None,
            final_memory=np.concatenate(after) if after else None,
            mates=self._groups.mates_of(rows, rows[ends - 1]) if self._groups else None,
            abandoned=self._take_abandoned(),
            **{name: columns[name][rows] for name in plain},
        )
        self._release(rows)
        return rollout

    def _open_agents(self, worker_id: int) -> tuple[Array, Array]:
        """Their keys and their last rows."""
        keys = np.fromiter(self._last_row, np.int64)
        is_own = keys >> _WORKER_SHIFT == worker_id
        return keys[is_own], np.fromiter(self._last_row.values(), np.intp)[is_own]

    def _cut_off(self, keys: Array) -> None:
        if not self._pool or not len(keys):
            return
        columns = self._pool.columns
        unanswered = np.fromiter(map(self._last_row.pop, keys.tolist()), np.intp)
        if (is_begun := columns["position"][unanswered] > 0).any():
            ends = unanswered[is_begun]
            final = [columns[sensor][ends] for sensor in self._sensors]
            self._close(ends, keys[is_begun], final, includes_last=False)
        is_at_horizon = ~is_begun & (columns["totals"][unanswered, _STEPS] > 0)
        self._abandoned.update(keys[is_at_horizon].tolist())
        self._release(unanswered)

    def _take_abandoned(self) -> tuple[int, ...]:
        """Less those whose id is in use again, in an episode that has reached a horizon."""
        assert self._pool
        steps = self._pool.columns["totals"][:, _STEPS]
        keys, self._abandoned = sorted(self._abandoned), set()
        rows = [self._last_row.get(key, NO_ROW) for key in keys]
        return tuple(itertools.compress(keys, steps[rows] < self._time_horizon))

    def _create_pool(self, given: dict[str, Array], observations: list[Array]) -> RowPool:
        self._sensors = [f"sensor {index}" for index in range(len(observations))]
        counters = ("position", "first_row", "policy_version", "silent_sweeps")
        self._pool = RowPool(
            given
            | dict(zip(self._sensors, observations, strict=True))
            | dict.fromkeys(counters, np.zeros(1, np.intp))
            | {"outcome": _ONE_STEP, "totals": np.zeros((1, 4), np.float64)}
        )
        self._pool.columns["position"][NO_ROW] = -1
        if self._tracks_groups:
            self._groups = GroupBook(self._pool, self._sensors)
        return self._pool

    def _complete(self, last: Array, arrivals: Arrivals) -> Array:
        """Gives the previous rows their rewards, and returns the episodes' totals so far."""
        assert self._pool
        outcome = _ONE_STEP.repeat(len(last), 0)
        outcome[:, _OWN], outcome[:, _GROUP] = arrivals.reward, arrivals.group_reward
        self._pool.columns["outcome"][last] = outcome
        totals: Array = self._pool.columns["totals"][last] + outcome
        return totals

    def _close(
        self,
        last: Array,
        agents: Array,
        final_observations: list[Array],
        terminated: Array | None = None,
        episode_totals: Array | None = None,
        includes_last: bool = True,
    ) -> None:
        assert self._pool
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
        assert self._pool
        first_rows = self._pool.columns["first_row"]
        first_rows[rows] = NO_ROW
        if self._groups:
            rows = self._groups.retire(rows, in_use=np.flatnonzero(first_rows))
        self._pool.release(rows)


def _episodes(closed: list[_Closed], ends: Array) -> Episodes:
    finished = [part.episode_totals for part in closed if part.episode_totals is not None]
    totals = np.concatenate(finished) if finished else np.zeros((0, 4))
    ends_episode = np.repeat(
        [part.episode_totals is not None for part in closed], [len(part.lengths) for part in closed]
    )
    return Episodes(
        ended_at=ends[ends_episode],
        reward=totals[:, _OWN],
        group_reward=totals[:, _GROUP],
        length=totals[:, _STEPS],
        lesson=totals[:, _LESSON].astype(np.int64),
    )
