"""Starts a herd, and chooses the kind of batch by what its workers turn out to hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from simherd.adapters.agent_batch import AgentBatch
from simherd.adapters.batch import AgentOptions, EnvBatch
from simherd.adapters.gym_batch import GymBatch
from simherd.adapters.supervision import Supervisor
from simherd.errors import UsageError
from simherd.herd.events import Event, EventKind
from simherd.python_envs.requests import EnvDescription
from simherd.python_envs.sources import is_built_env

_EXAMPLE = '[lambda: gymnasium.make("CartPole-v1")] * 4, or [UnityPlayer("Build/Game")] * 4'


def open_batch(
    sources: Iterable[Any], for_agents: AgentOptions, options: dict[str, Any]
) -> tuple[Supervisor, EnvBatch]:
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
    supervisor = Supervisor(sources, options, as_agents=False, keeps_stats=True)
    try:
        first_events = _await_first_events(supervisor)
        are_replies = {event.reply is not None for event in first_events}
        if are_replies == {False}:
            return supervisor, AgentBatch(supervisor, first_events, for_agents)
        if len(are_replies) > 1:
            raise UsageError("Gymnasium environments and agents cannot share one vector adapter.")
        for name in ("behavior", "agents", "add_group_reward"):
            if getattr(for_agents, name) is not None:
                raise UsageError(f"`{name}` is for Unity and BaseEnv sources, not Gymnasium's.")
        return supervisor, GymBatch(supervisor, first_events)
    except BaseException:
        supervisor.close()
        raise


def _await_first_events(supervisor: Supervisor) -> list[Event]:
    first_events: dict[int, Event] = {}
    while len(first_events) < len(supervisor.herd.workers):
        for event in supervisor.herd.poll():
            if event.kind is EventKind.STEP:
                first_events[event.worker_id] = event
            else:
                supervisor.handle_exit(event)
                if event.env_index is None:
                    first_events.pop(event.worker_id, None)
    return [first_events[worker_id] for worker_id in sorted(first_events)]


def require_equal_spaces(
    supervisor: Supervisor, descriptions: Sequence[EnvDescription], same_bounds: bool
) -> None:
    """Refuses unequal spaces. Without `same_bounds`, observations need only one shape and type."""
    first = descriptions[0]
    for index, other in enumerate(descriptions):
        ours, theirs = first.observation_space, other.observation_space
        fit = ours == theirs or (not same_bounds and is_space_dtype_shape_equiv(ours, theirs))
        if not fit or other.action_space != first.action_space:
            supervisor.close()
            raise UsageError(
                f"Environment {index} has the spaces {theirs} and {other.action_space}, but "
                f"environment 0 has {ours} and {first.action_space}. They must be the same."
            )
