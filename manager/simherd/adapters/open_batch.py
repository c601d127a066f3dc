"""Starts a herd, and chooses the kind of batch by what its workers turn out to hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from simherd.adapters.agent_batch import AgentBatch
from simherd.adapters.batch import Batch
from simherd.adapters.gym_batch import GymBatch
from simherd.adapters.supervision import Supervision
from simherd.errors import UsageError
from simherd.herd.events import Event, EventKind
from simherd.hosts.python.env_kinds import is_built_env
from simherd.hosts.python.requests import Description

_EXAMPLE = '[lambda: gymnasium.make("CartPole-v1")] * 4, or [UnityPlayer("Build/Game")] * 4'


def open_batch(
    sources: Iterable[Any], behavior: str | None, options: dict[str, Any]
) -> tuple[Supervision, Batch]:
    if is_built_env(sources):
        raise UsageError(
            f"A built environment ({type(sources).__name__}) was passed in place of a list of "
            f"functions that each build a single one: {_EXAMPLE}."
        )
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        raise UsageError(
            f"A vector adapter takes a list with one source for each environment or player, not "
            f"a {type(sources).__name__}: {_EXAMPLE}."
        )
    supervision = Supervision(sources, options, as_agents=False)
    try:
        firsts = _first_events(supervision)
        are_replies = {event.reply is not None for event in firsts}
        if are_replies == {False}:
            return supervision, AgentBatch(supervision, firsts, behavior)
        if len(are_replies) > 1:
            raise UsageError("Gymnasium environments and agents cannot share one vector adapter.")
        if behavior is not None:
            raise UsageError("`behavior` is for Unity and BaseEnv sources, not Gymnasium's.")
        return supervision, GymBatch(supervision, firsts)
    except BaseException:
        supervision.close()
        raise


def _first_events(supervision: Supervision) -> list[Event]:
    firsts: dict[int, Event] = {}
    while len(firsts) < len(supervision.herd.workers):
        for event in supervision.herd.poll():
            if event.kind is EventKind.STEP:
                firsts[event.worker_id] = event
            else:
                supervision.absorb_exit(event)
                if event.env_index is None:
                    firsts.pop(event.worker_id, None)
    return [firsts[worker_id] for worker_id in sorted(firsts)]


def require_equal_spaces(
    supervision: Supervision, descriptions: Sequence[Description], same_bounds: bool
) -> None:
    """Observations must at least have one shape and type, to share an array."""
    first = descriptions[0]
    for index, other in enumerate(descriptions):
        ours, theirs = first.observation_space, other.observation_space
        fit = ours == theirs or (not same_bounds and is_space_dtype_shape_equiv(ours, theirs))
        if not fit or other.action_space != first.action_space:
            supervision.close()
            raise UsageError(
                f"Environment {index} has the spaces {theirs} and {other.action_space}, but "
                f"environment 0 has {ours} and {first.action_space}. They must be the same."
            )
