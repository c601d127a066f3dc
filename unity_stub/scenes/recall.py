"""Needs memory: choose the door that was shown at the start."""

from collections.abc import Sequence

import numpy as np

from unity_stub.agent import Behavior
from unity_stub.scenes.quiz import Question, Quiz, clock, one_hots
from unity_stub.sensors import Vector

_DOORS = 3
_DECISIONS = 4
_CUES = one_hots(_DOORS)
_NO_CUE = np.zeros(_DOORS, np.float32)


class Recall(Quiz):
    """The first of 4 decisions shows one of 3 doors. Choosing it at the last gives 1.

    Observed: the clock; the door as one-hot, or zeros. Without memory the best mean is 1/3.
    The parameter `decisions`, read for each episode, makes the wait longer.
    """

    behaviors = (
        Behavior("Recall", sensors=(Vector("Clock", 1), Vector("Cue", _DOORS)), branches=(_DOORS,)),
    )

    def draw_questions(self) -> Sequence[Question]:
        door = int(self.random.integers(_DOORS))
        decisions = max(2, int(self.academy.channels.parameter("decisions", _DECISIONS)))
        return [
            Question((time, _NO_CUE if turn else _CUES[door]), door)
            for turn, time in enumerate(clock(decisions))
        ]

    def reward(self, correct: Sequence[bool], questions: int) -> float:
        return float(len(correct) == questions and correct[-1])
