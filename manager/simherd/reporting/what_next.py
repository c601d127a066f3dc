"""What the herd does about an exit, in words."""

from __future__ import annotations

from simherd.herd.events import Event, Outcome


def what_next(event: Event, is_alone: bool) -> str:
    """For an exit that is not fatal. A simulator that `is_alone`, and is awaited, is the Editor."""
    assert event.cause
    who = "collector" if event.cause.process == "collector" else "worker"
    if event.outcome is Outcome.WAITING:
        return "Press Play to continue." if is_alone else "Start that player again."
    if event.outcome is Outcome.RETIRED and not event.cause.restartable:
        which = "The collector there" if who == "collector" else "This worker"
        return f"{which} is retired; the others go on."
    if event.outcome is Outcome.RETIRED:
        return f"This {who} is retired (see --max-lifetime-restarts); the others go on."
    if who == "collector":
        return "Ray restarts the collector once a node has room. Any others go on."
    if event.env_index is not None:
        return f"Replacing its environment {event.env_index}."
    if event.restart_in:
        return f"Restarting it in {event.restart_in:.0f} s (see --restarts-rate-limit-n)."
    return "Restarting it."
