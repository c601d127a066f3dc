"""What the herd does about an exit, in words."""

from __future__ import annotations

from simherd.herd.events import Event, Outcome


def what_next(event: Event, is_alone: bool) -> str:
    """For an exit that is not fatal. A simulator that `is_alone`, and is awaited, is the Editor."""
    if event.outcome is Outcome.WAITING:
        return "Press Play to continue." if is_alone else "Start that player again."
    if event.outcome is Outcome.RETIRED:
        return "This worker is retired (see --max-lifetime-restarts); the others go on."
    if event.env_index is not None:
        return f"Replacing its environment {event.env_index}."
    if event.restart_in:
        return f"Restarting it in {event.restart_in:.0f} s (see --restarts-rate-limit-n)."
    return "Restarting it."
