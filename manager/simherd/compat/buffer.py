"""The `AgentBuffer` in which ML-Agents' `demo_loader` returns a recording, with its keys."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mlagents_envs.exception import UnityException

from simherd.specs import Array

__all__ = [
    "AgentBuffer",
    "AgentBufferField",
    "BufferException",
    "BufferKey",
    "ObservationKeyPrefix",
]


class BufferException(UnityException):
    """A buffer does not hold what was asked of it."""


class BufferKey(enum.Enum):
    """The columns that a recording has, or that a script may add to it."""

    ACTION_MASK = "action_mask"
    ADVANTAGES = "advantages"
    CONTINUOUS_ACTION = "continuous_action"
    CONTINUOUS_LOG_PROBS = "continuous_log_probs"
    DISCOUNTED_RETURNS = "discounted_returns"
    DISCRETE_ACTION = "discrete_action"
    DISCRETE_LOG_PROBS = "discrete_log_probs"
    DONE = "done"
    ENVIRONMENT_REWARDS = "environment_rewards"
    GROUP_REWARD = "group_reward"
    MASKS = "masks"
    MEMORY = "memory"
    NEXT_CONT_ACTION = "next_continuous_action"
    NEXT_DISC_ACTION = "next_discrete_action"
    PREV_ACTION = "prev_action"


class ObservationKeyPrefix(enum.Enum):
    """A sensor's column has the key (prefix, index)."""

    OBSERVATION = "obs"
    NEXT_OBSERVATION = "next_obs"


class AgentBufferField(list[Any]):
    """One column, with an entry for each step."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return AgentBufferField(found) if isinstance(index, slice) else found

    def set(self, data: Iterable[Any]) -> None:
        self[:] = data

    def reset_field(self) -> None:
        self.clear()

    def to_ndarray(self) -> Array:
        return np.array(self)

    def padded_to_batch(self, pad_value: float = 0, dtype: Any = np.float32) -> Array:
        """A recording has no lists of teammates, so there is nothing to pad."""
        return np.array(self, dtype)

    def get_batch(
        self,
        batch_size: int | None = None,
        training_length: int | None = 1,
        sequential: bool = True,
    ) -> list[Any]:
        """Returns the last `batch_size` sequences, end to end. They overlap unless `sequential`."""
        length = training_length or 1
        available = -(-len(self) // length) if sequential else len(self) - length + 1
        count = available if batch_size is None else batch_size
        if count > available:
            raise BufferException(f"There are {available} sequences of {length}, not {count}.")
        if not sequential:
            starts = range(available - count, available)
            return [entry for start in starts for entry in self[start : start + length]]
        if (missing := count * length - len(self)) > 0:
            return [*self, *[np.zeros(np.shape(self[-1]), np.float32)] * missing]
        return list(self[-missing:])


class AgentBuffer(dict[Any, AgentBufferField]):
    """Columns by key. Asking for one that is not there makes it, empty."""

    def __missing__(self, key: Any) -> AgentBufferField:
        return self.setdefault(key, AgentBufferField())

    @property
    def num_experiences(self) -> int:
        return len(next(iter(self.values()), ()))

    def check_length(self, key_list: Sequence[Any]) -> bool:
        is_complete = all(key in self for key in key_list)
        return len(key_list) < 2 or (is_complete and len({len(self[k]) for k in key_list}) == 1)

    def reset_agent(self) -> None:
        for column in self.values():
            column.clear()

    def make_mini_batch(self, start: int, end: int) -> AgentBuffer:
        return AgentBuffer({key: column[start:end] for key, column in self.items()})

    def sample_mini_batch(self, batch_size: int, sequence_length: int = 1) -> AgentBuffer:
        available = self.num_experiences // sequence_length
        chosen = np.random.randint(available, size=batch_size // sequence_length)
        return AgentBuffer(
            {key: _sequences(column, chosen, sequence_length) for key, column in self.items()}
        )

    def shuffle(self, sequence_length: int, key_list: Sequence[Any] | None = None) -> None:
        keys = self._of_one_length(key_list)
        order = np.random.permutation(len(self[keys[0]]) // sequence_length)
        for key in keys:
            self[key].set(_sequences(self[key], order, sequence_length))

    def truncate(self, max_length: int, sequence_length: int = 1) -> None:
        surplus = self.num_experiences - (max_length - max_length % sequence_length)
        for column in self.values():
            del column[: max(surplus, 0)]

    def resequence_and_append(
        self,
        target_buffer: AgentBuffer,
        key_list: Sequence[Any] | None = None,
        batch_size: int | None = None,
        training_length: int | None = None,
    ) -> None:
        for key in self._of_one_length(key_list):
            target_buffer[key].extend(self[key].get_batch(batch_size, training_length))

    def _of_one_length(self, key_list: Sequence[Any] | None) -> Sequence[Any]:
        if not self.check_length(keys := list(self) if key_list is None else key_list):
            raise BufferException(f"The columns {keys} differ in length.")
        return keys


def _sequences(column: AgentBufferField, numbers: Iterable[int], length: int) -> AgentBufferField:
    parts = (column[number * length : (number + 1) * length] for number in numbers)
    return AgentBufferField(itertools.chain.from_iterable(parts))


class ObsUtil:
    """Finds the sensors' columns."""

    @staticmethod
    def get_name_at(index: int) -> tuple[ObservationKeyPrefix, int]:
        return ObservationKeyPrefix.OBSERVATION, index

    @staticmethod
    def get_name_at_next(index: int) -> tuple[ObservationKeyPrefix, int]:
        return ObservationKeyPrefix.NEXT_OBSERVATION, index

    @staticmethod
    def from_buffer(batch: AgentBuffer, num_obs: int) -> list[AgentBufferField]:
        return [batch[ObsUtil.get_name_at(index)] for index in range(num_obs)]

    @staticmethod
    def from_buffer_next(batch: AgentBuffer, num_obs: int) -> list[AgentBufferField]:
        return [batch[ObsUtil.get_name_at_next(index)] for index in range(num_obs)]
