"""Needs attention: find the target among a varying number of entities."""

from collections.abc import Sequence

import numpy as np

from unity_stub.agent import Behavior
from unity_stub.scenes.quiz import Question, Quiz, clock, one_hots
from unity_stub.sensors import Entities, Reading, Vector

_DOORS = 3
_FEWEST, _MOST = 2, 5
_CLOCK = clock(4)
_BYSTANDERS = np.pad(one_hots(_DOORS), ((0, 0), (0, 1)))


class Crowd(Quiz):
    """Each of 4 decisions shows 2 to 5 people at 3 doors. The target's door gives 1/4.

    Observed: the clock; a row for each person, in random order: their door as one-hot, and whether
    they are the target. `blind` leaves no rows, and the best mean is then 1/3.
    """

    behaviors = (
        Behavior(
            "Crowd",
            sensors=(Vector("Clock", 1), Entities("People", capacity=_MOST, features=_DOORS + 1)),
            branches=(_DOORS,),
        ),
    )

    def draw_questions(self) -> Sequence[Question]:
        blind = self.is_blind
        return [self._draw_question(time, blind) for time in _CLOCK]

    def _draw_question(self, time: Reading, blind: bool) -> Question:
        # One call, as a draw costs far more than its numbers.
        size_draw, target_draw, *door_draws = self.random.random(2 + _MOST).tolist()
        size = _FEWEST + int(size_draw * (_MOST - _FEWEST + 1))
        target = int(target_draw * size)
        doors = [int(draw * _DOORS) for draw in door_draws[:size]]
        people = _BYSTANDERS[doors]
        people[target, -1] = 1
        return Question((time, people[:0] if blind else people), doors[target])
