"""Needs a goal signal: it says which of several signposts to follow."""

from collections.abc import Sequence

import numpy as np

from unity_stub.agent import Behavior
from unity_stub.scenes.quiz import Question, Quiz, one_hots
from unity_stub.sensors import Vector

_SHOPS = 3
_ROADS = 3
_JUNCTIONS = 4
_GOALS = one_hots(_SHOPS)
_NO_GOAL = np.zeros(_SHOPS, np.float32)
_SIGNPOSTS = one_hots(_ROADS)


class Errand(Quiz):
    """At each of 4 junctions, 3 signposts point to 3 shops. The road to the goal's gives 1/4.

    Observed: the episode's shop as a one-hot goal signal; each signpost's road as one-hot (9).
    `blind` zeroes the goal. Following most signposts is then best, for a mean of 17/27.
    """

    behaviors = (
        Behavior(
            "Errand",
            sensors=(Vector("Goal", _SHOPS, goal=True), Vector("Signposts", _SHOPS * _ROADS)),
            branches=(_ROADS,),
        ),
    )

    def draw_questions(self) -> Sequence[Question]:
        shop = int(self.random.integers(_SHOPS))
        goal = _NO_GOAL if self.is_blind else _GOALS[shop]
        return [
            Question((goal, _SIGNPOSTS[roads].ravel()), int(roads[shop]))
            for roads in self.random.integers(_ROADS, size=(_JUNCTIONS, _SHOPS))
        ]
