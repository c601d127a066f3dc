"""The fixed-update loop, which decides when agents act, and the base class of its scenes."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

from numpy.random import default_rng

from unity_stub.agent import Action, Agent, Behavior, Episode
from unity_stub.sensors import Reading
from unity_stub.side_channels import SideChannels


class Brain(Protocol):
    """Chooses the agents' actions. It is either the trainer or a script."""

    def register(self, behavior: Behavior) -> None:
        """Register a behavior. This is called when its first agent is enabled."""

    def put(self, agent: Agent, readings: Sequence[Reading]) -> None:
        """Take an entry: terminal if `agent.done`, else a request for a decision."""

    def decide(self) -> bool:
        """Set the actions of the agents that asked, or return True to reset the scene."""


class Academy:
    """Runs one scene for one brain. Scenes spawn agents and end their episodes through it."""

    def __init__(
        self,
        scene: "type[Scene]",
        brain: Brain,
        channels: SideChannels,
        *,
        seed: int,
        agents: int,
        areas: int = 1,
    ) -> None:
        self.channels = channels
        self.random = default_rng(seed & 0xFFFFFFFF)
        self.agents: dict[Behavior, list[Agent]] = {}
        self.step_count = 0  # since the last reset
        self.total_steps = 0
        self.on_episode: Callable[[Episode], None] = lambda episode: None
        self.on_forbidden_action: Callable[[Agent], None] = lambda agent: None
        self._brain = brain
        self._agent_ids = itertools.count(0)
        self._group_ids = itertools.count(1)
        self._deadlines: dict[int, list[Agent]] = {}
        self._entries_waiting = False
        self.scene = scene(self, agents, areas)

    def spawn(self, behavior: Behavior, slot: int) -> Agent:
        """Enable an agent under a new id and begin its first episode."""
        if behavior not in self.agents:
            self.agents[behavior] = []
            self._brain.register(behavior)
        agent = Agent(next(self._agent_ids), behavior, slot, behavior.zero_action)
        self.agents[behavior].append(agent)
        self._begin_episode(agent)
        return agent

    def remove(self, agent: Agent) -> None:
        """Disable an agent, which ends its episode for good."""
        self._send_terminal(agent, interrupted=False)
        self.agents[agent.behavior].remove(agent)
        agent.deadline = 0

    def end_episode(self, agent: Agent, *, interrupted: bool = False) -> None:
        """End an episode and begin the next under the same id."""
        self._send_terminal(agent, interrupted=interrupted)
        self._begin_episode(agent)

    def new_group(self) -> int:
        """A new group id, for `Agent.group`."""
        return next(self._group_ids)

    def step(self) -> None:
        """One academy step. It reaches the brain only if some entry is waiting."""
        if self.total_steps == 0:
            self.scene.start()
        deciding: list[Agent] = []
        for behavior, agents in self.agents.items():
            if self.step_count % behavior.decision_period == 0:
                deciding += agents
        self.step_count += 1
        self.total_steps += 1

        for agent in deciding:
            self._send_decision(agent)
        if self._entries_waiting:
            self._entries_waiting = False
            if self._brain.decide():
                self._reset()
                deciding = []
        for agent in deciding:
            if agent.mask and not _obeys_mask(agent):
                self.on_forbidden_action(agent)

        self.scene.act(deciding)
        if self.total_steps in self._deadlines:
            self._interrupt(self._deadlines.pop(self.total_steps))

    def _interrupt(self, agents: Sequence[Agent]) -> None:
        for agent in agents:
            if agent.deadline == self.total_steps:  # else that episode has already ended
                self.end_episode(agent, interrupted=True)

    def _reset(self) -> None:
        # As in Unity, no terminal entries are sent. Ids, unsent rewards and stacked frames stay.
        self.step_count = 0
        for agents in self.agents.values():
            for agent in agents:
                self._begin_episode(agent)
        self.scene.reset()

    def _begin_episode(self, agent: Agent) -> None:
        agent.action = agent.behavior.zero_action
        agent.episode_reward, agent.episode_length = 0.0, 0
        if agent.behavior.max_step:
            agent.deadline = self.total_steps + agent.behavior.max_step
            self._deadlines.setdefault(agent.deadline, []).append(agent)
        self.scene.begin_episode(agent)

    def _send_decision(self, agent: Agent) -> None:
        agent.done = False
        if agent.behavior.branches:
            mask = self.scene.mask(agent)
            if any(mask):
                agent.mask = mask
            elif agent.mask:
                agent.mask = [False] * len(agent.mask)
        agent.action = agent.behavior.zero_action  # the brain may replace it
        self._send(agent)
        agent.episode_length += 1

    def _send_terminal(self, agent: Agent, *, interrupted: bool) -> None:
        if agent.done:
            return  # a second ending is not reported, and its reward goes into the next entry
        agent.done, agent.interrupted = True, interrupted
        self._send(agent)
        agent.frames.clear()
        if agent.episode_length and not self.scene.reports_own_episodes:
            self.on_episode(Episode(agent.behavior, agent.episode_reward, agent.episode_length))

    def _send(self, agent: Agent) -> None:
        readings = self.scene.observe(agent)
        self._brain.put(agent, agent.stack(readings) if agent.behavior.is_stacked else readings)
        self._entries_waiting = True
        if agent.episode_length:  # trainers ignore the reward of a first decision
            agent.episode_reward += agent.reward
        agent.reward = agent.group_reward = 0.0


def _obeys_mask(agent: Agent) -> bool:
    choices = zip(agent.action.discrete, agent.allowed(), strict=True)
    return all(choice in allowed for choice, allowed in choices)


class Scene(ABC):
    """The base class of a game.

    A scene keeps its own state by `Agent.slot`, and draws random numbers only from `self.random`.
    """

    behaviors: ClassVar[tuple[Behavior, ...]]
    agents_per_area: ClassVar[int]
    agents_per_game: ClassVar[int] = 1  # agents come in multiples of this
    reports_own_episodes: ClassVar[bool] = False  # it calls `Academy.on_episode` itself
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
