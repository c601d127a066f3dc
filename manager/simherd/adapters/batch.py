"""A fixed number of environments that step together: what both vector adapters stand on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from simherd.hosts.python.requests import Description
from simherd.specs import Array


@dataclass(slots=True)
class Stepped:
    """All of it is the caller's own."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[str, Any]]
    finals: dict[int, tuple[Any, dict[str, Any]]]
    """The last observation and info of episodes that were reset within this step."""


class Batch(Protocol):
    descriptions: list[Description]
    """One for each environment."""
    resets_singly: bool
    """Whether one environment can be reset, or left ended, apart from the others."""

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        """Resets those given. Returns every environment's observation, and the given ones' info."""

    def start_step(
        self, actions: Sequence[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        """`resetting` take no action, but begin a new episode.

        With `same_step`, an episode that ends is followed by its reset at once.
        """

    def finish_step(self) -> Stepped: ...

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        """`function(env, *arguments[index])`. A setter is repeated on replacements."""
