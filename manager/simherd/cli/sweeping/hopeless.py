"""Decides from training curves whether a run is hopeless.

Curves of reinforcement learning cross often, and a median rule would stop half of all trials. So a
run counts as hopeless only if it has made little of the progress that the leader had made by then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from simherd.reporting.history import read_curves
from simherd.reporting.stats import GROUP_REWARD, REWARD
from simherd.specs import Array

Curves = Mapping[str, Array]
"""By behavior, [summaries, 2]: the step, and the mean reward with the group's added."""

_EARLIEST_SHARE = 1 / 3
"""Of the leader's steps."""
_LEAST_SHARE_OF_PROGRESS = 0.25
_FEWEST_SUMMARIES = 2
_LEAST_GAIN_TO_NOISE = 3


def reward_curves(run: Path) -> Curves:
    curves = {
        behavior: [
            (point.step, point.values[REWARD] + point.values.get(GROUP_REWARD, 0.0))
            for point in points
            if REWARD in point.values
        ]
        for behavior, points in read_curves(run).items()
    }
    return {behavior: np.array(pairs) for behavior, pairs in curves.items() if pairs}


def is_hopeless(run: Curves, leaders: Sequence[Curves]) -> bool:
    """`leaders` are the runs of the best trial so far. It must trail each, in every behavior."""
    return bool(run and leaders) and all(
        behavior in leader and _trails(curve, leader[behavior])
        for behavior, curve in run.items()
        for leader in leaders
    )


def _trails(curve: Array, leader: Array) -> bool:
    step = curve[-1, 0]
    if min(len(curve), len(leader)) < _FEWEST_SUMMARIES or step < _EARLIEST_SHARE * leader[-1, 0]:
        return False
    start = min(curve[0, 1], leader[0, 1])
    gain = np.interp(step, leader[:, 0], leader[:, 1]) - start
    noise = np.median(np.abs(np.diff(curve[:, 1])))
    has_learned = gain > max(_LEAST_GAIN_TO_NOISE * noise, (leader[:, 1].max() - start) / 2)
    return bool(has_learned and curve[:, 1].max() - start < _LEAST_SHARE_OF_PROGRESS * gain)
