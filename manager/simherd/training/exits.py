"""What a run says and does when a simulator has exited."""

from __future__ import annotations

import logging
from collections.abc import Collection

from simherd.errors import EnvExitedError
from simherd.herd.events import Event, Outcome
from simherd.reporting.failures import FailureReports
from simherd.training.behavior import BehaviorTrainer

_log = logging.getLogger(__name__)


def handle_exit(
    event: Event, is_alone: bool, failures: FailureReports, trainers: Collection[BehaviorTrainer]
) -> None:
    """A simulator that `is_alone`, and that the user starts, is the Editor."""
    cause = event.cause
    assert cause
    if event.outcome is Outcome.FATAL:
        if cause.restartable and (event.specs or event.generation):
            _log.warning("No worker is left to restart (see --max-lifetime-restarts).")
        raise EnvExitedError(cause)
    if event.outcome is Outcome.WAITING:
        what_next = "Press Play to continue." if is_alone else "Start that player again."
        if is_alone and cause.code == "sim-quit":
            _log.info("The Editor left Play mode.")
        else:
            failures.report(event.worker_id, cause, what_next)
        if is_alone:
            for trainer in trainers:
                trainer.save(final=True)
            _log.info("%s Ctrl-C ends the run.", what_next)
        return
    if event.outcome is Outcome.RETIRED and not cause.restartable:
        what_next = "Its collector is retired; the others go on."
    elif event.outcome is Outcome.RETIRED:
        who = "collector" if cause.process == "collector" else "worker"
        what_next = f"This {who} is retired (see --max-lifetime-restarts); the others go on."
    elif cause.process == "collector":
        what_next = "Ray restarts the collector once a node has room. Any others go on."
    elif event.env_index is not None:
        what_next = f"Replacing its environment {event.env_index}."
    elif event.restart_in:
        what_next = f"Restarting it in {event.restart_in:.0f} s (see --restarts-rate-limit-n)."
    else:
        what_next = "Restarting it."
    failures.report(event.worker_id, cause, what_next)
    if cause.code == "sim-quit":  # Someone may be about to end the whole run.
        for trainer in trainers:
            trainer.save_by_the_clock()
