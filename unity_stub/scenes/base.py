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

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        """Allocate state and register side channels. Parameters have not arrived yet."""
        self.academy = academy
        self.random = academy.random
        self.slots = agents * areas

    def start(self) -> None:
        """Spawn the first agents: by default, one of the first behavior in every slot."""
        for slot in range(self.slots):
            self.academy.spawn(self.behaviors[0], slot)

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
