"""Lets the simulators start and reset while torch loads."""

from __future__ import annotations

import importlib
from concurrent.futures import ThreadPoolExecutor

from simherd.herd.events import Event
from simherd.herd.manager import EnvManager

_LONGEST_POLL_S = 1.0


def poll_while_importing(herd: EnvManager, module: str) -> list[Event]:
    """Returns the events so far, unanswered. The herd stays on this thread, which launched it."""
    events: list[Event] = []
    with ThreadPoolExecutor(1, "simherd-import") as thread:
        imported = thread.submit(importlib.import_module, module)
        imported.add_done_callback(lambda _: herd.wake())
        while not (imported.done() or any(event.cause for event in events)):
            events += herd.poll(_LONGEST_POLL_S)
    imported.result()
    return events
