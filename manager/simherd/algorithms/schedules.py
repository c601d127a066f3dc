"""Hyperparameters that change over a run."""

from __future__ import annotations

from simherd.settings.hyperparameters import Schedule

LEARNING_RATE_FLOOR = 1e-10
EPSILON_FLOOR = 0.1
BETA_FLOOR = 1e-5


def scheduled(schedule: Schedule, start: float, floor: float, progress: float) -> float:
    """`progress` runs from 0 to 1. As in ML-Agents, a value below its floor rises to it."""
    if schedule == "constant":
        return start
    return floor + (start - floor) * (1 - min(progress, 1.0))
