"""The interface on which both vector adapters are built."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, get_args

from simherd.errors import UsageError
from simherd.python_envs.requests import EnvDescription
from simherd.specs import Array

HybridActions: TypeAlias = Literal["dict", "box"]


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """The vector adapters' arguments for Unity and `BaseEnv` sources."""

    behavior: str | None
    agents: int | None
    add_group_reward: bool | None
    hybrid_actions: HybridActions
    episode_key: str
    """The key of an episode's totals in its last `info`."""

    def __post_init__(self) -> None:
        if self.agents is not None and not (isinstance(self.agents, int) and self.agents > 0):
            raise UsageError(f"agents must be a whole number above 0, not {self.agents!r}.")
        if self.hybrid_actions not in get_args(HybridActions):
            raise UsageError(f'hybrid_actions is "dict" or "box", not {self.hybrid_actions!r}.')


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
