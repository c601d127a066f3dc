"""Needs a camera: go to the corner where the beacon is."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from unity_stub.agent import Behavior
from unity_stub.scenes.quiz import Question, Quiz, clock
from unity_stub.sensors import Image, Reading, Vector

_HEIGHT, _WIDTH = 24, 28
_CORNERS = 4
_OFFSETS = 3  # the beacon's places within a corner, along each axis
_BEACON_SIDE = 9
_BEACON_RGB = (255, 220, 40)
_CLOCK = clock(4)
_FLOOR = np.full((_HEIGHT, _WIDTH, 3), (10, 20, 60), np.uint8).transpose(2, 0, 1).copy()


class Picture(Quiz):
    """Each of 4 decisions shows a yellow beacon on a blue floor. Choosing its corner gives 1/4.

    Corners are numbered in reading order. Observed: an RGB camera of 24 rows by 28 columns; the
    clock. `blind` shows the bare floor, and the best mean is then 1/4.
    """

    behaviors = (
        Behavior(
            "Picture",
            sensors=(Image("Camera", 3, _HEIGHT, _WIDTH), Vector("Clock", 1)),
            branches=(_CORNERS,),
        ),
    )

    def draw_questions(self) -> Sequence[Question]:
        blind = self.is_blind
        places = self.random.integers(_CORNERS * _OFFSETS**2, size=len(_CLOCK)).tolist()
        return [
            Question((_FLOOR if blind else _render(place), time), place // _OFFSETS**2)
            for place, time in zip(places, _CLOCK, strict=True)
        ]


@cache
def _render(place: int) -> Reading:
    lower, right, down, across = np.unravel_index(place, (2, 2, _OFFSETS, _OFFSETS))
    top, left = lower * _HEIGHT // 2 + down, right * _WIDTH // 2 + across
    planes: Reading = _FLOOR.copy()
    planes.transpose(1, 2, 0)[top : top + _BEACON_SIDE, left : left + _BEACON_SIDE] = _BEACON_RGB
    return planes
