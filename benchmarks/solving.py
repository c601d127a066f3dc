"""When a scene counts as solved, judged from the episodes that its simulators report."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from benchmarks.command import Bar
from benchmarks.records import Record
from benchmarks.trainers import Run
from unity_stub import baselines

WINDOW = 100
_MOST_STEPS_TO_SOLVE = 600_000  # Several times what an undisturbed run needs.
_CHECK_EVERY_S = 1.0
_LONGEST_WAIT_S = 900


def solved_rewards(scene: str) -> dict[str, float]:
    return {behavior: marks.solved for behavior, marks in baselines.measure(scene).items()}


class Solved(NamedTuple):
    """The step and the time at which a scene was solved."""

    steps: int
    """Agent steps of all simulators."""
    time: float


def steps_when_solved(episodes: Iterable[Record], thresholds: Mapping[str, float]) -> int | None:
    solved = when_solved(episodes, thresholds)
    return solved and solved.steps


def when_solved(episodes: Iterable[Record], thresholds: Mapping[str, float]) -> Solved | None:
    """When every behavior's window first stands at its threshold.

    Episodes come in the order in which they ended. Only a full window counts.
    """
    windows: dict[str, deque[float]] = {name: deque(maxlen=WINDOW) for name in thresholds}
    steps: dict[str, int] = {}
    for episode in episodes:
        windows[episode["behavior"]].append(episode["reward"])
        steps[episode["source"]] = episode["agent_steps"]
        if all(len(w) == WINDOW and fmean(w) >= thresholds[name] for name, w in windows.items()):
            return Solved(sum(steps.values()), episode["time"])
    return None


def solved_bar(run: Run, scene: str, since: float) -> Bar:
    """Lets the run train until episodes that ended after the time `since` solve the scene."""
    thresholds = solved_rewards(scene)
    step_limit = run.agent_steps() + _MOST_STEPS_TO_SOLVE
    deadline = time.monotonic() + _LONGEST_WAIT_S
    is_solved = is_over = False
    while not (is_solved or is_over):
        has_ended = run.watch(run.has_ended, _CHECK_EVERY_S)
        is_over = has_ended or run.agent_steps() > step_limit or time.monotonic() > deadline
        episodes = [episode for episode in run.reports("episode") if episode["time"] > since]
        is_solved = steps_when_solved(episodes, thresholds) is not None
    measured = f"{'solved' if is_solved else 'not solved'} by step {run.agent_steps():,}"
    return Bar(f"`{scene}` after the last fault", measured, "solved", is_solved)
