"""The interface on which both vector adapters are built."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from simherd.python_envs.requests import EnvDescription
from simherd.specs import Array


@dataclass(slots=True)
class StepResult:
    """Holds the results of one step of a batch. The caller may keep and change all of it."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[Any, dict[str, Any]]]
    """The last observation and info of episodes that were reset within this step."""


class EnvBatch(Protocol):
    """A fixed number of environments that step together."""

    descriptions: list[EnvDescription]
    """One for each environment."""
    resets_singly: bool
    """Whether one environment can be reset, or left ended, apart from the others."""

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        """Resets the given environments. Returns all observations, and the given ones' infos."""

    def start_step(
        self, actions: Sequence[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        """Sends the actions. Environments in `resetting` begin a new episode instead.

        With `same_step`, an episode that ends is followed by its reset at once.
        """

    def finish_step(self) -> StepResult: ...

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        """Calls `function(env, *arguments[index])`. A setter is repeated on replacements."""
