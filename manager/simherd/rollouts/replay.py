"""A replay buffer: the newest transitions, with each observation held once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.rollouts.batches import Transitions, cut_into_sequences, tensor, tensors
from simherd.rollouts.carryover import trajectory_links
from simherd.rollouts.rollout import Rollout
from simherd.rollouts.row_pool import NO_ROW, RowPool
from simherd.specs import Array

_BOOKKEEPING_BYTES = 24
_STEP_COLUMNS = ("action_mask", "continuous", "discrete", "reward", "ended", "terminated")


class ReplayBuffer:
    """A ring of sequences, each a single step unless there is memory. Padding counts.

    Observations lie in a pool, and each step has the row of its own and of the next.
    """

    def __init__(
        self, steps: int, sequence_length: int = 1, keeps_next_masks: bool = False
    ) -> None:
        """With `keeps_next_masks`, a sample has the `next_action_mask` that Q-learning needs."""
        self._keeps_next_masks = keeps_next_masks
        self._masks: Array | None = None
        """The action mask that came with each observation of the pool."""
        self._length = sequence_length
        self._capacity = math.ceil(steps / sequence_length)
        self._ring: dict[str, Array] = {}
        self._pool: RowPool | None = None
        self._added = 0
        self._awaited: dict[int, int] = {}
        """The row of the observation with which an agent's next trajectory will begin."""

    def __len__(self) -> int:
        return min(self._added, self._capacity) * self._length

    def add(self, rollout: Rollout, transitions: Transitions, memory: Array | None = None) -> None:
        """`memory` is that before each row."""
        rows_now, rows_next, orphans = self._store_observations(rollout)
        self._note_masks(rows_now, rows_next, rollout.action_mask)
        is_last = np.zeros(len(rollout), np.bool_)
        is_last[(rollout.lengths.cumsum() - 1)[~rollout.continues]] = True
        steps = {name: getattr(transitions, name).cpu().numpy() for name in _STEP_COLUMNS}
        steps |= {
            "observation_row": rows_now,
            "next_observation_row": rows_next,
            "is_last": is_last,
        }
        rows, valid = cut_into_sequences(rollout.lengths, self._length)
        sequences = {name: column[rows] for name, column in steps.items()} | {"valid": valid}
        if memory is not None:
            sequences["memory"] = memory[rows[:, 0]]
        self._append(sequences)
        if orphans and self._pool:
            leads_there = np.isin(self._ring["next_observation_row"], orphans)
            self._ring["is_last"] |= leads_there
            self._pool.release(
                np.setdiff1d(orphans, self._ring["next_observation_row"][leads_there])
            )

    def sample(self, steps: int, generator: torch.Generator, device: torch.device) -> Transitions:
        """Draws sequences uniformly, with replacement."""
        assert self._pool
        count = max(1, steps // self._length)
        chosen = torch.randint(len(self) // self._length, (count,), generator=generator).numpy()

        def column(name: str) -> Array:
            values: Array = self._ring[name][chosen]
            return values.reshape(count * self._length, *values.shape[2:])

        rows_now, rows_next = (
            tensors([sensor[rows] for sensor in self._pool.columns.values()], device)
            for rows in (column("observation_row"), column("next_observation_row"))
        )
        batch = Transitions(rows_now, rows_next, *tensors(map(column, _STEP_COLUMNS), device))
        if self._masks is not None:
            batch.next_action_mask = tensor(self._masks[column("next_observation_row")], device)
        if "memory" in self._ring:
            batch.memory, batch.valid = tensors(
                [self._ring["memory"][chosen], column("valid")], device
            )
        return batch

    def state(self) -> dict[str, Array]:
        """Returns its arrays without copying. They are in the ring's order, from `oldest` on."""
        held = min(self._added, self._capacity)
        sensors = self._pool.columns if self._pool else {}
        state = {name: column[:held] for name, column in self._ring.items()} | sensors
        return state | {"oldest": np.array((self._added - held) % self._capacity)}

    def load_state(self, state: Mapping[str, Array]) -> None:
        """Fills an empty buffer, which may have another size. It takes over the arrays."""
        sensors = {name: _as_owner(state[name]) for name in state if name.startswith("sensor ")}
        if (length := state["valid"].shape[1]) != self._length:
            raise ValueError(f"its sequence_length is {length}, not {self._length}")
        order = np.roll(np.arange(len(state["valid"])), -int(state["oldest"]))[-self._capacity :]
        ring = {name: state[name][order] for name in state if name not in (*sensors, "oldest")}
        # What would have continued a trajectory is gone with the simulators.
        ring["is_last"] |= ~np.isin(ring["next_observation_row"], ring["observation_row"])
        in_use = np.union1d(ring["observation_row"], ring["next_observation_row"])
        if len(order) < len(state["valid"]):  # A smaller buffer is to take less memory.
            kept = np.concatenate([[NO_ROW], in_use])
            sensors = {name: column[kept] for name, column in sensors.items()}
            ring |= {
                name: np.searchsorted(kept, ring[name])
                for name in ("observation_row", "next_observation_row")
            }
            in_use = np.arange(len(kept))
        self._pool = RowPool.holding(sensors, in_use)
        self._note_masks(ring["observation_row"], ring["next_observation_row"], ring["action_mask"])
        self._append(ring)

    def _note_masks(self, rows_now: Array, rows_next: Array, action_mask: Array) -> None:
        """An observation at which no decision has been made yet counts as allowing all."""
        if not self._keeps_next_masks:
            return
        if self._masks is None:
            self._masks = np.zeros((0, action_mask.shape[-1]), np.bool_)
        if (highest := max(rows_now.max(), rows_next.max())) >= len(self._masks):
            self._masks = np.pad(self._masks, ((0, 2 * highest + 1 - len(self._masks)), (0, 0)))
        self._masks[rows_next] = False
        self._masks[rows_now] = action_mask

    def _store_observations(self, rollout: Rollout) -> tuple[Array, Array, list[int]]:
        """Returns the pool's row of each step's observation, and of the one after.

        Also those that were to begin a trajectory, but whose simulator has failed or been reset.
        """
        names = [f"sensor {index}" for index in range(len(rollout.observations))]
        pool = self._pool = self._pool or RowPool(
            dict(zip(names, rollout.observations, strict=True))
        )
        ends = rollout.lengths.cumsum()
        finals = pool.claim(len(ends))
        rows_now, orphans = np.full(len(rollout), NO_ROW), []
        for index, (agent, begins, continues) in enumerate(trajectory_links(rollout)):
            awaited = self._awaited.pop(agent, NO_ROW)
            if not begins:
                rows_now[ends[index] - rollout.lengths[index]] = awaited
            elif awaited != NO_ROW:
                orphans.append(awaited)
            if continues:
                self._awaited[agent] = int(finals[index])
        orphans += [self._awaited.pop(key) for key in rollout.abandoned if key in self._awaited]
        is_new = rows_now == NO_ROW
        rows_now[is_new] = pool.claim(int(is_new.sum()))
        for name, values, final in zip(
            names, rollout.observations, rollout.final_observations, strict=True
        ):
            if pool.columns[name].dtype != values.dtype:  # The build has changed since a save.
                scale = 255 if pool.columns[name].dtype == np.uint8 else 1 / 255
                values, final = (np.clip(each * scale, 0, 255) for each in (values, final))
            pool.columns[name][rows_now], pool.columns[name][finals] = values, final
        rows_next = np.roll(rows_now, -1)
        rows_next[ends - 1] = finals
        return rows_now, rows_next, orphans

    def _append(self, sequences: Mapping[str, Array]) -> None:
        assert self._pool
        ring = self._ring = self._ring or {
            name: np.zeros((self._capacity, *column.shape[1:]), column.dtype)
            for name, column in sequences.items()
        }
        for start in range(0, len(sequences["valid"]), self._capacity):
            part = slice(start, start + self._capacity)
            count = len(sequences["valid"][part])
            places = np.arange(self._added, self._added + count) % self._capacity
            valid, is_last = ring["valid"][places], ring["is_last"][places]
            self._pool.release(ring["observation_row"][places][valid])
            self._pool.release(ring["next_observation_row"][places][valid & is_last])
            for name, column in ring.items():
                column[places] = sequences[name][part]
            self._added += count


def _as_owner(values: Array) -> Array:
    """`np.load` gives a view of a flat array. The pool grows in place, and would copy a view."""
    whole = values.base
    if not isinstance(whole, np.ndarray) or not (whole.flags.owndata and values.flags.c_contiguous):
        return values
    if (whole.size, whole.dtype) != (values.size, values.dtype):
        return values
    whole.resize(values.shape, refcheck=False)  # The size is the same, so nothing moves.
    return whole


def replay_bytes(steps: int, sample: Sequence[Array], actions: ActionSpec) -> int:
    """Returns the size of a full buffer, from a `sample` of each sensor."""
    observation = sum(values.itemsize * math.prod(values.shape[1:]) for values in sample)
    action = (
        4 * actions.continuous_size + 8 * actions.discrete_size + sum(actions.discrete_branches)
    )
    return steps * (observation + action + _BOOKKEEPING_BYTES)
