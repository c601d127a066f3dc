"""What a scene provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from unity_stub.academy import Academy
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.sensors import Reading


class Scene(ABC):
    """The game. It keeps its own state, by `Agent.slot`, and draws only from `self.random`."""

    behaviors: ClassVar[tuple[Behavior, ...]]
    agents_per_area: ClassVar[int]
    agents_per_game: ClassVar[int] = 1  # how many can only play together
    reports_own_episodes: ClassVar[bool] = False  # through `Academy.on_episode`, not one an agent
    baseline_parameters: ClassVar[Sequence[tuple[str, float]]] = ()

    @classmethod
    def for_names(cls, count: int) -> "type[Scene]":
        """The variant of the scene to play when `--behavior-name` is given `count` times."""
        return cls

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        """Allocate state and register side channels. Parameters have not arrived yet."""
        self.academy = academy
        self.random = academy.random
        self.slots = agents * areas

    def start(self) -> None:
        """Spawn the first agents: by default, one of the first behavior in every slot."""
        for slot in range(self.slots):
            self.academy.spawn(self.behaviors[0], slot)

    def reset(self) -> None:  # noqa: B027
        """Restart the state that agents share. A RESET has just begun each agent's episode."""

    @abstractmethod
    def begin_episode(self, agent: Agent) -> None:
        """Put the agent at its start."""

    @abstractmethod
    def observe(self, agent: Agent) -> Sequence[Reading]:
        """One reading for each of the behavior's sensors."""

    def mask(self, agent: Agent) -> Sequence[bool]:
        """The forbidden discrete actions, branches concatenated. Empty allows all."""
        return ()

    @abstractmethod
    def act(self, decided: Sequence[Agent]) -> None:
        """Advance one academy step. `decided` have a new action; the others keep their last."""

    @abstractmethod
    def expert(self, agent: Agent) -> Action:
        """What a good player would do now."""

    def random_action(self, agent: Agent) -> Action:
        """A uniform draw from the actions that the mask allows."""
        return Action(
            self.random.uniform(-1, 1, agent.behavior.continuous).tolist(),
            [allowed[self.random.integers(len(allowed))] for allowed in agent.allowed()],
        )
