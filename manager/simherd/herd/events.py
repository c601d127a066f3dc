"""What `EnvManager.poll` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from mlagents_envs.base_env import BehaviorSpec

from simherd.cause import Cause
from simherd.specs import Steps


class EventKind(Enum):
    """Says whether an event is a simulator's step or its exit."""

    STEP = "STEP"
    ENV_EXITED = "ENV_EXITED"


class Outcome(Enum):
    """What the herd does about an exit."""

    RESTARTING = "restarting"
    WAITING = "waiting"
    """For the user to press Play or start a player again."""
    RETIRED = "retired"
    """This worker is not replaced. The others go on."""
    FATAL = "fatal"
    """The next `poll` raises `EnvExitedError`."""


@dataclass(slots=True, eq=False)
class Event:
    """One step or exit of one simulator, as `EnvManager.poll` returns it.

    Simulators reuse agent ids, so identify an agent by (`worker_id`, `generation`, its id).
    """

    kind: EventKind
    worker_id: int
    generation: int
    """Counts this worker's simulators, from 0."""
    specs: Mapping[str, BehaviorSpec] = field(repr=False)
    """Every behavior that this simulator has shown so far."""
    steps: Steps = field(default_factory=dict)
    """The behaviors with agents in this step. An id may be in both halves: the terminal step
    ends an episode, and the decision starts the next."""
    superseded: Mapping[str, list[int]] = field(default_factory=dict, repr=False)
    """The rare exception: decision rows that came *before* their agent's terminal step."""
    first: bool = False
    """True after a start or a reset: any episodes that this worker had open are over."""
    cause: Cause | None = None
    outcome: Outcome | None = None
    restart_in: float = 0.0
    """Seconds by which the rate limit delays the restart."""
    env_index: int | None = None
    """Set if only this one of a worker's environments exited, and the worker goes on."""
    reply: memoryview | None = field(default=None, repr=False)
    """The worker's raw reply to a vector adapter, in place of `steps`."""

    @property
    def was_stopped_by_user(self) -> bool:
        """Whether the user pressed Stop in the Editor, or quit a player that they had started."""
        return is_stop_button(self.outcome, self.cause)


def is_stop_button(outcome: Outcome | None, cause: Cause | None) -> bool:
    return outcome is Outcome.WAITING and cause is not None and cause.code == "sim-quit"
