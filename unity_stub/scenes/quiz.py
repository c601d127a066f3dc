"""What the capability scenes share: an episode is a few questions, each with one right action."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unity_stub.academy import Academy
from unity_stub.agent import Action, Agent
from unity_stub.scenes.base import Scene
from unity_stub.sensors import Reading


class Question(NamedTuple):
    """What the agent senses at one decision, and the right index of its only branch."""

    readings: Sequence[Reading]
    answer: int


class Quiz(Scene):
    """Questions are drawn in advance, so an agent cannot leave itself notes in the world."""

    agents_per_area = 32

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._questions: dict[int, Sequence[Question]] = {}
        self._marks: dict[int, list[bool]] = {}

    @abstractmethod
    def draw_questions(self) -> Sequence[Question]:
        """The questions of one episode."""

    def reward(self, marks: Sequence[bool], questions: int) -> float:
        """For the latest answer, given which so far were right. By default, its share of 1."""
        return marks[-1] / questions

    @property
    def is_blind(self) -> bool:
        """Whether the environment parameter `blind` switches the telling sensor off."""
        return self.academy.channels.parameter("blind", 0.0) >= 0.5

    def begin_episode(self, agent: Agent) -> None:
        self._questions[agent.slot] = self.draw_questions()
        self._marks[agent.slot] = []

    def observe(self, agent: Agent) -> Sequence[Reading]:
        return self._question(agent).readings

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            marks, questions = self._marks[agent.slot], len(self._questions[agent.slot])
            marks.append(agent.action.discrete[0] == self._question(agent).answer)
            agent.reward += self.reward(marks, questions)
            if len(marks) == questions:
                self.academy.end_episode(agent)

    def expert(self, agent: Agent) -> Action:
        return Action(discrete=(self._question(agent).answer,))

    def _question(self, agent: Agent) -> Question:
        questions = self._questions[agent.slot]
        # A terminal entry shows the last question again.
        return questions[min(len(self._marks[agent.slot]), len(questions) - 1)]


def one_hots(size: int) -> Reading:
    """Row i is the one-hot of i."""
    return np.eye(size, dtype=np.float32)


def clock(questions: int) -> Reading:
    """Row i is one float: the share of the episode that has passed before question i."""
    return np.arange(questions, dtype=np.float32)[:, None] / questions
