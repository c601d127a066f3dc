"""The base class of the scenes that each need one capability, such as memory or a camera."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unity_stub.academy import Academy, Scene
from unity_stub.agent import Action, Agent
from unity_stub.sensors import Reading


class Question(NamedTuple):
    """What the agent senses at one decision, and the right index of its only branch."""

    readings: Sequence[Reading]
    answer: int


class Quiz(Scene):
    """A scene whose episodes are a few questions, each with one right action.

    The questions are drawn in advance, so an agent cannot use the world as its memory.
    """

    agents_per_area = 32

    def __init__(self, academy: Academy, agents: int, areas: int) -> None:
        super().__init__(academy, agents, areas)
        self._questions: dict[int, Sequence[Question]] = {}
        self._correct: dict[int, list[bool]] = {}

    @abstractmethod
    def draw_questions(self) -> Sequence[Question]:
        """The questions of one episode."""

    def reward(self, correct: Sequence[bool], questions: int) -> float:
        """The reward for the latest answer. `correct` says which answers so far were right."""
        return correct[-1] / questions

    @property
    def is_blind(self) -> bool:
        """Whether the environment parameter `blind` hides the sensor that holds the answer."""
        return self.academy.channels.parameter("blind", 0.0) >= 0.5

    def begin_episode(self, agent: Agent) -> None:
        self._questions[agent.slot] = self.draw_questions()
        self._correct[agent.slot] = []

    def observe(self, agent: Agent) -> Sequence[Reading]:
        return self._question(agent).readings

    def act(self, decided: Sequence[Agent]) -> None:
        for agent in decided:
            correct, questions = self._correct[agent.slot], len(self._questions[agent.slot])
            correct.append(agent.action.discrete[0] == self._question(agent).answer)
            agent.reward += self.reward(correct, questions)
            if len(correct) == questions:
                self.academy.end_episode(agent)

    def expert(self, agent: Agent) -> Action:
        return Action(discrete=(self._question(agent).answer,))

    def _question(self, agent: Agent) -> Question:
        questions = self._questions[agent.slot]
        # A terminal entry shows the last question again.
        return questions[min(len(self._correct[agent.slot]), len(questions) - 1)]


def one_hots(size: int) -> Reading:
    """Row i is the one-hot of i."""
    return np.eye(size, dtype=np.float32)


def clock(questions: int) -> Reading:
    """Row i is one float: the share of the episode that has passed before question i."""
    return np.arange(questions, dtype=np.float32)[:, None] / questions
